# The benchmark, linked so that its calls into the library pass through sabotage.c.
SABOTAGED_CALLS := onehop_all_reduce onehop_all_gather onehop_reduce_scatter \
                   onehop_all_reduce_rmsnorm $(if $(NVCC),bench_baselines_launch)
SABOTAGED_BENCH := $(BUILD)/test/onehop-bench-sabotaged

$(SABOTAGED_BENCH): $(call objects,test/programs/sabotage.c) $(BENCH_OBJECTS) $(STATIC_LIB)
	$(LINK) $^ $(BENCH_LIBS) $(SABOTAGED_CALLS:%=-Xlinker --wrap=%)

PROGRAM_TEST_BUILDS := $(BUILD)/bin/onehop-bench $(BUILD)/bin/onehop-run $(SABOTAGED_BENCH) \
                       $(EXAMPLES) $(if $(NVCC),sim)
TEST_BUILDS += $(PROGRAM_TEST_BUILDS)
TESTS       += test-programs

.PHONY: test-programs
test-programs: $(PROGRAM_TEST_BUILDS)
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/programs
