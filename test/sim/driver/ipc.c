/* cudaIpc handles. */
#include "entry.h"
#include "space.h"
#include "stream.h"

#include <string.h>
#include <unistd.h>

#define IPC_MAGIC UINT64_C(0x6370696d6973)

struct ipc_handle {
    uint64_t magic;
    struct locator locator;
    int64_t host;
};

_Static_assert(sizeof(struct ipc_handle) <= sizeof(CUipcMemHandle), "it travels as one");

CUresult cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr)
{
    ENTER(NEEDS_CONTEXT);
    const struct mapping *mapping = space_find_base(dptr, ALLOCATION);
    REQUIRE(pHandle && mapping && !mapping->pooled, INVALID_VALUE,
            "not an address that cuMemAlloc returned");
    struct ipc_handle handle = {IPC_MAGIC, mapping->memory->locator, machine.host};
    memset(pHandle, 0, sizeof *pHandle);
    memcpy(pHandle, &handle, sizeof handle);
    return CUDA_SUCCESS;
}

static struct mapping *find_open(const struct context *context, const struct locator *locator)
{
    for (struct mapping *mapping = object_first(IPC_MAPPING); mapping;
         mapping = object_next(mapping))
        if (mapping->object.context == context && mapping->memory->locator.inode == locator->inode)
            return mapping;
    return NULL;
}

static CUresult check_opening(const struct memory *memory, int gpu, unsigned flags)
{
    int owner = memory->header->gpu;
    REQUIRE(!memory->header->revoked, INVALID_HANDLE, "the memory has been freed");
    REQUIRE(machine_reaches(gpu, owner), PEER_ACCESS_UNSUPPORTED, "no peer access");
    REQUIRE(owner == gpu || flags, INVALID_VALUE, "another GPU's memory needs the peer flag");
    return CUDA_SUCCESS;
}

static CUresult open_anew(struct context *context, const struct locator *locator, unsigned flags,
                          struct mapping **mapping)
{
    struct memory *memory = memory_open(locator);
    REQUIRE(memory, INVALID_HANDLE, "the memory or its process is gone");
    CUresult result = check_opening(memory, context->gpu, flags);
    if (result == CUDA_SUCCESS)
        return space_map_anywhere(IPC_MAPPING, context, memory, mapping);
    memory_release(memory);
    return result;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned int Flags)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    struct ipc_handle contents;
    memcpy(&contents, &handle, sizeof contents);
    REQUIRE(pdptr && !(Flags & ~CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), INVALID_VALUE,
            "a null pointer or unknown flags");
    REQUIRE(contents.magic == IPC_MAGIC, INVALID_VALUE, "not a handle");
    REQUIRE(contents.host == machine.host, INVALID_HANDLE, "the handle is from another host");
    REQUIRE(contents.locator.process != getpid(), INVALID_CONTEXT, "the process's own handle");
    struct context *context = context_current();
    TRY(streams_wait_for_kernels(context));
    struct mapping *mapping = find_open(context, &contents.locator);
    if (!mapping)
        TRY(open_anew(context, &contents.locator, Flags, &mapping));
    mapping->opens++;
    *pdptr = mapping->base;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    TRY(streams_wait_for_all(context_current()));
    struct mapping *mapping = space_find_base(dptr, IPC_MAPPING);
    REQUIRE(mapping, INVALID_VALUE, "not an address that cuIpcOpenMemHandle returned");
    REQUIRE(mapping->object.context == context_current(), INVALID_CONTEXT,
            "another context opened it");
    if (!--mapping->opens)
        space_unmap(mapping);
    return CUDA_SUCCESS;
}
