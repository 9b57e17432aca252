/* NCCL's allocator, and registration, which is checked and changes nothing. */
#include "group.h"
#include "test/sim/driver/base.h"

#include <stdlib.h>

struct window {
    void *buffer;
    size_t bytes;
    ncclWindow_t *result;
};

static bool has_virtual_memory(CUdevice device)
{
    int supported = 0;
    cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                         device);
    return supported;
}

static ncclResult_t is_virtual(const void *pointer, bool *result)
{
    bool plain;
    TRY_CUDA(cuPointerGetAttribute(&plain, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                   (CUdeviceptr)pointer));
    *result = !plain;
    return ncclSuccess;
}

static ncclResult_t open_to_peers(CUdeviceptr address, size_t bytes, CUdevice owner)
{
    int count;
    TRY_CUDA(cuDeviceGetCount(&count));
    for (CUdevice device = 0; device < count; device++) {
        int reaches;
        CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device},
                                  CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        TRY_CUDA(cuDeviceCanAccessPeer(&reaches, device, owner));
        if (reaches || device == owner)
            TRY_CUDA(cuMemSetAccess(address, bytes, &access, 1));
    }
    return ncclSuccess;
}

static ncclResult_t allocate_virtual(CUdeviceptr *address, size_t bytes, CUdevice device)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
    size_t unit;
    CUmemGenericAllocationHandle handle;
    TRY_CUDA(
        cuMemGetAllocationGranularity(&unit, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    bytes = round_up(bytes, unit);
    TRY_CUDA(cuMemCreate(&handle, bytes, &properties, 0));
    CUresult mapped = cuMemAddressReserve(address, bytes, unit, 0, 0);
    if (mapped == CUDA_SUCCESS)
        mapped = cuMemMap(*address, bytes, 0, handle, 0);
    cuMemRelease(handle);
    TRY(from_cuda(mapped, "mapping memory"));
    return open_to_peers(*address, bytes, device);
}

ncclResult_t ncclMemAlloc(void **ptr, size_t size)
{
    ENTER();
    REQUIRE(ptr, UnhandledCudaError, "the result's pointer is NULL");
    CUdevice device;
    CUdeviceptr address = 0;
    TRY(current_device(&device));
    if (size && has_virtual_memory(device))
        TRY(allocate_virtual(&address, size, device));
    else if (size)
        TRY_CUDA(cuMemAlloc(&address, size));
    *ptr = (void *)address;
    live[ALLOCATIONS] += size > 0;
    return ncclSuccess;
}
ALIAS(ncclMemAlloc);

ncclResult_t ncclMemFree(void *ptr)
{
    ENTER();
    if (!ptr)
        return ncclSuccess;
    bool virtual;
    size_t bytes;
    CUdeviceptr address = (CUdeviceptr)ptr;
    TRY(is_virtual(ptr, &virtual));
    if (virtual) {
        TRY_CUDA(cuMemGetAddressRange(NULL, &bytes, address));
        TRY_CUDA(cuMemUnmap(address, bytes));
        TRY_CUDA(cuMemAddressFree(address, bytes));
    } else {
        TRY_CUDA(cuMemFree(address));
    }
    live[ALLOCATIONS]--;
    return ncclSuccess;
}
ALIAS(ncclMemFree);

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle)
{
    ENTER();
    HOLD(comm);
    (void)size;
    REQUIRE(buff && handle, InvalidArgument, "a null pointer");
    struct registration *registration = allocate(sizeof *registration);
    LIST_INSERT_HEAD(&comm->registrations, registration, link);
    live[REGISTRATIONS]++;
    *handle = registration;
    return ncclSuccess;
}
ALIAS(ncclCommRegister);

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    ENTER();
    HOLD(comm);
    if (!handle)
        return ncclSuccess;
    struct registration *each = LIST_FIRST(&comm->registrations);
    while (each && each != handle)
        each = LIST_NEXT(each, link);
    REQUIRE(each, InvalidUsage, "this communicator has no such registration");
    LIST_REMOVE(each, link);
    free(each);
    live[REGISTRATIONS]--;
    return ncclSuccess;
}
ALIAS(ncclCommDeregister);

/* Every rank must take part. */
static ncclResult_t run_window(struct ncclComm *comm, const void *arguments)
{
    const struct window *window = arguments;
    if (has_virtual_memory(comm->device)) {
        bool virtual;
        TRY(is_virtual(window->buffer, &virtual));
        REQUIRE(virtual, UnhandledCudaError, "a window needs memory like ncclMemAlloc's");
        REQUIRE((uintptr_t)window->buffer % NCCL_WIN_REQUIRED_ALIGNMENT == 0, InvalidArgument,
                "a window must be aligned to %d bytes", NCCL_WIN_REQUIRED_ALIGNMENT);
    }
    size_t sizes[MAX_RANKS];
    TRY(world_exchange(&comm->world, &window->bytes, sizes, sizeof *sizes, NULL, &comm->stop));
    return ncclCommRegister(comm, window->buffer, window->bytes, (void **)window->result);
}

static ncclResult_t add_window(struct ncclComm *comm, struct window *window)
{
    REQUIRE(window->result, InvalidArgument, "the window's pointer is NULL");
    TRY(comm_check_ready(comm));
    return group_add_job(comm, (struct job){run_window, window}, sizeof *window, false);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win,
                                    int winFlags)
{
    ENTER();
    HOLD(comm);
    (void)winFlags;
    if (!buff || !size)
        return ncclSuccess;
    group_start();
    return group_end_quietly(add_window(comm, &(struct window){buff, size, win}));
}
ALIAS(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win)
{
    ENTER();
    return ncclCommDeregister(comm, win);
}
ALIAS(ncclCommWindowDeregister);
