# The drop-in holds its own hidden copy of the library, and depends on no NCCL.
#
# The library for opening by path has no code. It depends on the drop-in and then on libnccl.so.2,
# so dlsym finds what we wrap in the first and all else in the second, and a process that also
# preloads the drop-in has only one. An empty stand-in gives the linker NCCL's name.

ifneq ($(NVCC),)
DROP_IN         := $(BUILD)/lib/libonehop-nccl.so
DROP_IN_BY_PATH := $(BUILD)/lib/libonehop-nccl-path.so
DROP_IN_OBJECTS := $(call objects,$(wildcard host/adapter/nccl/*.c))
NCCL_NAME_ONLY  := $(BUILD)/obj/host/adapter/nccl/name-only.so
ADAPTERS        += $(DROP_IN) $(DROP_IN_BY_PATH)

$(DROP_IN): $(DROP_IN_OBJECTS) $(STATIC_LIB) host/adapter/nccl/exports.map
	$(LINK) -shared -Wl,-soname,$(@F),--version-script=host/adapter/nccl/exports.map \
	    -Wl,-z,defs,-z,nodelete $(DROP_IN_OBJECTS) $(STATIC_LIB)

# These stand in for functions of the C library: dlsym.c says why they need the flags.
$(call objects,host/adapter/nccl/dlsym.c host/adapter/nccl/unused.c): \
    override CFLAGS += -O2 -foptimize-sibling-calls -fno-sanitize=all

$(NCCL_NAME_ONLY):
	$(LINK) -shared -nostdlib -Wl,-soname,libnccl.so.2 -x c /dev/null

$(DROP_IN_BY_PATH): $(DROP_IN) $(NCCL_NAME_ONLY)
	$(LINK) -shared -nostdlib -Wl,-soname,$(@F),--enable-new-dtags,-rpath,'$$ORIGIN' \
	    -Wl,--no-as-needed $^
endif
