/* A sample replays a graph of calls twice. The first replay lines the ranks up, and the second is
 * enqueued before it ends, so the hosts' pace is not between the events. */
#include <stdlib.h>

#include "core/comm.h"
#include "driver/cuda.h"
#include "tools/capture.h"
#include "tools/probe/trials/transfer.h"

struct probe_gpu_batch {
    onehop_comm *comm;
    size_t bytes;
    CUstream stream;
    CUevent start, stop;
    CUdeviceptr buffer;
    CUgraphExec graph;
};

onehop_status probe_gpu_hold(int ordinal)
{
    CUcontext context = NULL;
    CUdevice device = 0;

    OH_TRY(oh_cuda_open());
    OH_TRY(OH_CU(DeviceGet, &device, ordinal));
    OH_TRY(OH_CU(DevicePrimaryCtxRetain, &context, device));
    return OH_CU(CtxSetCurrent, context);
}

static onehop_status gather(const probe_gpu_batch *self)
{
    char *buffer = (char *)(uintptr_t)self->buffer;
    size_t half = self->bytes / 2;

    return onehop_all_gather(buffer + self->comm->world.rank * half, buffer, half / 4, ONEHOP_U32,
                             self->comm, self->stream);
}

static onehop_status capture(probe_gpu_batch *self, int calls)
{
    onehop_status status = ONEHOP_OK;

    OH_TRY(oh_capture_start(self->stream));
    for (int call = 0; call < calls && !status; call++)
        status = gather(self);
    return oh_capture_end(self->stream, status, &self->graph);
}

onehop_status probe_gpu_open(onehop_comm *comm, probe_load load, probe_gpu_batch **batch)
{
    probe_gpu_batch *self = *batch = calloc(1, sizeof *self);

    if (!self)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    self->comm = comm;
    self->bytes = 2 * load.words * sizeof(uint32_t);
    OH_TRY(OH_CU(StreamCreate, &self->stream, CU_STREAM_NON_BLOCKING));
    OH_TRY(OH_CU(EventCreate, &self->start, CU_EVENT_DEFAULT));
    OH_TRY(OH_CU(EventCreate, &self->stop, CU_EVENT_DEFAULT));
    OH_TRY(OH_CU(MemAlloc, &self->buffer, self->bytes));
    return capture(self, load.calls);
}

onehop_status probe_gpu_run(probe_gpu_batch *self, uint32_t *words, double *microseconds)
{
    float milliseconds = 0;

    OH_TRY(OH_CU(MemcpyHtoDAsync, self->buffer, words, self->bytes, self->stream));
    OH_TRY(OH_CU(StreamSynchronize, self->stream));
    OH_TRY(onehop_barrier(self->comm));
    OH_TRY(OH_CU(GraphLaunch, self->graph, self->stream));
    OH_TRY(OH_CU(EventRecord, self->start, self->stream));
    OH_TRY(OH_CU(GraphLaunch, self->graph, self->stream));
    OH_TRY(OH_CU(EventRecord, self->stop, self->stream));
    OH_TRY(OH_CU(MemcpyDtoHAsync, words, self->buffer, self->bytes, self->stream));
    OH_TRY(OH_CU(StreamSynchronize, self->stream));
    OH_TRY(onehop_comm_status(self->comm));
    OH_TRY(OH_CU(EventElapsedTime, &milliseconds, self->start, self->stop));
    *microseconds = milliseconds * 1e3;
    return ONEHOP_OK;
}

void probe_gpu_close(probe_gpu_batch *self)
{
    if (!self)
        return;
    if (self->graph)
        oh_cu.GraphExecDestroy(self->graph);
    if (self->buffer)
        oh_cu.MemFree(self->buffer);
    if (self->start)
        oh_cu.EventDestroy(self->start);
    if (self->stop)
        oh_cu.EventDestroy(self->stop);
    if (self->stream)
        oh_cu.StreamDestroy(self->stream);
    free(self);
}
