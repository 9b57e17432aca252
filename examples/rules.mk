GPU_EXAMPLES := $(patsubst %.c,$(BUILD)/%,$(wildcard examples/gpu_*.c))
CPU_EXAMPLES := $(filter-out $(GPU_EXAMPLES),$(patsubst %.c,$(BUILD)/%,$(wildcard examples/*.c)))
EXAMPLES     := $(CPU_EXAMPLES) $(if $(NVCC),$(GPU_EXAMPLES))

$(BUILD)/examples/%: $(BUILD)/obj/examples/%.o $(SHARED_LIB)
	$(LINK) $< -L$(BUILD)/lib -lonehop -Wl,-rpath,'$$ORIGIN/../lib' $(EXAMPLE_LIBS)

# The simulator's library has the driver's name, so a program linked with either runs on both.
ifneq ($(filter /%,$(shell $(CC) -print-file-name=libcuda.so 2>/dev/null)),)
$(GPU_EXAMPLES): private EXAMPLE_LIBS := -lcuda
else
$(GPU_EXAMPLES): private EXAMPLE_LIBS := $(SIM_DIR)/libcuda.so.1
$(GPU_EXAMPLES): | $(SIM_DIR)/libcuda.so.1
endif

.PHONY: examples
examples: $(EXAMPLES) ## the programs in examples/
