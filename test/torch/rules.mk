LONG_TESTS += test-torch-long

TORCH_TESTS = python=$$(test/torch/find-python $(abspath $(BUILD))/torch-env) && \
              TORCH_PYTHON=$$python ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest

.PHONY: test-torch test-torch-long
test-torch: | $(filter $(VENV)/%,$(PYTHON)) ## the Python package's tests; TORCH_PYTHON names a Python with PyTorch
	@mk/install-packages $(BUILD_PACKAGES) python3-dev
	@$(MAKE) $(PARALLEL) -s python $(BUILD)/test/unit/programs/rank $(if $(NVCC),sim)
	$(TORCH_TESTS) test/torch

test-torch-long: python
	$(TORCH_TESTS) test/torch/long_torch.py
