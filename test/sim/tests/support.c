#include "support.h"

CUcontext use_device(int device)
{
    CUcontext context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxSetCurrent(context));
    return context;
}

CUstream new_stream(void)
{
    CUstream stream;
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

CUevent new_event(void)
{
    CUevent event;
    OK(cuEventCreate(&event, 0));
    return event;
}

CUdeviceptr new_zeros(size_t bytes)
{
    CUdeviceptr address;
    OK(cuMemAlloc(&address, bytes));
    OK(cuMemsetD8(address, 0, bytes));
    OK(cuStreamSynchronize(NULL));
    return address;
}

volatile uint32_t *new_host_word(void)
{
    uint32_t *word;
    OK(cuMemHostAlloc((void **)&word, sizeof *word, CU_MEMHOSTALLOC_DEVICEMAP));
    *word = 0;
    return word;
}

uint32_t word_at(CUdeviceptr address)
{
    uint32_t word;
    OK(cuMemcpyDtoH(&word, address, sizeof word));
    return word;
}

CUmemAllocationProp properties_of(int device, CUmemAllocationHandleType types)
{
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = types,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
}

CUmemGenericAllocationHandle new_granule(int device, CUmemAllocationHandleType types)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = properties_of(device, types);
    OK(cuMemCreate(&handle, GRANULE, &properties, 0));
    return handle;
}

CUresult allow(CUdeviceptr address, int device, CUmemAccess_flags flags)
{
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, flags};
    return cuMemSetAccess(address, GRANULE, &access, 1);
}

CUdeviceptr map_granule(CUmemGenericAllocationHandle handle, int device)
{
    CUdeviceptr address;
    OK(cuMemAddressReserve(&address, GRANULE, 0, 0, 0));
    OK(cuMemMap(address, GRANULE, 0, handle, 0));
    OK(allow(address, device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    return address;
}

CUresult store(CUdeviceptr to, uint32_t value)
{
    OK(LAUNCH(.kernel = "store", .to = to, .value = value));
    return cuCtxSynchronize();
}

volatile uint32_t *block_stream(CUstream stream)
{
    volatile uint32_t *gate = new_host_word();
    OK(LAUNCH(.kernel = "await", .from = (CUdeviceptr)gate, .value = 1, .stream = stream));
    return gate;
}

bool stays_busy(CUstream stream)
{
    for (int i = 0; i < 20; i++)
        if (cuStreamQuery(stream) != CUDA_ERROR_NOT_READY)
            return false;
    return true;
}
