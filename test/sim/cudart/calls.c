/* Memory, streams, events and graphs: one driver call each. */
#include "runtime.h"

#define ADDRESS(pointer) ((CUdeviceptr)(pointer))

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    if (devPtr)
        *devPtr = NULL;
    FORWARD(size || !devPtr ? cuMemAlloc((CUdeviceptr *)devPtr, size) : CUDA_SUCCESS);
}

cudaError_t cudaFree(void *devPtr)
{
    FORWARD(cuMemFree(ADDRESS(devPtr)));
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
