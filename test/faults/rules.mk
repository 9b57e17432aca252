include test/support/rules.mk

TESTS      += test-faults
LONG_TESTS += test-long-faults
.PHONY: test-faults test-long-faults

# A copy of the library whose calls to the system go through hooks.c. The harness's own do not.
SYSTEM_FAULTS := $(BUILD)/test/faults/system/system-faults
HOOKED_LIB    := $(BUILD)/test/faults/system/libonehop-hooked.a
TEST_BUILDS   += $(SYSTEM_FAULTS)
TESTS         += test-system-faults
LONG_TESTS    += test-long-system-faults
.PHONY: test-system-faults test-long-system-faults

$(HOOKED_LIB): $(call objects,test/faults/system/hooks.c) $(STATIC_LIB)
	mkdir -p $(@D) && nm --defined-only $< | sed -n 's/.* hooked_\(.*\)/\1 hooked_\1/p' >$@.names
	objcopy --redefine-syms=$@.names $(STATIC_LIB) $@

$(SYSTEM_FAULTS): $(call objects,$(wildcard test/faults/system/*.c)) $(SUPPORT_OBJECTS) $(HOOKED_LIB)
	$(LINK) $^ $(SUPPORT_LIBS)

test-system-faults: $(SYSTEM_FAULTS) $(if $(NVCC),sim) ## each system call fails once; nothing leaks
	LD_LIBRARY_PATH=$(SIM_DIR) $(SYSTEM_FAULTS)
	test/faults/system/check-hooks $(HOOKED_LIB)

test-long-system-faults: $(SYSTEM_FAULTS) $(if $(NVCC),sim)
	LD_LIBRARY_PATH=$(SIM_DIR) $(SYSTEM_FAULTS) --long

ifneq ($(NVCC),)

FAULTS := $(BUILD)/test/faults/faults
TEST_BUILDS += $(FAULTS)

# test_refusals.c stands in for a system that will not pass descriptors, and test_outliving.c for a
# network that fails.
$(FAULTS): $(call objects,$(wildcard test/faults/*.c)) $(SUPPORT_OBJECTS) $(STATIC_LIB)
	$(LINK) $^ -Wl,--wrap=sendmsg,--wrap=recvmsg $(SUPPORT_LIBS)

test-faults: $(FAULTS) sim ## broken links, refused features and other faults, on the simulator
	LD_LIBRARY_PATH=$(SIM_DIR) $(FAULTS)

test-long-faults: $(FAULTS) sim
	LD_LIBRARY_PATH=$(SIM_DIR) $(FAULTS) --long

else

test-faults test-long-faults:
	@echo "SKIPPED: the fault tests need the simulated driver, and nvcc was not found"

endif
