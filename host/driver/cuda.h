/* The CUDA driver, opened with dlopen. Each function is pinned to the version of its signature. */
#ifndef OH_DRIVER_CUDA_H
#define OH_DRIVER_CUDA_H

#include <cuda.h>
#include <cudaTypedefs.h>

#include "base/error.h"

#define OH_CUDA_FUNCTIONS(X)                                                                       \
    X(Init, 2000)                                                                                  \
    X(DriverGetVersion, 2020)                                                                      \
    X(GetErrorName, 6000)                                                                          \
    X(GetErrorString, 6000)                                                                        \
    X(DeviceGet, 2000)                                                                             \
    X(DeviceGetCount, 2000)                                                                        \
    X(DeviceGetName, 2000)                                                                         \
    X(DeviceGetUuid, 11040)                                                                        \
    X(DeviceGetAttribute, 2000)                                                                    \
    X(DeviceCanAccessPeer, 4000)                                                                   \
    X(DevicePrimaryCtxRetain, 7000)                                                                \
    X(DevicePrimaryCtxRelease, 11000)                                                              \
    X(DevicePrimaryCtxGetState, 7000)                                                              \
    X(CtxGetDevice, 2000)                                                                          \
    X(CtxGetCurrent, 4000)                                                                         \
    X(CtxSetCurrent, 4000)                                                                         \
    X(CtxPushCurrent, 4000)                                                                        \
    X(CtxPopCurrent, 4000)                                                                         \
    X(CtxSynchronize, 2000)                                                                        \
    X(CtxEnablePeerAccess, 4000)                                                                   \
    X(ModuleLoadData, 2000)                                                                        \
    X(ModuleUnload, 2000)                                                                          \
    X(ModuleGetFunction, 2000)                                                                     \
    X(FuncLoad, 12040)                                                                             \
    X(FuncSetAttribute, 9000)                                                                      \
    X(OccupancyMaxActiveBlocksPerMultiprocessor, 6050)                                             \
    X(LaunchKernelEx, 11060)                                                                       \
    X(MemAlloc, 3020)                                                                              \
    X(MemFree, 3020)                                                                               \
    X(MemGetInfo, 3020)                                                                            \
    X(MemAllocAsync, 11020)                                                                        \
    X(MemFreeAsync, 11020)                                                                         \
    X(MemsetD8Async, 3020)                                                                         \
    X(MemsetD32Async, 3020)                                                                        \
    X(MemcpyHtoDAsync, 3020)                                                                       \
    X(MemcpyDtoHAsync, 3020)                                                                       \
    X(MemcpyDtoDAsync, 3020)                                                                       \
    X(MemHostAlloc, 2020)                                                                          \
    X(MemFreeHost, 2000)                                                                           \
    X(MemHostRegister, 6050)                                                                       \
    X(MemHostUnregister, 4000)                                                                     \
    X(MemHostGetDevicePointer, 3020)                                                               \
    X(IpcGetMemHandle, 4010)                                                                       \
    X(IpcOpenMemHandle, 11000)                                                                     \
    X(IpcCloseMemHandle, 4010)                                                                     \
    X(MemCreate, 10020)                                                                            \
    X(MemRelease, 10020)                                                                           \
    X(MemAddressReserve, 10020)                                                                    \
    X(MemAddressFree, 10020)                                                                       \
    X(MemMap, 10020)                                                                               \
    X(MemUnmap, 10020)                                                                             \
    X(MemSetAccess, 10020)                                                                         \
    X(MemGetAllocationGranularity, 10020)                                                          \
    X(MemExportToShareableHandle, 10020)                                                           \
    X(MemImportFromShareableHandle, 10020)                                                         \
    X(MulticastCreate, 12010)                                                                      \
    X(MulticastAddDevice, 12010)                                                                   \
    X(MulticastBindMem, 12010)                                                                     \
    X(MulticastUnbind, 12010)                                                                      \
    X(MulticastGetGranularity, 12010)                                                              \
    X(StreamCreate, 2000)                                                                          \
    X(StreamDestroy, 4000)                                                                         \
    X(StreamSynchronize, 2000)                                                                     \
    X(StreamQuery, 2000)                                                                           \
    X(StreamWaitEvent, 3020)                                                                       \
    X(StreamBeginCapture, 10010)                                                                   \
    X(StreamEndCapture, 10000)                                                                     \
    X(ThreadExchangeStreamCaptureMode, 10010)                                                      \
    X(EventCreate, 2000)                                                                           \
    X(EventDestroy, 4000)                                                                          \
    X(EventRecord, 2000)                                                                           \
    X(EventSynchronize, 2000)                                                                      \
    X(EventElapsedTime, 2000)                                                                      \
    X(StreamGetId, 12000)                                                                          \
    X(StreamGetCaptureInfo, 12030)                                                                 \
    X(StreamGetGreenCtx, 12040)                                                                    \
    X(UserObjectCreate, 11030)                                                                     \
    X(UserObjectRelease, 11030)                                                                    \
    X(GraphRetainUserObject, 11030)                                                                \
    X(EventQuery, 2000)                                                                            \
    X(GraphAddEventRecordNode, 11010)                                                              \
    X(GraphAddDependencies, 12030)                                                                 \
    X(GraphRemoveDependencies, 12030)                                                              \
    X(GraphInstantiateWithFlags, 11040)                                                            \
    X(GraphLaunch, 10000)                                                                          \
    X(GraphDestroy, 10000)                                                                         \
    X(GraphExecDestroy, 10000)

/* Members drop the "cu", since cuda.h turns many of the full names into macros. */
typedef struct {
#define OH_CUDA_MEMBER(name, version) PFN_cu##name##_v##version name;
    OH_CUDA_FUNCTIONS(OH_CUDA_MEMBER)
#undef OH_CUDA_MEMBER
} oh_cuda_table;

/* Filled by the first successful oh_cuda_open. */
extern oh_cuda_table oh_cu;

/* Opens and initialises the driver, once per process. With no driver or no device, every call gives
 * ONEHOP_ERR_CUDA and the reason; with one that lacks a function, ONEHOP_ERR_UNSUPPORTED. */
onehop_status oh_cuda_open(void);

/* The oldest release of NVIDIA's driver that runs this build's kernels. */
#define OH_OLDEST_DRIVER (CUDA_VERSION >= 13000 ? 580 : 550)

/* ONEHOP_ERR_UNSUPPORTED, with the cure, if the open driver is older than that. */
onehop_status oh_cuda_check_driver(void);

/* Sets the last error to "cu<name> failed: ...". */
void oh_cuda_set_error(const char *name, CUresult result) __attribute__((cold));

static inline onehop_status oh_cuda_check(const char *name, CUresult result)
{
    if (result == CUDA_SUCCESS)
        return ONEHOP_OK;
    oh_cuda_set_error(name, result);
    return ONEHOP_ERR_CUDA;
}

/* OH_CU(MemAlloc, &pointer, bytes) calls cuMemAlloc and gives an onehop_status. */
#define OH_CU(name, ...) oh_cuda_check(#name, oh_cu.name(__VA_ARGS__))

#endif
