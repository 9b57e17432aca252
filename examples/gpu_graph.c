/* One thread drives up to four GPUs. Each GPU's all-reduce is captured into a CUDA graph, which is
 * replayed on new data. The buffers are ordinary memory, and nothing is registered.
 *
 *     build/examples/gpu_graph */
#include "check.h"

#define MOST_GPUS 4
#define COUNT 7168

typedef struct {
    CUcontext context;
    CUstream stream;
    CUdeviceptr values;
    CUgraphExec graph;
} gpu;

static void open_gpu(gpu *self, int ordinal)
{
    CUdevice device;

    check_cuda(cuDeviceGet(&device, ordinal));
    check_cuda(cuDevicePrimaryCtxRetain(&self->context, device));
    check_cuda(cuCtxSetCurrent(self->context));
    check_cuda(cuStreamCreate(&self->stream, CU_STREAM_NON_BLOCKING));
    check_cuda(cuMemAlloc(&self->values, COUNT * sizeof(int32_t)));
}

static void capture(gpu *gpus, onehop_comm **comms, int count)
{
    for (int rank = 0; rank < count; rank++) {
        check_cuda(cuCtxSetCurrent(gpus[rank].context));
        check_cuda(cuStreamBeginCapture(gpus[rank].stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    }

    check(onehop_group_start());
    for (int rank = 0; rank < count; rank++) {
        void *values = (void *)gpus[rank].values;
        check(onehop_all_reduce(values, values, COUNT, ONEHOP_I32, ONEHOP_SUM, comms[rank],
                                gpus[rank].stream));
    }
    check(onehop_group_end());

    CUgraph graphs[MOST_GPUS];
    for (int rank = 0; rank < count; rank++) {
        check_cuda(cuCtxSetCurrent(gpus[rank].context));
        check_cuda(cuStreamEndCapture(gpus[rank].stream, &graphs[rank]));
    }
    for (int rank = 0; rank < count; rank++) {
        check_cuda(cuCtxSetCurrent(gpus[rank].context));
        check_cuda(cuGraphInstantiate(&gpus[rank].graph, graphs[rank], 0));
        check_cuda(cuGraphDestroy(graphs[rank]));
    }
}

/* Launch on every GPU before waiting for any: each one's kernel needs the others'. */
static void replay(gpu *gpus, onehop_comm **comms, int count, int step)
{
    for (int rank = 0; rank < count; rank++) {
        check_cuda(cuCtxSetCurrent(gpus[rank].context));
        check_cuda(
            cuMemsetD32Async(gpus[rank].values, step * (rank + 1), COUNT, gpus[rank].stream));
        check_cuda(cuGraphLaunch(gpus[rank].graph, gpus[rank].stream));
    }
    for (int rank = 0; rank < count; rank++) {
        int32_t sums[COUNT];
        check_cuda(cuCtxSetCurrent(gpus[rank].context));
        check_cuda(cuStreamSynchronize(gpus[rank].stream));
        check(onehop_comm_status(comms[rank])); /* a replay has no return code of its own */
        check_cuda(cuMemcpyDtoH(sums, gpus[rank].values, sizeof sums));
        printf("step %d, GPU %d of %d: the sum is %d\n", step, rank, count, sums[COUNT - 1]);
    }
}

int main(void)
{
    gpu gpus[MOST_GPUS];
    onehop_comm *comms[MOST_GPUS];
    int count;

    check_cuda(cuInit(0));
    check_cuda(cuDeviceGetCount(&count));
    count = count < MOST_GPUS ? count : MOST_GPUS;
    check(onehop_comm_create_all(NULL, count, NULL, comms));
    for (int rank = 0; rank < count; rank++)
        open_gpu(&gpus[rank], rank);

    capture(gpus, comms, count);
    for (int step = 1; step <= 3; step++)
        replay(gpus, comms, count, step);

    for (int rank = 0; rank < count; rank++)
        check(onehop_comm_destroy(comms[rank]));
    return 0;
}
