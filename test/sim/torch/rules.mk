# What lets PyTorch's CUDA wheel run on the simulator, once $(SIM_DIR)/python is on PYTHONPATH.

SIM_TORCH_KERNELS := $(SIM_DIR)/libcudasim-torch.so
SIM_TORCH_PLUGIN  := $(SIM_DIR)/python/cudasim_torch-0.dist-info/entry_points.txt
SIM_TORCH         := $(SIM_TORCH_KERNELS) $(SIM_TORCH_PLUGIN) $(SIM_DIR)/ptxas \
                     $(patsubst test/sim/torch/%,$(SIM_DIR)/python/%,$(wildcard test/sim/torch/*.py))
SIM_FILES         += $(SIM_TORCH)
TEST_BUILDS       += $(SIM_TORCH)

$(SIM_TORCH_KERNELS): $(call objects,test/sim/torch/kernels.c test/sim/driver/base.c) $(SIM_CUDA)
	$(LINK) -shared $^ -Wl,--version-script=test/sim/exports.map,-rpath,'$$ORIGIN',--no-undefined

$(SIM_DIR)/python/%.py: test/sim/torch/%.py
	install -D -m 644 $< $@

$(SIM_DIR)/ptxas: test/sim/torch/ptxas
	install -D $< $@

# PyTorch calls the entry points of this group at the end of its import.
$(SIM_TORCH_PLUGIN):
	@mkdir -p $(@D)
	printf 'Metadata-Version: 2.1\nName: cudasim_torch\nVersion: 0\n' >$(@D)/METADATA
	printf '[torch.backends]\ncudasim = cudasim_torch:install\n' >$@
