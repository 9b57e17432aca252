#include "bench/baselines/baselines.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "bench/baselines/arguments.h"
#include "bench/cuda/gpu.h"
#include "transport/cuda/sharing.h"
#include "transport/transport.h"

#define KERNELS 2

extern const unsigned char oh_fatbin_baseline_kernels[];

struct bench_baselines {
    const oh_world *world;
    CUmodule module;
    CUfunction kernels[KERNELS];
    unsigned most_blocks;
    volatile uint32_t *expired;
    bool is_shared;
    oh_shared shared;
    baseline_arguments arguments;
};

static onehop_status load(bench_baselines *self)
{
    static const char *const names[KERNELS] = {"baseline_pull", "baseline_flags"};
    CUdeviceptr expired;

    OH_TRY(bench_load_kernels(oh_fatbin_baseline_kernels, KERNELS, names, &self->module,
                              self->kernels));
    OH_TRY(bench_allocate_mapped(sizeof *self->expired, (void **)&self->expired, &expired));
    self->arguments.timeout = bench_make_timeout(self->world->settings.timeout_ms, expired);
    return ONEHOP_OK;
}

/* The blocks of either kernel that the device holds at once. */
static onehop_status count_room(const bench_baselines *self, int *room)
{
    CUdevice device;
    int processors;

    OH_TRY(OH_CU(DeviceGet, &device, self->world->device));
    OH_TRY(
        OH_CU(DeviceGetAttribute, &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    for (int i = 0; i < KERNELS; i++) {
        int each;
        OH_TRY(OH_CU(OccupancyMaxActiveBlocksPerMultiprocessor, &each, self->kernels[i],
                     BASELINE_THREADS, 0));
        if (i == 0 || each * processors < *room)
            *room = each * processors;
    }
    return ONEHOP_OK;
}

/* As for onehop, the grids on a device take at most half of it, so that all are resident. */
static onehop_status agree_on_grid(bench_baselines *self)
{
    const oh_world *world = self->world;
    bench_placement placement;
    int rooms[ONEHOP_MAX_RANKS];
    int room = 0;

    OH_TRY(bench_find_placement(world, &placement));
    OH_TRY(oh_agree(world, count_room(self, &room)));
    OH_TRY(oh_team_all_gather(world->team, &room, rooms, sizeof room));
    for (int rank = 0; rank < world->world_size; rank++)
        room = rooms[rank] < room ? rooms[rank] : room;
    if (room < placement.most_sharing)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "a GPU has no room for the baselines of %d ranks",
                       placement.most_sharing);
    int blocks = room / 2 / placement.most_sharing;
    self->most_blocks = blocks < 1                     ? 1
                        : blocks < BASELINE_MAX_BLOCKS ? blocks
                                                       : BASELINE_MAX_BLOCKS;
    return ONEHOP_OK;
}

static onehop_status clear(const bench_baselines *self, size_t bytes, CUstream stream)
{
    OH_TRY(OH_CU(MemsetD32Async, self->shared.buffers[self->world->rank], 0, bytes / 4, stream));
    return OH_CU(StreamSynchronize, stream);
}

static onehop_status set_up(bench_baselines *self, onehop_comm *comm, size_t max_bytes,
                            CUstream stream)
{
    const oh_world *world = &comm->world;
    onehop_info info = ONEHOP_INFO_INIT;
    size_t capacity = roundup(max_bytes, 256);
    size_t bytes = sizeof(baseline_control) + capacity * (1 + 4 * world->world_size);

    self->world = world;
    OH_TRY(onehop_comm_info(comm, &info));
    OH_TRY(oh_agree(world, load(self)));
    OH_TRY(agree_on_grid(self));
    OH_TRY(oh_share(world, info.sharing, roundup(bytes, OH_DEVICE_PAGE_BYTES), &self->shared));
    self->is_shared = true;
    self->arguments.capacity = capacity;
    self->arguments.rank = world->rank;
    self->arguments.world_size = world->world_size;
    for (int rank = 0; rank < world->world_size; rank++)
        self->arguments.buffers[rank] = self->shared.buffers[rank];
    return oh_agree(world, clear(self, bytes, stream));
}

onehop_status bench_baselines_create(onehop_comm *comm, size_t max_bytes, void *stream,
                                     bench_baselines **baselines)
{
    char message[OH_MESSAGE_BYTES];

    *baselines = NULL;
    if (max_bytes > BENCH_BASELINE_MAX_BYTES)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the baselines take at most 16 MiB, not %zu bytes",
                       max_bytes);
    bench_baselines *self = calloc(1, sizeof *self);
    onehop_status status =
        oh_agree(&comm->world, self ? ONEHOP_OK : oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left"));
    if (!status)
        status = set_up(self, comm, max_bytes, stream);
    if (!status) {
        *baselines = self;
        return ONEHOP_OK;
    }
    snprintf(message, sizeof message, "%s", onehop_last_error());
    bench_baselines_destroy(self);
    return oh_fail(status, "the baselines could not be set up: %s", message);
}

void bench_baselines_destroy(bench_baselines *baselines)
{
    if (!baselines)
        return;
    if (baselines->is_shared)
        oh_unshare(baselines->world, &baselines->shared);
    if (baselines->expired)
        oh_cu.MemFreeHost((void *)baselines->expired);
    if (baselines->module)
        oh_cu.ModuleUnload(baselines->module);
    free(baselines);
}

onehop_status bench_baselines_launch(const bench_baselines *baselines, bench_baseline which,
                                     const void *send, void *recv, size_t count, void *stream)
{
    baseline_arguments call = baselines->arguments;
    size_t bytes = count * oh_dtype_bytes(ONEHOP_BF16);

    call.send = (uintptr_t)send;
    call.recv = (uintptr_t)recv;
    call.bytes = bytes;
    if (!bench_baselines_take(bytes) || bytes > call.capacity || (call.send | call.recv) % 16)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the baselines take aligned multiples of 16 bytes, up to %u", call.capacity);

    size_t block_bytes =
        (size_t)BASELINE_THREADS *
        (which == BENCH_BASELINE_PULL ? BASELINE_PULL_BYTES : BASELINE_FLAGS_BYTES);
    size_t blocks = (bytes + block_bytes - 1) / block_bytes;
    bench_grid grid = {blocks < baselines->most_blocks ? blocks : baselines->most_blocks, 1,
                       BASELINE_THREADS, false};
    return bench_launch(baselines->kernels[which], grid, (void *[]){&call}, stream);
}

onehop_status bench_baselines_status(const bench_baselines *baselines)
{
    if (*baselines->expired)
        return oh_fail(ONEHOP_ERR_TIMEOUT, "a baseline's kernel timed out waiting for a peer");
    return ONEHOP_OK;
}
