TESTS      += test-model
LONG_TESTS += test-long-model

.PHONY: test-model test-long-model
test-model: ## check the GPU and CPU protocols' models with SPIN
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest $(wildcard test/model/test_*.py)

test-long-model:
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/model/long_searches.py
