TESTS += test-install

.PHONY: test-install
test-install: all $(if $(NVCC),sim)
	ONEHOP_BUILD=$(abspath $(BUILD)) CUDA_HOME=$(CUDA_HOME) $(PYTHON) -m pytest test/install
