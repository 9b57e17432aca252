# The commands for a fresh machine. Each installs what it needs and then starts make anew, so that
# the new packages are seen and the build can use every core while the tests run two at a time.

BUILD_PACKAGES := build-essential libjansson-dev libhwloc-dev
MPI_PACKAGES   := openmpi-bin libopenmpi-dev mpich libmpich-dev
ARM_PACKAGES   := $(if $(filter x86_64,$(shell uname -m)),gcc-aarch64-linux-gnu \
                  libc6-dev-arm64-cross qemu-user)
FUZZ_PACKAGES  := clang libclang-rt-dev
SIM_PACKAGES   := $(BUILD_PACKAGES) libcmocka-dev liblz4-dev libzstd-dev python3-venv python3-dev
TEST_PACKAGES  := $(SIM_PACKAGES) $(MPI_PACKAGES) $(ARM_PACKAGES) $(FUZZ_PACKAGES) \
                  spin pkg-config help2man iproute2 abigail-tools cmake git
LINT_PACKAGES  := $(TEST_PACKAGES) clang-format clang-tidy

# These goals are ordinary targets too, so their packages must be there before make starts on them.
NEEDS_SIM   := sim cost dropin-cost gpu-check-folder torch-env
NEEDS_TESTS := $(TESTS) $(LONG_TESTS) record-abi man
ifeq ($(MAKELEVEL),0)
$(shell mk/install-packages $(if $(filter $(NEEDS_SIM),$(MAKECMDGOALS)),$(SIM_PACKAGES)) \
    $(if $(filter $(NEEDS_TESTS),$(MAKECMDGOALS)),$(TEST_PACKAGES)) >&2)
endif

AGAIN    := --no-print-directory
PARALLEL := $(AGAIN) $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))

WHY_NO_SIM := the simulated driver needs CUDA 13's headers, and $(NVCC) is release $(NVCC_RELEASE)
# So with CUDA 12 the tests get a build for the CPU, in a folder of its own.
test: TESTED := $(if $(IS_CUDA_12),NVCC= BUILD=$(BUILD)/cpu)

.PHONY: run test test-long test-builds lint soak mutants sanitize sanitize-quick compare gpu-check
run: ## install missing packages, build, and run the benchmark on the best back end here
	@mk/install-packages $(BUILD_PACKAGES)
	@echo "onehop: building$(if $(NVCC), (the GPU kernels take about two minutes the first time))"
	@$(MAKE) $(PARALLEL) -s all
	$(BUILD)/bin/onehop-bench --tokens 1 8 32 128 --hidden-size 7168

test: ## install missing packages, build, and run the tests
test-long: ## the wide sweeps, large searches and counts past 2^31
test test-long:
	@mk/install-packages $(TEST_PACKAGES)
	$(if $(TESTED),@echo "onehop: $(WHY_NO_SIM). This tests the CPU back end; make gpu-check tests the GPUs")
	@$(MAKE) $(PARALLEL) $(TESTED) -s test-builds
	@$(MAKE) $(TESTED) -k $(if $(filter test,$@),$(AGAIN) -j2 -O $(TESTS),$(AGAIN) -j1 $(LONG_TESTS))

lint: ## clang-format, clang-tidy, nvcc's warnings, ruff and mypy
	@mk/install-packages $(LINT_PACKAGES)
	@$(MAKE) $(PARALLEL) -s -k lint-all

soak: ## random programs on the CPU and the simulator at once, for SOAK_SECONDS (1800)
	@mk/install-packages $(TEST_PACKAGES)
	@$(MAKE) $(PARALLEL) -s -k soak-run

.PHONY: fuzz
fuzz: ## fuzz the socket's messages, the settings and the tuning file, FUZZ_SECONDS (120) each
	@mk/install-packages $(BUILD_PACKAGES) $(FUZZ_PACKAGES)
	@$(MAKE) $(PARALLEL) -s fuzz-run

mutants: ## plant protocol bugs in a copy of the source, and see that the tests catch each
	@mk/install-packages $(TEST_PACKAGES)
	@$(MAKE) $(PARALLEL) -s test-long-mutants

sanitize: ## the suites under ASan and UBSan, then under TSan
sanitize-quick: ## a slice of that
sanitize sanitize-quick:
	@mk/install-packages $(TEST_PACKAGES)
	@$(MAKE) $(AGAIN) $(if $(filter sanitize,$@),test-long-sanitize,test-quick-sanitize)

compare: ## the CPU back end beside Intel MPI, Open MPI and MPICH
	@mk/install-packages $(BUILD_PACKAGES) $(MPI_PACKAGES) python3-venv
	@bench/compare/install.sh $(COMPARE_MPIS) $(COMPARE_WANTED)
	@$(MAKE) $(PARALLEL) -s compare-run

gpu-check: ## everything that needs real GPUs; STEPS="..." picks some
	@mk/install-packages $(SIM_PACKAGES)
	@$(MAKE) $(PARALLEL) -s gpu-check-folder
	$(GPU_CHECK)/run $(STEPS)

test-builds: all $(TEST_BUILDS) $(filter $(VENV)/%,$(PYTHON))

$(TESTS) $(LONG_TESTS): | $(filter $(VENV)/%,$(PYTHON))
export PYTHONDONTWRITEBYTECODE := 1

$(VENV)/bin/python: | $(VENV)/installed ;
$(VENV)/installed: test/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q --disable-pip-version-check -r $<
	touch $@
