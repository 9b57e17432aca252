# The CPU library and its tests, built for AArch64 and run under qemu-user. Without the cross
# compiler, or without Debian's cmocka for arm64, the tests report a skip.

ARM_CC     ?= aarch64-linux-gnu-gcc
ARM_BUILD  := $(BUILD)/aarch64
ARM_CMOCKA := $(ARM_BUILD)/cmocka/usr/lib/aarch64-linux-gnu
ARM_TESTS  := test/unit/test_cpu_kernels test/unit/test_cpu_backend test/conformance/conformance

TEST_BUILDS += arm-builds
TESTS       += test-arm

.PHONY: arm-builds test-arm
arm-builds:
ifneq ($(shell command -v $(ARM_CC)),)
	@[ -e $(ARM_CMOCKA)/libcmocka.so ] || test/arm/unpack-cmocka $(ARM_BUILD)/cmocka || exit 0; \
	$(MAKE) --no-print-directory BUILD=$(ARM_BUILD) CC="$(ARM_CC)" NVCC= CFLAGS=-O2 CPPFLAGS= \
	    LDFLAGS="-L$(ARM_CMOCKA) -Wl,-rpath,$(abspath $(ARM_CMOCKA))" \
	    $(addprefix $(ARM_BUILD)/,$(ARM_TESTS) lib/libonehop.so)
endif

test-arm: arm-builds ## the CPU back end on AArch64, under qemu-user
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/arm
