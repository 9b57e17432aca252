GPU_CHECK := $(BUILD)/gpu-check
GPU_CHECK_PROGRAMS := $(BUILD)/test/conformance/conformance $(BUILD)/bin/onehop-bench \
                      $(BUILD)/bin/onehop-run $(BUILD)/bin/onehop-probe $(BUILD)/test/unit/test_cpu_kernels
GPU_CHECK_PEERS    := $(wildcard bench/peers/gpu*.py bench/peers/cores.py bench/plot*.py)
GPU_CHECK_DROP_IN  := test/dropin/on-gpu test/dropin/torch_job.py $(DROPIN_TEST)/app $(DROP_IN_BY_PATH)

ifneq ($(NVCC),)
include test/support/rules.mk
ONE_GRID           := $(BUILD)/test/one-grid
ONE_GRID_KERNELS   := $(GPU_MODULES:%=$(BUILD)/obj/test/gpu-check/one-grid/%.fatbin)
GPU_CHECK_PROGRAMS += $(ONE_GRID) $(BUILD)/test/sweep $(DEVICE_TEST) \
                      $(BUILD)/examples/gpu_recovery $(BUILD)/examples/matvec

$(BUILD)/test/sweep: $(call objects,test/gpu-check/sweep.c test/cost/sums.c) $(STATIC_LIB)
	$(LINK) $^ -ldl

# GPUs other than Hopper compile its PTX when it starts.
$(ONE_GRID_KERNELS): GENCODE := -gencode arch=compute_75,code=compute_75 \
                                -gencode arch=compute_90,code=[compute_90,sm_90]
# These are never timed, so they may spill.
$(ONE_GRID_KERNELS): NVCC_FLAGS := $(filter-out $(SPILL_WARNINGS),$(NVCC_FLAGS))
$(ONE_GRID_KERNELS): test/gpu-check/one-grid/ranks.h
$(ONE_GRID): $(call objects,test/gpu-check/one-grid/main.c) $(ONE_GRID_KERNELS:=.o) $(SUPPORT_OBJECTS) \
             $(STATIC_LIB)
	$(LINK) $^ $(SUPPORT_LIBS)
endif

# The programs are the ones that the other tests run, less their debugging information, with the
# libraries that a bare machine lacks. The CUDA runtime is apart, so that the simulator's comes first.
$(GPU_CHECK)/run: test/gpu-check/run $(GPU_CHECK_PROGRAMS) $(if $(NVCC),$(GPU_CHECK_DROP_IN) $(SHARED_LIB)) \
                  $(IMPORTABLE) $(wildcard test/torch/ranks/*.py) examples/tensor_parallel.py \
                  $(GPU_CHECK_PEERS)
	rm -rf $(@D) && mkdir -p $(@D)/lib
	install -s $(GPU_CHECK_PROGRAMS) $(@D)
	ldd $(GPU_CHECK_PROGRAMS) | awk '$$1 ~ /^lib(cmocka|jansson|hwloc|udev)/ { print $$3 }' | sort -u | \
	    xargs cp -L -t $(@D)/lib
ifneq ($(NVCC),)
	install -s $(BUILD)/lib/$(SONAME) $(@D)/lib
	install -D -t $(@D)/runtime $(firstword $(wildcard $(CUDA_LIBDIRS:=/libcudart.so.??)))
	install -D -t $(@D)/drop-in $(filter test/%,$(GPU_CHECK_DROP_IN))
	install -D -s -t $(@D)/drop-in/bin $(DROPIN_TEST)/app $(BUILD)/bin/onehop-run
	install -D -s -t $(@D)/drop-in/lib $(DROP_IN) $(DROP_IN_BY_PATH)
endif
	install -D -m 644 -t $(@D)/python/onehop $(IMPORTABLE)
	install -D -m 644 -t $(@D)/python/checks test/torch/ranks/*.py
	install -m 644 -t $(@D)/python examples/tensor_parallel.py
	install -D -m 644 -t $(@D)/python/peers $(GPU_CHECK_PEERS)
	install $< $@

TEST_BUILDS += $(GPU_CHECK)/run
TESTS       += test-gpu-check

.PHONY: gpu-check-folder test-gpu-check

gpu-check-folder: $(GPU_CHECK)/run ## build/gpu-check/, to copy to a machine with GPUs

test-gpu-check: gpu-check-folder $(if $(NVCC),sim)
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/gpu-check/test_gpu_check.py
