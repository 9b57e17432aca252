# Not recursive: each part adds itself to the lists below from its own rules.mk.
# Everything is written under $(BUILD).

BUILD     ?= build
PREFIX    ?= /usr/local
NVCC      ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
CFLAGS    ?= -O2 -g

NVCC_RELEASE := $(if $(NVCC),$(shell $(NVCC) --version | sed -n 's/.*release \([0-9.]*\).*/\1/p'))
WHY_NO_GPU   := nvcc was not found
ifneq ($(filter 9.% 10.% 11.% 12.0 12.1 12.2 12.3,$(NVCC_RELEASE)),)
WHY_NO_GPU    := $(NVCC) is release $(NVCC_RELEASE), and the kernels need 12.4 or later
override NVCC :=
endif
IS_CUDA_12   := $(if $(NVCC),$(filter 12.%,$(NVCC_RELEASE)))
# Where nvcc looks for its own files, which differs between NVIDIA's, Debian's and conda's layouts.
nvcc_folders  = $(if $(NVCC),$(patsubst $2%,%,$(filter $2%,$(shell \
                    $(NVCC) --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^.. $1=//p' | tr -d '"'))))
CUDA_INCLUDE := $(firstword $(call nvcc_folders,INCLUDES,-I))
CUDA_LIBDIRS  = $(call nvcc_folders,LIBRARIES,-L)
# The toolkit's stub of the driver, so that linking needs no driver.
CUDA_LIBS     = $(addprefix -L,$(filter %/stubs,$(CUDA_LIBDIRS))) -lcuda
CUDA_HOME    ?= $(if $(NVCC),$(abspath $(dir $(realpath $(NVCC)))..))

# SANITIZE=address,undefined or SANITIZE=thread builds in a folder of its own: see mk/sanitize.mk.
PLAIN_BUILD := $(BUILD)
ifdef SANITIZE
comma           := ,
override BUILD  := $(BUILD)/sanitize-$(subst $(comma),-,$(SANITIZE))
override CFLAGS += -fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer
endif

# -ffp-contract=off is part of the promise of exact bits.
OH_CPPFLAGS := -D_GNU_SOURCE -I. -Iinclude -Ihost \
               $(if $(NVCC),-DOH_WITH_CUDA $(addprefix -isystem ,$(CUDA_INCLUDE)))
OH_CFLAGS   := -std=c11 -fPIC -pthread -ffp-contract=off -Wall -Wextra -Wshadow \
               -Wstrict-prototypes -Wmissing-prototypes $(if $(WERROR),-Werror)
# Before glibc 2.34, dlopen is in a library of its own.
LIBDL       := -Wl,--push-state,--no-as-needed -ldl -Wl,--pop-state
LINK         = mkdir -p $(@D) && $(CC) $(CFLAGS) $(LDFLAGS) -pthread $(LIBDL) -o $@
objects      = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))

STATIC_LIB := $(BUILD)/lib/libonehop.a
SHARED_LIB := $(BUILD)/lib/libonehop.so
SIM_DIR    := $(BUILD)/sim
VENV       := $(PLAIN_BUILD)/venv
PYTHON     ?= $(VENV)/bin/python

PROGRAMS    := # what `make` builds and `make install` installs
ADAPTERS    := # the same, for libraries
TEST_BUILDS := # what the tests need built
TESTS       := # the phony targets of `make test`
LONG_TESTS  := # the phony targets of `make test-long`

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(OH_CPPFLAGS) $(CPPFLAGS) $(OH_CFLAGS) $(CFLAGS) $(FILE_FLAGS) -MMD -MP -c $< -o $@

include $(wildcard kernels/*/rules.mk) $(wildcard host/rules.mk host/adapter/*/rules.mk tools/rules.mk bench/rules.mk \
        examples/rules.mk) $(wildcard test/*/rules.mk) $(wildcard mk/*.mk)
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

.PHONY: all clean help
all: $(STATIC_LIB) $(SHARED_LIB) $(ADAPTERS) $(PROGRAMS) ## the library and the programs
	$(if $(NVCC),,@echo "onehop: $(WHY_NO_GPU), so this build has the CPU back end only")

clean: ## remove everything built
	rm -rf $(BUILD)

help: ## this list
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/\1\t\2/p' $(filter-out %.d,$(MAKEFILE_LIST)) | sort | expand -t 19
