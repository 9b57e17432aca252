/* Devices and errors. */
#include "runtime.h"

#include <pthread.h>

static _Thread_local cudaError_t last_error;

cudaError_t report(CUresult result)
{
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
        last_error = (cudaError_t)result;
    return (cudaError_t)result;
}

cudaError_t cudaPeekAtLastError(void)
{
    return last_error;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    const char *text;
    return cuGetErrorString((CUresult)error, &text) ? "unrecognized error code" : text;
}

const char *cudaGetErrorName(cudaError_t error)
{
    const char *name;
    return cuGetErrorName((CUresult)error, &name) ? "unrecognized error code" : name;
}

/* The runtime keeps its reference to a context until the process ends. */
static CUresult find_context(int device, CUcontext *context)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUcontext contexts[MAX_DEVICES];
    TRY(cuInit(0));
    TRY(cuDeviceGet(&device, device));
    pthread_mutex_lock(&lock);
    CUresult result =
        contexts[device] ? CUDA_SUCCESS : cuDevicePrimaryCtxRetain(&contexts[device], device);
    pthread_mutex_unlock(&lock);
    *context = contexts[device];
    return result;
}

static CUresult select_device(int device)
{
    CUcontext context;
    TRY(find_context(device, &context));
    return cuCtxSetCurrent(context);
}

static CUresult find_current(int *device)
{
    CUcontext context;
    TRY(cuInit(0));
    TRY(cuCtxGetCurrent(&context));
    *device = 0;
    return context ? cuCtxGetDevice(device) : CUDA_SUCCESS;
}

CUresult activate(int *device)
{
    TRY(find_current(device));
    return select_device(*device);
}

cudaError_t cudaSetDevice(int device)
{
    return report(select_device(device));
}

cudaError_t cudaGetDevice(int *device)
{
    return report(device ? find_current(device) : CUDA_ERROR_INVALID_VALUE);
}

cudaError_t cudaGetDeviceCount(int *count)
{
    ASK(cuDeviceGetCount(count));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
    ASK(cuDeviceGetAttribute(value, (CUdevice_attribute)attr, device));
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice)
{
    ASK(cuDeviceCanAccessPeer(canAccessPeer, device, peerDevice));
}

static CUresult enable_peer(int device, unsigned flags)
{
    CUcontext context;
    TRY(find_context(device, &context));
    return cuCtxEnablePeerAccess(context, flags);
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned int flags)
{
    FORWARD(enable_peer(peerDevice, flags));
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device)
{
    ASK(cuDeviceGetPCIBusId(pciBusId, len, device));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    if (leastPriority)
        *leastPriority = 0;
    if (greatestPriority)
        *greatestPriority = -5;
    FORWARD(CUDA_SUCCESS);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned int cudaVersion, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus)
{
    ASK(cuGetProcAddress(symbol, funcPtr, (int)cudaVersion, flags,
                         (CUdriverProcAddressQueryResult *)driverStatus));
}

/* The other fields are 0. */
static CUresult describe(struct cudaDeviceProp *properties, int device)
{
    *properties = (struct cudaDeviceProp){0};
    const struct {
        int *field;
        CUdevice_attribute attribute;
    } fields[] = {
        {&properties->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
        {&properties->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
        {&properties->multiProcessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
        {&properties->warpSize, CU_DEVICE_ATTRIBUTE_WARP_SIZE},
        {&properties->maxThreadsPerBlock, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK},
        {&properties->maxThreadsPerMultiProcessor,
         CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR},
        {&properties->regsPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR},
        {&properties->unifiedAddressing, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING},
        {&properties->pciDomainID, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID},
        {&properties->pciBusID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID},
        {&properties->pciDeviceID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID},
    };
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        TRY(cuDeviceGetAttribute(fields[i].field, fields[i].attribute, device));
    TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
    TRY(cuDeviceGetUuid(&properties->uuid, device));
    return cuDeviceTotalMem(&properties->totalGlobalMem, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    ASK(prop ? describe(prop, device) : CUDA_ERROR_INVALID_VALUE);
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    return report(cuDriverGetVersion(driverVersion));
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion)
{
    if (runtimeVersion)
        *runtimeVersion = CUDART_VERSION;
    return report(runtimeVersion ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE);
}

cudaError_t cudaDeviceSynchronize(void)
{
    FORWARD(cuCtxSynchronize());
}

static CUresult reset(void)
{
    int device;
    TRY(find_current(&device));
    forget_kernels(device);
    return cuDevicePrimaryCtxReset(device);
}

cudaError_t cudaDeviceReset(void)
{
    return report(reset());
}
