/* A sample is one replay of a graph. On each rank's stream:
 *
 *     fill the inputs, gate, line up, event, the graph, event, line up, check the outputs
 *
 * The gate opens once all of that is enqueued, and lining up waits for every rank's gate, so the
 * hosts' pace is not between the events. Nothing in a sample copies, allocates or loads, any of
 * which could wait for the kernel of a rank that shares the GPU. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/backend.h"
#include "bench/baselines/baselines.h"
#include "bench/device.h"
#include "bench/gpu.h"
#include "bench/patience.h"

#define THREADS 128
#define BYTES_PER_BLOCK (THREADS * 16 * 16)
#define MOST_BLOCKS 1024

extern const unsigned char oh_fatbin_harness[];

enum { FILL, CHECK, GATE, EMPTY, EMPTY_DEPENDENT, KERNELS };

/* In mapped host memory. */
typedef struct {
    _Atomic uint64_t wrong;
    _Atomic uint32_t gate, expired;
} mailbox;

typedef struct {
    CUdevice device;
    CUcontext context;
    bool has_dependent_launch;
    CUstream stream;
    CUevent start, stop;
    CUmodule module;
    CUfunction kernels[KERNELS];
    mailbox *mailbox;
    CUdeviceptr mailbox_address;
    bench_baselines *baselines;
    CUgraphExec graphs[BENCH_CONTENDERS];
} gpu;

static onehop_status set_up(bench_rank *rank, bench_machine *machine)
{
    static const char *const names[KERNELS] = {"bench_fill", "bench_check", "bench_gate",
                                               "bench_empty", "bench_empty_dependent"};
    gpu *self = rank->state = calloc(1, sizeof *self);
    int major;

    if (!self)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    OH_TRY(OH_CU(DeviceGet, &self->device, rank->comm->world.device));
    OH_TRY(OH_CU(DeviceGetName, machine->name, sizeof machine->name, self->device));
    OH_TRY(OH_CU(DeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                 self->device));
    self->has_dependent_launch = major >= 9;
    OH_TRY(OH_CU(DevicePrimaryCtxRetain, &self->context, self->device));
    OH_TRY(OH_CU(CtxSetCurrent, self->context));
    OH_TRY(bench_load_kernels(oh_fatbin_harness, KERNELS, names, &self->module, self->kernels));
    OH_TRY(bench_allocate_mapped(sizeof(mailbox), (void **)&self->mailbox, &self->mailbox_address));
    OH_TRY(OH_CU(StreamCreate, &self->stream, CU_STREAM_NON_BLOCKING));
    OH_TRY(OH_CU(EventCreate, &self->start, CU_EVENT_DEFAULT));
    OH_TRY(OH_CU(EventCreate, &self->stop, CU_EVENT_DEFAULT));

    /* Whatever the driver sets up at a first use is done before any kernel spins. */
    OH_TRY(OH_CU(EventRecord, self->start, self->stream));
    OH_TRY(bench_launch(self->kernels[EMPTY], (bench_grid){1, 1, 1, false}, NULL, self->stream));
    OH_TRY(OH_CU(EventRecord, self->stop, self->stream));
    return OH_CU(StreamSynchronize, self->stream);
}

static void describe_placement(const bench_census *census, bench_machine *machine)
{
    const char *plural = census->gpus == 1 ? "" : "s";

    machine->shared = census->most_sharing > 1;
    if (!machine->shared)
        snprintf(machine->placement, sizeof machine->placement, "a GPU each, %s",
                 census->one_process ? "in one process" : "a process each");
    else if (census->one_process)
        snprintf(machine->placement, sizeof machine->placement,
                 "sharing %d GPU%s in one process (ranks on one GPU cross no link)", census->gpus,
                 plural);
    else
        snprintf(machine->placement, sizeof machine->placement,
                 "sharing %d GPU%s between processes (without MPS, the times are time slices)",
                 census->gpus, plural);
}

static bool has_baselines(const bench_row *row)
{
    return row->shape.collective == OH_ALL_REDUCE && bench_baselines_take(row->bytes);
}

static onehop_status create_baselines(bench_rank *rank)
{
    gpu *self = rank->state;
    bench_row rows[BENCH_MAX_SIZES];
    int count = bench_make_rows(rank->options, OH_ALL_REDUCE, rank->comm->world.world_size, rows);
    size_t most = 0;

    for (int i = 0; i < count; i++)
        if (has_baselines(&rows[i]) && rows[i].bytes > most)
            most = rows[i].bytes;
    return bench_baselines_create(rank->comm, most, self->stream, &self->baselines);
}

static onehop_status cuda_open(bench_rank *rank, bench_machine *machine)
{
    const oh_world *world = &rank->comm->world;
    bench_census census;

    OH_TRY(bench_take_census(world, &census));
    describe_placement(&census, machine);
    OH_TRY(oh_agree(world, set_up(rank, machine)));
    return rank->options->baselines ? create_baselines(rank) : ONEHOP_OK;
}

static void cuda_close(bench_rank *rank)
{
    gpu *self = rank->state;

    if (!self)
        return;
    bench_baselines_destroy(self->baselines);
    if (self->start)
        oh_cu.EventDestroy(self->start);
    if (self->stop)
        oh_cu.EventDestroy(self->stop);
    if (self->stream)
        oh_cu.StreamDestroy(self->stream);
    if (self->mailbox)
        oh_cu.MemFreeHost(self->mailbox);
    if (self->module)
        oh_cu.ModuleUnload(self->module);
    if (self->context)
        oh_cu.DevicePrimaryCtxRelease(self->device);
    free(self);
}

static int cuda_batch_calls(const bench_options *options, size_t call_bytes)
{
    (void)call_bytes;
    return options->repeats;
}

static onehop_status cuda_allocate(bench_rank *rank, const bench_patterns *patterns, size_t bytes,
                                   unsigned char **memory)
{
    gpu *self = rank->state;
    CUdeviceptr address;

    if (OH_CU(MemAlloc, &address, bytes))
        return oh_fail(ONEHOP_ERR_CUDA,
                       "no device memory for %zu MiB of buffers; each call in the graph has its "
                       "own, so lower the size or --graph-repeats: %s",
                       bytes >> 20, onehop_last_error());
    *memory = (unsigned char *)address;
    OH_TRY(OH_CU(MemcpyHtoDAsync, address, patterns->data, patterns->bytes, self->stream));
    return OH_CU(StreamSynchronize, self->stream);
}

static void cuda_release(bench_rank *rank, unsigned char *memory)
{
    gpu *self = rank->state;

    oh_cu.StreamSynchronize(self->stream);
    for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++) {
        if (self->graphs[contender])
            oh_cu.GraphExecDestroy(self->graphs[contender]);
        self->graphs[contender] = NULL;
    }
    if (memory)
        oh_cu.MemFree((CUdeviceptr)memory);
}

static onehop_status enqueue_call(bench_rank *rank, const bench_workload *work,
                                  bench_contender contender, int call)
{
    gpu *self = rank->state;
    bool dependent = contender == BENCH_EMPTY_DEPENDENT;

    if (contender == BENCH_ONEHOP)
        return bench_call(work, call, rank->comm, self->stream);
    if (bench_has_result(contender))
        return bench_baselines_launch(
            self->baselines, contender == BENCH_PULL ? BENCH_BASELINE_PULL : BENCH_BASELINE_FLAGS,
            bench_buffer(&work->inputs[0], call), bench_buffer(&work->outputs[0], call),
            work->row->elements, self->stream);
    return bench_launch(self->kernels[dependent ? EMPTY_DEPENDENT : EMPTY],
                        (bench_grid){1, 1, 32, dependent}, NULL, self->stream);
}

static onehop_status capture(bench_rank *rank, const bench_workload *work,
                             bench_contender contender)
{
    gpu *self = rank->state;
    onehop_status status = ONEHOP_OK;
    CUgraph graph = NULL;

    OH_TRY(OH_CU(StreamBeginCapture, self->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    for (int call = 0; call < work->calls && !status; call++)
        status = enqueue_call(rank, work, contender, call);
    CUresult ended = oh_cu.StreamEndCapture(self->stream, &graph);
    if (!status)
        status = oh_cuda_check("StreamEndCapture", ended);
    if (!status)
        status = OH_CU(GraphInstantiateWithFlags, &self->graphs[contender], graph, 0);
    if (graph)
        oh_cu.GraphDestroy(graph);
    return status;
}

static onehop_status cuda_prepare(bench_rank *rank, const bench_workload *work,
                                  unsigned *contenders)
{
    gpu *self = rank->state;

    *contenders = 1U << BENCH_ONEHOP;
    if (self->baselines) {
        *contenders |= 1U << BENCH_EMPTY | self->has_dependent_launch << BENCH_EMPTY_DEPENDENT;
        if (has_baselines(work->row))
            *contenders |= 1U << BENCH_PULL | 1U << BENCH_FLAGS;
    }
    for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++)
        if (*contenders >> contender & 1)
            OH_TRY(capture(rank, work, contender));
    return ONEHOP_OK;
}

/* Fills or checks the buffers of every call. */
static onehop_status sweep(const gpu *self, int kernel, const bench_workload *work)
{
    CUdeviceptr wrong = self->mailbox_address + offsetof(mailbox, wrong);

    for (int i = 0; i < work->tensors; i++) {
        bench_tensor tensor = kernel == FILL ? work->inputs[i] : work->outputs[i];
        size_t blocks = (tensor.bytes + BYTES_PER_BLOCK - 1) / BYTES_PER_BLOCK;
        bench_grid grid = {blocks < MOST_BLOCKS ? blocks : MOST_BLOCKS, work->calls, THREADS,
                           false};
        OH_TRY(
            bench_launch(self->kernels[kernel], grid, (void *[]){&tensor, &wrong}, self->stream));
    }
    return ONEHOP_OK;
}

static onehop_status enqueue_sample(bench_rank *rank, const bench_workload *work,
                                    bench_contender contender, uint32_t ticket)
{
    gpu *self = rank->state;
    CUdeviceptr gate = self->mailbox_address + offsetof(mailbox, gate);
    bench_patience patience = bench_make_patience(
        rank->comm->world.settings.timeout_ms, self->mailbox_address + offsetof(mailbox, expired));

    if (bench_has_result(contender))
        OH_TRY(sweep(self, FILL, work));
    OH_TRY(bench_launch(self->kernels[GATE], (bench_grid){1, 1, 1, false},
                        (void *[]){&gate, &ticket, &patience}, self->stream));
    OH_TRY(bench_line_up(rank->comm, self->stream));
    OH_TRY(OH_CU(EventRecord, self->start, self->stream));
    OH_TRY(OH_CU(GraphLaunch, self->graphs[contender], self->stream));
    OH_TRY(OH_CU(EventRecord, self->stop, self->stream));
    OH_TRY(bench_line_up(rank->comm, self->stream));
    return bench_has_result(contender) ? sweep(self, CHECK, work) : ONEHOP_OK;
}

static onehop_status cuda_sample(bench_rank *rank, bench_workload *work, bench_contender contender,
                                 float *microseconds_per_call, uint64_t *wrong)
{
    gpu *self = rank->state;
    uint32_t ticket = self->mailbox->gate + 1;
    float milliseconds;

    if (bench_has_result(contender))
        bench_advance(work);
    self->mailbox->wrong = 0;
    onehop_status status = enqueue_sample(rank, work, contender, ticket);
    self->mailbox->gate = ticket;
    OH_TRY(status);
    OH_TRY(OH_CU(StreamSynchronize, self->stream));

    OH_TRY(onehop_comm_status(rank->comm));
    if (self->baselines)
        OH_TRY(bench_baselines_status(self->baselines));
    if (self->mailbox->expired)
        return oh_fail(ONEHOP_ERR_TIMEOUT, "a replay could not be enqueued within the timeout");
    OH_TRY(OH_CU(EventElapsedTime, &milliseconds, self->start, self->stop));
    *microseconds_per_call = milliseconds * 1e3F / (float)work->calls;
    *wrong = self->mailbox->wrong;
    return ONEHOP_OK;
}

const bench_device bench_device_cuda = {
    .name = "cuda",
    .open = cuda_open,
    .close = cuda_close,
    .batch_calls = cuda_batch_calls,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .prepare = cuda_prepare,
    .sample = cuda_sample,
};
