PROBE_UNIT := $(BUILD)/test/probe/test_judging

$(PROBE_UNIT): $(call objects,test/probe/test_judging.c $(filter-out %/main.c,$(PROBE_SOURCES))) \
               $(STATIC_LIB)
	$(LINK) $^ -lcmocka -lhwloc -ljansson

PROBE_TEST_BUILDS := $(PROBE) $(PROBE_UNIT) $(SHARED_LIB) $(if $(NVCC),sim)
TEST_BUILDS       += $(PROBE_TEST_BUILDS)
TESTS             += test-probe
LONG_TESTS        += test-long-probe

.PHONY: test-probe test-long-probe
test-probe: $(PROBE_TEST_BUILDS)
	LD_LIBRARY_PATH=$(SIM_DIR) CUDASIM_MACHINE=nvlink-pairs $(PROBE_UNIT)
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/probe

test-long-probe: $(PROBE_TEST_BUILDS)
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/probe/long_probe.py
