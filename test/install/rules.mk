TESTS += test-install

.PHONY: test-install
test-install: all $(if $(NVCC),sim)
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/install
