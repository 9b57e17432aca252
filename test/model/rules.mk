TESTS      += test-model
LONG_TESTS += test-long-model

.PHONY: test-model test-long-model
test-model: ## check the GPU protocol's model with SPIN
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/model/test_model.py

test-long-model:
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/model/long_searches.py
