include test/support/rules.mk

TESTS      += test-faults
LONG_TESTS += test-long-faults
.PHONY: test-faults test-long-faults

ifneq ($(NVCC),)

FAULTS := $(BUILD)/test/faults/faults
TEST_BUILDS += $(FAULTS)

# test_refusals.c stands in for a system that will not pass descriptors.
$(FAULTS): $(call objects,$(wildcard test/faults/*.c)) $(SUPPORT_OBJECTS) $(STATIC_LIB)
	$(LINK) $^ -Wl,--wrap=sendmsg $(SUPPORT_LIBS)

test-faults: $(FAULTS) sim ## broken links, refused features and other faults, on the simulator
	LD_LIBRARY_PATH=$(SIM_DIR) $(FAULTS)

test-long-faults: $(FAULTS) sim
	LD_LIBRARY_PATH=$(SIM_DIR) $(FAULTS) --long

else

test-faults test-long-faults:
	@echo "SKIPPED: the fault tests need the simulated driver, and nvcc was not found"

endif
