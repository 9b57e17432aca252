# What a call costs, by the simulator's meter and the machine code.

.PHONY: cost test-cost
TESTS += test-cost

ifneq ($(NVCC),)

COST_BUILDS := $(BUILD)/test/cost-sizes $(BUILD)/test/cost-plans $(BUILD)/test/sweep \
               $(BUILD)/test/cost-count $(BUILD)/test/cost-fallback $(SIM_DIR)/libcuda.so.1
TEST_BUILDS += $(COST_BUILDS)

$(BUILD)/test/cost-count: $(call objects,test/cost/count.c test/cost/sums.c) $(BASELINE_OBJECTS) $(STATIC_LIB)
	$(LINK) $^ -ljansson -ldl -lm

$(BUILD)/test/cost-fallback: $(call objects,test/cost/fallback.c test/cost/sums.c) $(STATIC_LIB)
	$(LINK) $^ -ldl

$(BUILD)/test/cost-plans: $(call objects,test/cost/plans.c test/cost/sums.c) $(STATIC_LIB)
	$(LINK) $^ -ldl

$(BUILD)/test/cost-sizes: $(call objects,test/cost/sizes.c test/cost/sums.c) $(STATIC_LIB)
	$(LINK) $^ -ljansson -ldl

cost test-cost: $(COST_BUILDS) sim $(filter $(VENV)/%,$(PYTHON))

cost: ## what one small call costs: crossings, bytes, fences, registers, host time
	@$(PYTHON) -B test/cost/report.py $(BUILD)

test-cost:
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/cost

else

cost:
	@echo "onehop: make cost needs the GPU kernels, and nvcc was not found" >&2; exit 1

test-cost:
	@echo "SKIPPED: the kernels' costs need nvcc, which was not found"

endif
