TESTS += test-install

.PHONY: test-install
test-install: all examples $(if $(NVCC),sim)
	ONEHOP_BUILD=$(abspath $(BUILD)) CUDA_HOME=$(CUDA_HOME) $(PYTHON) -m pytest test/install

LONG_TESTS += test-wheel test-tutorial

CUDA_12       := $(PLAIN_BUILD)/cuda-12
CUDA_12_TOOLS := $(abspath $(PLAIN_BUILD))/toolchains/cuda-12.4

.PHONY: test-cuda-12 test-wheel test-tutorial
test-cuda-12: | $(filter $(VENV)/%,$(PYTHON)) ## a build with nvcc 12.4, on a simulated CUDA 12.4 driver; needs micromamba
	@mk/install-packages $(SIM_PACKAGES)
	@$(MAKE) $(PARALLEL) -s sim $(CUDA_12_TOOLS)/installed
	@$(MAKE) $(PARALLEL) -s BUILD=$(CUDA_12) NVCC=$(CUDA_12_TOOLS)/bin/nvcc GPU_ARCHITECTURES=90 \
	    PYTHON=$(PYTHON) CFLAGS='-O0 -Dalways_inline=unused' all \
	    $(addprefix $(CUDA_12)/,test/conformance/conformance test/dropin/app examples/gpu_recovery)
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/install/cuda_12.py

test-wheel: wheel sim torch-env ## the manylinux wheel and a git URL, installed outside the checkout
	$(TORCH_TESTS) test/install/long_wheel.py

test-tutorial: ## the tutorial as written, in a fresh clone; downloads PyTorch (6 GB)
	$(PYTHON) -m pytest test/install/long_tutorial.py
