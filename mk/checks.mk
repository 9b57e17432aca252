# What `make lint` runs. Device code is checked as it is built: every nvcc warning is an error.

SOURCE_DIRS   := include host kernels bench tools test examples
sources        = $(shell find $(1) -name '$(2)')
C_SOURCES     := $(call sources,$(SOURCE_DIRS),*.c)
C_HEADERS     := $(call sources,$(SOURCE_DIRS),*.h)
CUDA_FILES    := $(call sources,$(SOURCE_DIRS),*.cu*)
PYTHON_SOURCE := $(call sources,$(filter-out test,$(SOURCE_DIRS)),*.py)

.PHONY: lint-all lint-format lint-python
lint-all: lint-format lint-python $(C_SOURCES:%=$(BUILD)/lint/%.ok) $(SIM_PTX_FATBINS)

lint-format:
	clang-format --dry-run --Werror $(C_SOURCES) $(C_HEADERS) $(CUDA_FILES)

lint-python: | $(filter $(VENV)/%,$(PYTHON))
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(if $(PYTHON_SOURCE),$(PYTHON) -m mypy $(PYTHON_SOURCE),echo "SKIPPED mypy: all Python here is tests")

$(BUILD)/lint/kernels/cpu/avx%.c.ok: TIDY_FLAGS := -march=x86-64-v4
$(BUILD)/lint/bench/compare/%.ok: TIDY_FLAGS = $(patsubst %,-isystem %,$(shell mpicc.openmpi --showme:incdirs))

$(BUILD)/lint/%.ok: % $(C_HEADERS) .clang-tidy
	@mkdir -p $(@D)
	clang-tidy --quiet $< -- -std=c11 $(OH_CPPFLAGS) $(TIDY_FLAGS) >$@.log 2>&1 || { cat $@.log; exit 1; }
	touch $@
