/* Memory, streams, events and graphs: one driver call each. */
#include "runtime.h"
#include "test/sim/driver/corrupt.h"

#define ADDRESS(pointer) ((CUdeviceptr)(pointer))

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    if (devPtr)
        *devPtr = NULL;
    FORWARD(size || !devPtr ? cudasim_runtime_allocate((CUdeviceptr *)devPtr, size) : CUDA_SUCCESS);
}

cudaError_t cudaFree(void *devPtr)
{
    FORWARD(cuMemFree(ADDRESS(devPtr)));
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *devPtr)
{
    FORWARD(cuIpcGetMemHandle((CUipcMemHandle *)handle, ADDRESS(devPtr)));
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned int flags)
{
    union {
        cudaIpcMemHandle_t runtime;
        CUipcMemHandle driver;
    } same = {handle};
    FORWARD(cuIpcOpenMemHandle((CUdeviceptr *)devPtr, same.driver, flags));
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr)
{
    FORWARD(cuIpcCloseMemHandle(ADDRESS(devPtr)));
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned int flags)
{
    FORWARD(cuMemHostAlloc(pHost, size, flags));
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
    FORWARD(cuMemAllocHost(ptr, size));
}

cudaError_t cudaFreeHost(void *ptr)
{
    FORWARD(cuMemFreeHost(ptr));
}

cudaError_t cudaMallocAsync(void **devPtr, size_t size, cudaStream_t hStream)
{
    FORWARD(cuMemAllocAsync((CUdeviceptr *)devPtr, size, hStream));
}

cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream)
{
    FORWARD(cuMemFreeAsync(ADDRESS(devPtr), hStream));
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned int flags)
{
    FORWARD(cuMemHostRegister(ptr, size, flags));
}

cudaError_t cudaHostUnregister(void *ptr)
{
    FORWARD(cuMemHostUnregister(ptr));
}

/* Memory that CUDA does not know is no error. */
static CUresult describe_pointer(struct cudaPointerAttributes *attributes, const void *pointer)
{
    unsigned type;
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered,
                                                 .device = cudaInvalidDeviceId};
    if (cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ADDRESS(pointer)))
        return CUDA_SUCCESS;
    if (type == CU_MEMORYTYPE_DEVICE) {
        attributes->type = cudaMemoryTypeDevice;
        attributes->devicePointer = (void *)pointer;
    } else {
        attributes->type = cudaMemoryTypeHost;
        attributes->hostPointer = (void *)pointer;
        cuMemHostGetDevicePointer((CUdeviceptr *)&attributes->devicePointer, (void *)pointer, 0);
    }
    return cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 ADDRESS(pointer));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    FORWARD(attributes ? describe_pointer(attributes, ptr) : CUDA_ERROR_INVALID_VALUE);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    FORWARD(cuMemGetInfo(free, total));
}

/* With unified addressing, the pointers tell the direction. */
cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    (void)kind;
    FORWARD(cuMemcpy(ADDRESS(dst), ADDRESS(src), count));
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    (void)kind;
    FORWARD(cuMemcpyAsync(ADDRESS(dst), ADDRESS(src), count, stream));
}

cudaError_t cudaMemcpyPeerAsync(void *dst, int dstDevice, const void *src, int srcDevice,
                                size_t count, cudaStream_t stream)
{
    (void)dstDevice;
    (void)srcDevice;
    FORWARD(cuMemcpyDtoDAsync(ADDRESS(dst), ADDRESS(src), count, stream));
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count)
{
    FORWARD(cuMemsetD8(ADDRESS(devPtr), value, count));
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    FORWARD(cuMemsetD8Async(ADDRESS(devPtr), value, count, stream));
}

cudaError_t cudaStreamCreate(cudaStream_t *pStream)
{
    FORWARD(cuStreamCreate(pStream, 0));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned int flags)
{
    FORWARD(cuStreamCreate(pStream, flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned int flags, int priority)
{
    FORWARD(cuStreamCreateWithPriority(pStream, flags, priority));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    FORWARD(cuStreamDestroy(stream));
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    FORWARD(cuStreamQuery(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    FORWARD(cuStreamSynchronize(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags)
{
    FORWARD(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    FORWARD(cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
    FORWARD(cuStreamEndCapture(stream, pGraph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *pCaptureStatus)
{
    FORWARD(cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)pCaptureStatus));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     enum cudaStreamCaptureStatus *captureStatus_out,
                                     unsigned long long *id_out, cudaGraph_t *graph_out,
                                     const cudaGraphNode_t **dependencies_out,
                                     const cudaGraphEdgeData **edgeData_out,
                                     size_t *numDependencies_out)
{
    FORWARD(cuStreamGetCaptureInfo(stream, (CUstreamCaptureStatus *)captureStatus_out,
                                   (cuuint64_t *)id_out, graph_out, dependencies_out,
                                   (const CUgraphEdgeData **)edgeData_out, numDependencies_out));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    ASK(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode));
}

cudaError_t cudaEventCreate(cudaEvent_t *event)
{
    FORWARD(cuEventCreate(event, 0));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned int flags)
{
    FORWARD(cuEventCreate(event, flags));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    FORWARD(cuEventRecord(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned int flags)
{
    FORWARD(cuEventRecordWithFlags(event, stream, flags));
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    FORWARD(cuEventDestroy(event));
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    FORWARD(cuEventQuery(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    FORWARD(cuEventSynchronize(event));
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
{
    FORWARD(cuEventElapsedTime(ms, start, end));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags)
{
    FORWARD(cuGraphInstantiate(pGraphExec, graph, flags));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags)
{
    FORWARD(cuGraphInstantiate(pGraphExec, graph, flags));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *numNodes)
{
    FORWARD(cuGraphGetNodes(graph, nodes, numNodes));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream)
{
    FORWARD(cuGraphLaunch(graphExec, stream));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    FORWARD(cuGraphDestroy(graph));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec)
{
    FORWARD(cuGraphExecDestroy(graphExec));
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t *object_out, void *ptr, cudaHostFn_t destroy,
                                 unsigned int initialRefcount, unsigned int flags)
{
    FORWARD(cuUserObjectCreate(object_out, ptr, destroy, initialRefcount, flags));
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned int count)
{
    FORWARD(cuUserObjectRelease(object, count));
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object,
                                      unsigned int count, unsigned int flags)
{
    FORWARD(cuGraphRetainUserObject(graph, object, count, flags));
}
