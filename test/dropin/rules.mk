TESTS += test-dropin
.PHONY: test-dropin dropin-cost

ifneq ($(NVCC),)

DROPIN_TEST    := $(BUILD)/test/dropin
DROPIN_SOURCES := $(wildcard test/dropin/*.c)
DROPIN_APP     := $(call objects,$(DROPIN_SOURCES))
DROPIN_NEEDS   := $(ADAPTERS) $(BUILD)/bin/onehop-run $(DROPIN_TEST)/app $(DROPIN_TEST)/app.so \
                  $(DROPIN_TEST)/cost
TEST_BUILDS    += $(DROPIN_NEEDS)

# Spelled out, since the simulator's rules are read later.
$(DROPIN_APP) $(DROPIN_SOURCES:%=$(BUILD)/lint/%.ok): | $(BUILD)/include/nccl.h
DROPIN_LIBS := $(SIM_DIR)/libnccl.so.2 $(SIM_DIR)/libcuda.so.1

# gpu-check runs it too, and with CUDA 12 there is no simulator to link it with.
$(DROPIN_TEST)/app: $(DROPIN_APP) $(if $(IS_CUDA_12),,$(DROPIN_LIBS))
	$(LINK) -rdynamic $^ $(if $(IS_CUDA_12),$(CUDA_LIBS) $(PACKAGED_NCCL)/lib/libnccl.so.2)

# The same program as a Python extension, which brings its NCCL in privately.
$(DROPIN_TEST)/app.so: $(DROPIN_APP) $(DROPIN_LIBS)
	$(LINK) -shared $^

# The benchmark reaches into the drop-in, so it is linked with it, as a shared object like it.
$(DROPIN_TEST)/cost.so: $(call objects,test/dropin/cost/cost.c) $(DROP_IN_OBJECTS) $(STATIC_LIB) \
                        $(DROPIN_LIBS) test/dropin/cost/exports.map
	$(LINK) -shared -Wl,-soname,$(@F),--no-as-needed,--version-script=$(filter %.map,$^) \
	    $(filter-out %.map,$^)
$(DROPIN_TEST)/cost: $(DROPIN_TEST)/cost.so
	$(LINK) $^ -Wl,-rpath,'$$ORIGIN',-rpath-link,$(SIM_DIR)

dropin-cost: $(DROPIN_TEST)/cost sim ## the time that the NCCL drop-in adds to a call and to creation
	LD_LIBRARY_PATH=$(SIM_DIR) $<

test-dropin: $(DROPIN_NEEDS) sim ## the NCCL drop-in, on the simulator and over the real NCCL
	ONEHOP_BUILD=$(abspath $(BUILD)) CUDA_HOME=$(CUDA_HOME) $(PYTHON) -m pytest test/dropin

else

test-dropin dropin-cost:
	@echo "SKIPPED: the NCCL drop-in needs nvcc, which was not found"

endif
