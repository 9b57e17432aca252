BENCH_CUDA_SOURCES := bench/count_gpus.c bench/device_cuda.c bench/gpu.c bench/nccl.c bench/replay.c
BENCH_OBJECTS      := $(call objects,$(filter-out $(BENCH_CUDA_SOURCES),$(wildcard bench/*.c)) $(TOOL_SOURCES)) \
                      $(SPAWN_OBJECTS)
BENCH_LIBS         := $(SPAWN_LIBS) -ljansson -lm

ifneq ($(NVCC),)
# All that a program needs, beside the static library, to launch the baselines.
BASELINE_OBJECTS := $(call objects,bench/baselines/baselines.c bench/gpu.c) \
                    $(BUILD)/obj/bench/baselines/baseline_kernels.fatbin.o
BENCH_OBJECTS    += $(BASELINE_OBJECTS) $(call objects,$(filter-out bench/gpu.c,$(BENCH_CUDA_SOURCES))) \
                    $(BUILD)/obj/bench/harness.fatbin.o

$(BUILD)/obj/bench/harness.fatbin: bench/patience.h bench/tensor.h
$(BUILD)/obj/bench/baselines/baseline_kernels.fatbin: bench/patience.h bench/baselines/arguments.h
endif

$(BUILD)/bin/onehop-bench: $(BENCH_OBJECTS) $(STATIC_LIB)
	$(LINK) $^ $(BENCH_LIBS)

PROGRAMS += $(BUILD)/bin/onehop-bench

-include bench/compare/rules.mk
