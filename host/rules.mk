CUDA_SOURCES := $(wildcard host/transport/cuda/*.c host/transport/nccl/*.c) host/driver/cuda.c \
                host/topo/gpu.c host/core/order.c
LIB_SOURCES  := $(filter-out host/adapter/% $(if $(NVCC),,$(CUDA_SOURCES)), \
                    $(wildcard host/*/*.c host/*/*/*.c)) $(wildcard kernels/cpu/*.c)
LIB_OBJECTS  := $(call objects,$(LIB_SOURCES)) $(GPU_KERNEL_OBJECTS)
SONAME       := libonehop.so.0

$(STATIC_LIB): $(LIB_OBJECTS)
	mkdir -p $(@D) && rm -f $@ && $(AR) qcs $@ $^

# Watch threads and deferred frees can outlive a dlclose, hence nodelete.
$(BUILD)/lib/$(SONAME): $(LIB_OBJECTS) host/onehop.map
	$(LINK) -shared -Wl,-soname,$(SONAME),--version-script=host/onehop.map,-z,defs,-z,nodelete \
	    $(LIB_OBJECTS)

$(SHARED_LIB): $(BUILD)/lib/$(SONAME)
	ln -sf $(SONAME) $@
