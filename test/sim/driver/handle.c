#include "handle.h"

#include "base.h"
#include "context.h"
#include "entry.h"
#include "multicast.h"
#include "stream.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#define FABRIC_MAGIC UINT64_C(0x6261666d6973)

struct handle {
    struct object object;
    struct memory *memory;
};

struct fabric_handle {
    uint64_t magic;
    struct locator locator;
};

CUmemGenericAllocationHandle handle_create(struct memory *memory)
{
    struct handle *handle = allocate(sizeof *handle);
    handle->memory = memory;
    return (uintptr_t)object_add(&handle->object, MEMORY_HANDLE, NULL, NULL);
}

struct memory *handle_memory(CUmemGenericAllocationHandle handle)
{
    const struct handle *found = object_find((void *)handle, MEMORY_HANDLE);
    return found ? found->memory : NULL;
}

CUresult handle_check_types(unsigned long long types)
{
    REQUIRE(machine.virtual_memory, NOT_SUPPORTED, "no virtual memory management");
    REQUIRE(!(types & ~(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC)),
            INVALID_VALUE, "not a type of handle that Linux has");
    if (types & CU_MEM_HANDLE_TYPE_FABRIC) {
        REQUIRE(machine.fabric != FABRIC_NONE, NOT_SUPPORTED, "no fabric handles");
        REQUIRE(machine.fabric == FABRIC_IMEX, NOT_PERMITTED, "no IMEX channel");
    }
    return CUDA_SUCCESS;
}

static CUresult check_properties(const CUmemAllocationProp *properties)
{
    REQUIRE(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE,
            "the type must be CU_MEM_ALLOCATION_TYPE_PINNED");
    REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE, NOT_SUPPORTED,
            "only device locations are simulated");
    REQUIRE(context_of_device(properties->location.id), INVALID_DEVICE, "no such device");
    return handle_check_types(0);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option)
{
    ENTER(NEEDS_INIT);
    REQUIRE(granularity && option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, INVALID_VALUE,
            "a null pointer or an unknown option");
    TRY(check_properties(prop));
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags)
{
    ENTER(NEEDS_INIT | NOT_IN_CAPTURE);
    REQUIRE(handle && !flags, INVALID_VALUE, "a null pointer, or flags other than 0");
    REQUIRE(size && size % GRANULARITY == 0, INVALID_VALUE, "not a multiple of the granularity");
    TRY(check_properties(prop));
    TRY(handle_check_types(prop->requestedHandleTypes));
    struct context *device = context_of_device(prop->location.id);
    TRY(streams_wait_for_kernels(device));
    struct memory *memory;
    TRY(memory_create(device, size, prop->requestedHandleTypes, &memory));
    *handle = handle_create(memory);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(NEEDS_INIT);
    struct handle *found = object_find((void *)handle, MEMORY_HANDLE);
    REQUIRE(found, INVALID_VALUE, "not a live handle");
    memory_release(found->memory);
    object_remove(&found->object);
    free(found);
    return CUDA_SUCCESS;
}

static bool is_one_type(CUmemAllocationHandleType type)
{
    return type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || type == CU_MEM_HANDLE_TYPE_FABRIC;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    const struct memory *memory = handle_memory(handle);
    REQUIRE(shareableHandle && memory && !flags, INVALID_VALUE, "a bad pointer, handle or flag");
    TRY(handle_check_types(handleType));
    REQUIRE(is_one_type(handleType) && memory->header->handle_types & handleType, INVALID_VALUE,
            "this type of handle was not requested at creation");
    if (handleType == CU_MEM_HANDLE_TYPE_FABRIC) {
        struct fabric_handle contents = {FABRIC_MAGIC, memory->locator};
        memset(shareableHandle, 0, sizeof(CUmemFabricHandle));
        memcpy(shareableHandle, &contents, sizeof contents);
        return CUDA_SUCCESS;
    }
    int descriptor = fcntl(memory->locator.descriptor, F_DUPFD_CLOEXEC, 0);
    REQUIRE(descriptor >= 0, OPERATING_SYSTEM, "no file descriptor is free");
    *(int *)shareableHandle = descriptor;
    return CUDA_SUCCESS;
}

static struct memory *open_fabric_handle(const void *handle)
{
    struct fabric_handle contents = {0};
    if (handle)
        memcpy(&contents, handle, sizeof contents);
    return contents.magic == FABRIC_MAGIC ? memory_open(&contents.locator) : NULL;
}

static CUresult check_import(const struct memory_header *header, CUmemAllocationHandleType type)
{
    REQUIRE(header->handle_types & type, INVALID_VALUE, "not this type of handle");
    if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        REQUIRE(machine_clique_of_host(header->host) == machine_clique_of_host(machine.host),
                NOT_PERMITTED, "the handle is from another NVLink domain");
    else
        REQUIRE(header->host == machine.host, INVALID_VALUE, "a descriptor from another host");
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType)
{
    ENTER(NEEDS_INIT);
    REQUIRE(handle && is_one_type(shHandleType), INVALID_VALUE, "a null pointer or a bad type");
    TRY(handle_check_types(shHandleType));
    struct memory *memory = shHandleType == CU_MEM_HANDLE_TYPE_FABRIC
                                ? open_fabric_handle(osHandle)
                                : memory_import((int)(intptr_t)osHandle);
    REQUIRE(memory, INVALID_VALUE, "not a handle, or its memory is gone");
    CUresult result = check_import(memory->header, shHandleType);
    if (result != CUDA_SUCCESS) {
        memory_release(memory);
        return result;
    }
    if (memory->header->gpu == NO_GPU && !memory->team)
        team_attach(memory);
    *handle = handle_create(memory);
    return CUDA_SUCCESS;
}
