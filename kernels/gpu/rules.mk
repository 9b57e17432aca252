# Any X.cu gives $(BUILD)/obj/X.fatbin.o, which defines oh_fatbin_<the base name of X>.
ifneq ($(NVCC),)

# Machine code for those of these that nvcc knows. Code for sm_X0 runs on every sm_XY, and the
# driver compiles the PTX for any later GPU. From sm_90 on, all have the same PTX.
GPU_ARCHITECTURES ?= 75 80 90 100 110 120
SASS_VERSIONS := $(filter $(GPU_ARCHITECTURES),$(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code)))
ptx_for        = $(if $(filter 7%,$1),75,$(if $(filter 8%,$1),80,90))
PTX_VERSIONS  := $(sort $(foreach s,$(GPU_ARCHITECTURES),$(call ptx_for,$s)))
GENCODE := $(foreach v,$(PTX_VERSIONS),-gencode arch=compute_$v,code=compute_$v) \
           $(foreach s,$(SASS_VERSIONS),-gencode arch=compute_$(call ptx_for,$s),code=sm_$s)

# Every program carries the kernels. nvcc has had the second option since 12.8.
COMPRESSION := -Xfatbin -compress-all $(if $(filter 12.4 12.5 12.6,$(NVCC_RELEASE)),,--compress-mode=size)

# -fmad=false is part of the promise of exact bits. A spill or any other local memory is a warning,
# since it costs only time. The kernels are fitted to nvcc 13's use of registers.
NO_SPILLS      := -Xptxas --warn-on-spills,--warn-on-local-memory-usage
SPILL_WARNINGS := $(if $(IS_CUDA_12),,$(NO_SPILLS))
NVCC_FLAGS := -std=c++17 -O3 -fmad=false -I. -Iinclude -Ikernels/gpu \
              $(if $(WERROR),-Werror all-warnings) $(SPILL_WARNINGS)
PROTOCOL    := $(sort $(wildcard include/onehop/detail/*))
GPU_SOURCES := $(wildcard kernels/gpu/*.cu kernels/gpu/*.cuh kernels/gpu/*.h) $(PROTOCOL) include/onehop.h

# Users' kernels carry a digest of the headers that they were built with, and the library compares it.
DIGEST         := $(BUILD)/include/onehop/detail/digest.h
DEVICE_HEADERS := include/onehop/device.cuh $(PROTOCOL) $(DIGEST)
$(DIGEST): $(filter-out $(DIGEST),$(DEVICE_HEADERS)) include/onehop.h
	@mkdir -p $(@D)
	digest=$$(cat $^ | sha256sum | cut -c -16) && \
	    printf '#define OH_PROTOCOL_DIGEST UINT64_C(0x%s)\n#define OH_PROTOCOL_NAMESPACE protocol_%s\n' \
	        $$digest $$digest >$@

OH_CPPFLAGS += -isystem $(BUILD)/include
$(BUILD)/obj/host/transport/cuda/launch_user.o $(BUILD)/lint/host/transport/cuda/launch_user.c.ok: $(DIGEST)

# A program with kernels of its own, built as a user would, with the flags in $1.
# The simulator needs the runtime shared.
define build_cuda_program
	@mkdir -p $(@D)
	$(NVCC) -std=c++17 -O3 $(if $(WERROR),-Werror all-warnings) -Iinclude -I$(BUILD)/include -cudart shared \
	    -gencode arch=compute_75,code=compute_75 -gencode arch=compute_90,code=[compute_90,sm_90] \
	    $< -o $@ $1 -L$(BUILD)/lib -lonehop -Xlinker --enable-new-dtags,-rpath,'$$ORIGIN/../lib:$$ORIGIN/runtime' \
	    $(if $(SANITIZE),-Xcompiler -fsanitize=$(firstword $(subst $(comma), ,$(SANITIZE))))
endef

$(BUILD)/obj/%.fatbin: %.cu $(GPU_SOURCES)
	@mkdir -p $(@D)
	$(NVCC) $(NVCC_FLAGS) $(GENCODE) --threads 0 $(COMPRESSION) -fatbin $< -o $@

$(BUILD)/obj/%.fatbin.o: $(BUILD)/obj/%.fatbin kernels/gpu/embed.S
	$(CC) -DFATBIN='"$<"' -DSYMBOL=oh_fatbin_$(notdir $*) -c kernels/gpu/embed.S -o $@

# The fallback's kernels, for a driver that is older than the toolkit and so refuses its version of
# PTX. ptxas checks that they use nothing newer than the version that they then claim.
$(BUILD)/obj/kernels/gpu/marks.ptx.o: $(GPU_SOURCES) kernels/gpu/embed.S
	@mkdir -p $(@D)
	$(NVCC) $(NVCC_FLAGS) -arch=compute_75 -ptx kernels/gpu/marks.cu -o $(@:.o=)
	sed -i 's/^\.version .*/.version 7.0/' $(@:.o=)
	$(NVCC) -arch=sm_75 -cubin $(@:.o=) -o $(@:.o=.cubin)
	$(CC) -DFATBIN='"$(@:.o=)"' -DSYMBOL=oh_ptx_marks -c kernels/gpu/embed.S -o $@

GPU_MODULES := kernels fusions

# Only the PTX of one family of GPUs, from nvcc 12.9 on, can convert to fp4. sm_100's is carried too,
# for the simulator to run.
ifneq ($(findstring compute_100f,$(shell $(NVCC) --help)),)
FROM_90_100 := compute_90,code=sm_100
FROM_90_120 := compute_90,code=sm_120
FAMILY_100  := compute_100f,code=sm_100f -gencode arch=compute_100f,code=compute_100f
FAMILY_120  := compute_120f,code=sm_120f
$(BUILD)/obj/kernels/gpu/fusions.fatbin: GENCODE := \
    $(subst $(FROM_90_100),$(FAMILY_100),$(subst $(FROM_90_120),$(FAMILY_120),$(GENCODE)))
endif

define ptx_rule
$(BUILD)/kernels/$1_%.ptx: $(GPU_SOURCES)
	@mkdir -p $$(@D)
	$$(NVCC) $$(NVCC_FLAGS) -arch=compute_$$* -ptx kernels/gpu/$1.cu -o $$@
endef
$(foreach m,$(GPU_MODULES),$(eval $(call ptx_rule,$m)))

$(BUILD)/kernels/%.fatbin: $(BUILD)/obj/kernels/gpu/%.fatbin
	mkdir -p $(@D) && cp $< $@

GPU_KERNEL_OBJECTS := $(addprefix $(BUILD)/obj/kernels/gpu/,$(GPU_MODULES:=.fatbin.o) marks.fatbin.o marks.ptx.o)

.PHONY: kernels
kernels: $(foreach m,$(GPU_MODULES),$(addprefix $(BUILD)/kernels/$m,.fatbin $(PTX_VERSIONS:%=_%.ptx)))

endif
