/* What a GPU rank sets up for a run and for a row. */
#include <stdio.h>
#include <stdlib.h>

#include "bench/replay.h"

extern const unsigned char oh_fatbin_harness[];

static onehop_status set_up(bench_rank *rank, bench_machine *machine)
{
    static const char *const names[KERNELS] = {"bench_fill", "bench_check", "bench_gate",
                                               "bench_empty", "bench_empty_dependent"};
    bench_gpu *self = rank->state = calloc(1, sizeof *self);
    int major;

    if (!self)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    OH_TRY(OH_CU(DriverGetVersion, &machine->driver_version));
    OH_TRY(OH_CU(DeviceGet, &self->device, rank->comm->world.device));
    OH_TRY(OH_CU(DeviceGetName, machine->name, sizeof machine->name, self->device));
    OH_TRY(OH_CU(DeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                 self->device));
    self->has_dependent_launch = major >= 9;
    OH_TRY(OH_CU(DevicePrimaryCtxRetain, &self->context, self->device));
    OH_TRY(OH_CU(CtxSetCurrent, self->context));
    OH_TRY(bench_load_kernels(oh_fatbin_harness, KERNELS, names, &self->module, self->kernels));
    OH_TRY(bench_allocate_mapped(sizeof(bench_mailbox), (void **)&self->mailbox,
                                 &self->mailbox_address));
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

static onehop_status create_baselines(bench_rank *rank)
{
    bench_gpu *self = rank->state;
    bench_row rows[BENCH_MAX_SIZES];
    int count = bench_make_rows(rank->options, OH_ALL_REDUCE, rank->comm->world.world_size, rows);
    size_t most = 0;

    for (int i = 0; i < count; i++)
        if (bench_has_baselines(&rows[i]) && rows[i].bytes > most)
            most = rows[i].bytes;
    return bench_baselines_create(rank->comm, most, self->stream, &self->baselines);
}

static onehop_status cuda_open(bench_rank *rank, bench_machine *machine)
{
    const oh_world *world = &rank->comm->world;
    bench_census census;

    OH_TRY(bench_take_census(world, &census));
    describe_placement(&census, machine);
    oh_uuid_text(&census.uuid, machine->uuid);
    OH_TRY(oh_agree(world, set_up(rank, machine)));
    bench_gpu *self = rank->state;
    OH_TRY(bench_nccl_open(rank, &census, &machine->nccl, &self->nccl));
    return rank->options->baselines ? create_baselines(rank) : ONEHOP_OK;
}

static void cuda_close(bench_rank *rank)
{
    bench_gpu *self = rank->state;

    if (!self)
        return;
    bench_nccl_close(self->nccl);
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
    bench_gpu *self = rank->state;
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
    bench_gpu *self = rank->state;

    /* NCCL lets go of a communicator only once the graphs that hold its calls are gone. */
    for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++) {
        if (self->graphs[contender])
            oh_cu.GraphExecDestroy(self->graphs[contender]);
        self->graphs[contender] = NULL;
    }
    if (self->nccl)
        bench_nccl_end_row(self->nccl);
    oh_cu.StreamSynchronize(self->stream);
    if (memory)
        oh_cu.MemFree((CUdeviceptr)memory);
}

const bench_device bench_device_cuda = {
    .name = "cuda",
    .open = cuda_open,
    .close = cuda_close,
    .batch_calls = cuda_batch_calls,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .prepare = bench_prepare_graphs,
    .sample = bench_time_replay,
    .cross_check = bench_cross_check,
};
