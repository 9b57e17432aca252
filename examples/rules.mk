GPU_EXAMPLES := $(patsubst %.c,$(BUILD)/%,$(wildcard examples/gpu_*.c))
CPU_EXAMPLES := $(filter-out $(GPU_EXAMPLES),$(patsubst %.c,$(BUILD)/%,$(wildcard examples/*.c)))
EXAMPLES     := $(CPU_EXAMPLES) $(if $(NVCC),$(GPU_EXAMPLES) $(BUILD)/examples/matvec)

$(BUILD)/examples/%: $(BUILD)/obj/examples/%.o $(SHARED_LIB)
	$(LINK) $< -L$(BUILD)/lib -lonehop -Wl,-rpath,'$$ORIGIN/../lib' $(EXAMPLE_LIBS)

$(GPU_EXAMPLES): private EXAMPLE_LIBS = $(CUDA_LIBS)

$(BUILD)/examples/matvec: examples/matvec.cu $(DEVICE_HEADERS) | $(SHARED_LIB)
	$(call build_cuda_program,-Xptxas --warn-on-local-memory-usage)

.PHONY: examples
examples: $(EXAMPLES) ## the programs in examples/
