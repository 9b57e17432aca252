TESTS += test-symbols

.PHONY: test-symbols
test-symbols: $(NVML_HEADER)
	ONEHOP_BUILD=$(abspath $(BUILD)) CUDA_HOME=$(CUDA_HOME) $(PYTHON) -m pytest test/symbols
