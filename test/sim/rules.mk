# The stand-in CUDA driver and NVML.

include test/sim/ptx/rules.mk test/sim/nvml/rules.mk

.PHONY: sim test-sim
TESTS += test-sim

ifneq ($(NVCC),)

SIM_CUDA  := $(SIM_DIR)/libcuda.so.1
SIM_NVML  := $(SIM_DIR)/libnvidia-ml.so.1
SIM_FILES := $(SIM_CUDA) $(SIM_NVML) \
             $(patsubst test/sim/%,$(SIM_DIR)/%,$(wildcard test/sim/machines/*.json))
SIM_TEST  := $(BUILD)/test/sim-driver
TEST_BUILDS += $(SIM_FILES) $(SIM_TEST)

include test/sim/nccl/rules.mk test/sim/cudart/rules.mk test/sim/torch/rules.mk

$(SIM_CUDA): $(call objects,$(wildcard test/sim/driver/*.c)) $(SIM_PTX_OBJECTS)
$(SIM_NVML): $(call objects,test/sim/nvml/nvml.c test/sim/driver/machine.c test/sim/driver/base.c)
$(SIM_CUDA): SIM_LIBS = $(SIM_PTX_LIBS)

ifneq ($(IS_CUDA_12),)
$(BUILD)/obj/test/sim/driver/%.o: test/sim/driver/%.c
	@echo "onehop: $(WHY_NO_SIM)" >&2; exit 1
endif

# nodelete: the driver's thread outlives a dlclose.
$(SIM_CUDA) $(SIM_NVML): test/sim/exports.map
	$(LINK) -shared $(filter %.o,$^) -Wl,-soname,$(@F),--version-script=test/sim/exports.map \
	    -Wl,-Bsymbolic,-z,nodelete,--no-undefined -ljansson -ldl $(SIM_LIBS)

$(SIM_DIR)/machines/%.json: test/sim/machines/%.json
	@mkdir -p $(@D)
	cp $< $@

$(SIM_TEST): $(call objects,$(wildcard test/sim/tests/*.c)) $(SIM_CUDA) $(SIM_NVML) $(SIM_NCCL)
	$(LINK) $^ -lcmocka

sim: $(SIM_FILES) ## a simulated CUDA driver; LD_LIBRARY_PATH=build/sim turns it on

test-sim: $(SIM_FILES) $(SIM_TEST) $(SIM_CUDART_TEST)
	LD_LIBRARY_PATH=$(SIM_DIR) $(SIM_TEST)
	env -i $(SANITIZER_SETTINGS) LD_LIBRARY_PATH=$(SIM_DIR) $(SIM_CUDART_TEST)

else

sim:
	@echo "onehop: the simulated driver needs cuda.h, and nvcc was not found" >&2; exit 1

test-sim:
	@echo "SKIPPED: the simulated driver's tests need cuda.h, and nvcc was not found"

endif
