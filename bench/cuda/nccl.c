#include "bench/cuda/nccl.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "base/deadline.h"
#include "bench/run/numbers.h"
#include "driver/nccl.h"

#define NOWIN "NCCL_SYM_NOWIN_ENABLE"
#define FIRST_WITH_ALL_TO_ALL 22800
#define FIRST_WITH_NOWIN 22902
#define FIRST_WITH_NO_CACHE 22907

#define WINDOW_SYMMETRIC 1 /* NCCL_WIN_COLL_SYMMETRIC */
#define WINDOW_ALIGNMENT 4096
#define POLL_US 100

struct bench_nccl {
    const bench_rank *rank;
    const oh_world *world;
    bench_nccl_facts *facts;
    oh_nccl_table table;
    oh_nccl_comm comm;
    /* From 2.27 */
    int (*allocate)(void **, size_t);
    int (*release)(void *);
    int (*register_window)(oh_nccl_comm, void *, size_t, void **, int);
    int (*deregister_window)(oh_nccl_comm, void *);
    void *memory, *window;
    /* From 2.28; else NULL */
    int (*all_to_all)(const void *, void *, size_t, int, oh_nccl_comm, void *);
};

/* NCCL looks at NOWIN when a call is enqueued, but keeps the first value unless told not to. The
 * variable is made here so that later, among NCCL's threads, only its value changes. */
void bench_nccl_set_environment(void)
{
    const char *others = oh_environment("NCCL_NO_CACHE");
    char list[1024];

    snprintf(list, sizeof list, NOWIN "%s%s", others ? "," : "", others ? others : "");
    setenv("NCCL_NO_CACHE", list, 1);
    if (!oh_environment(NOWIN))
        setenv(NOWIN, "0", 1);
}

bool bench_nccl_runs(const bench_nccl *self, bench_contender setting)
{
    return !self->facts->absent[setting - BENCH_NCCL][0];
}

/* Ends a step that a setting needs. If it failed on any rank, all leave that setting out. */
static onehop_status require(bench_nccl *self, bench_contender setting, onehop_status mine)
{
    char *why = self->facts->absent[setting - BENCH_NCCL];
    onehop_status agreed;

    if (mine)
        snprintf(why, OH_MESSAGE_BYTES, "%s", onehop_last_error());
    OH_TRY(oh_team_agree(self->world->team, mine, &agreed));
    if (agreed && !mine)
        snprintf(why, OH_MESSAGE_BYTES, "%s", onehop_last_error());
    return ONEHOP_OK;
}

static onehop_status load(bench_nccl *self, const bench_placement *placement, oh_nccl_id *id)
{
    const bench_options *options = self->rank->options;
    bool fp8 = options->dtype == ONEHOP_F8E4M3 || options->dtype == ONEHOP_F8E5M2;

    if (options->no_nccl)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "%s",
                       options->single_calls ? "calls are timed alone" : "--no-nccl was given");
    if (placement->nccl_sees_shared_gpu)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "ranks share a GPU, which NCCL allows only to "
                                               "processes that each have their own NCCL_HOSTID");
    OH_TRY(oh_nccl_open(self->world->settings.nccl_library, &self->table));
    self->facts->version = self->table.version;
    if (self->table.version >= FIRST_WITH_ALL_TO_ALL)
        self->all_to_all = dlsym(self->table.library, "ncclAlltoAll");
    if (fp8 && !oh_nccl_reduces_fp8(self->table.version, self->world->machine.architecture))
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "for fp8 it needs version 2.24 and sm_90");
    return self->world->rank == 0 ? OH_NCCL(&self->table, GetUniqueId, id) : ONEHOP_OK;
}

static onehop_status find_windows(bench_nccl *self)
{
    void *library = self->table.library;

    if (self->rank->options->tuning_file)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "a call that is handed over gets the defaults");
    self->allocate = dlsym(library, "ncclMemAlloc");
    self->release = dlsym(library, "ncclMemFree");
    self->register_window = dlsym(library, "ncclCommWindowRegister");
    self->deregister_window = dlsym(library, "ncclCommWindowDeregister");
    if (!self->allocate || !self->release || !self->register_window || !self->deregister_window)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "it needs NCCL 2.27");
    return ONEHOP_OK;
}

static onehop_status check_nowin(const bench_nccl *self)
{
    const char *value = oh_environment(NOWIN);
    int ranks_here = 0;

    for (int rank = 0; rank < self->world->world_size; rank++)
        ranks_here += oh_team_same_process(self->world->team, rank);
    if (self->rank->options->tuning_file)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "a call that is handed over gets the defaults");
    if (self->table.version < FIRST_WITH_NOWIN)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "it needs NCCL 2.29");
    if (value && strcmp(value, "0"))
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "the environment sets it, so the defaults have it");
    if (self->table.version < FIRST_WITH_NO_CACHE)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED,
                       "before 2.29.7, NCCL reads it once; set it for a second run");
    if (ranks_here > 1)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "NCCL ignores it for ranks that share a process");
    return ONEHOP_OK;
}

static onehop_status join(bench_nccl *self, const bench_placement *placement)
{
    const oh_world *world = self->world;
    oh_nccl_id id = {0};
    oh_nccl_id ids[ONEHOP_MAX_RANKS];
    oh_nccl_comm comm = NULL;

    onehop_status loaded = load(self, placement, &id);
    OH_TRY(require(self, BENCH_NCCL, loaded));
    if (loaded || !bench_nccl_runs(self, BENCH_NCCL))
        return ONEHOP_OK;
    OH_TRY(oh_team_all_gather(world->team, &id, ids, sizeof id));
    onehop_status status =
        OH_NCCL(&self->table, CommInitRank, &comm, world->world_size, ids[0], world->rank);
    self->comm = status ? NULL : comm;
    OH_TRY(require(self, BENCH_NCCL, status));
    if (!bench_nccl_runs(self, BENCH_NCCL))
        return ONEHOP_OK;
    OH_TRY(require(self, BENCH_NCCL_WINDOWS, find_windows(self)));
    return require(self, BENCH_NCCL_NOWIN, check_nowin(self));
}

static void abort_comm(bench_nccl *self)
{
    if (self->comm)
        self->table.CommAbort(self->comm);
    self->comm = NULL;
}

onehop_status bench_nccl_open(const bench_rank *rank, const bench_placement *placement,
                              bench_nccl_facts *facts, bench_nccl **nccl)
{
    const oh_world *world = &rank->comm->world;
    bench_nccl *self = calloc(1, sizeof *self);

    if (!self)
        return bench_fail_all(world, oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left"));
    *self = (bench_nccl){.rank = rank, .world = world, .facts = facts};
    facts->checked = bench_can_be_exact(rank->options->dtype, rank->options->op, world->world_size);
    onehop_status status = join(self, placement);
    if (!status && bench_nccl_runs(self, BENCH_NCCL)) {
        *nccl = self;
        return ONEHOP_OK;
    }
    abort_comm(self);
    free(self);
    return status;
}

void bench_nccl_close(bench_nccl *self)
{
    if (!self)
        return;
    if (self->rank->comm->health->status)
        abort_comm(self);
    if (self->comm)
        self->table.CommDestroy(self->comm);
    free(self);
}

static onehop_status open_window(bench_nccl *self, size_t bytes)
{
    OH_TRY(oh_nccl_check(
        &self->table, "CommWindowRegister",
        self->register_window(self->comm, self->memory, bytes, &self->window, WINDOW_SYMMETRIC)));
    return self->window ? ONEHOP_OK
                        : oh_fail(ONEHOP_ERR_UNSUPPORTED, "NCCL has none on these links");
}

onehop_status bench_nccl_start_row(bench_nccl *self, size_t bytes, unsigned char **window)
{
    const bench_contender setting = BENCH_NCCL_WINDOWS;

    bytes = roundup(bytes, WINDOW_ALIGNMENT);
    if (bench_nccl_runs(self, setting))
        OH_TRY(
            require(self, setting,
                    oh_nccl_check(&self->table, "MemAlloc", self->allocate(&self->memory, bytes))));
    if (bench_nccl_runs(self, setting))
        OH_TRY(require(self, setting, open_window(self, bytes)));
    *window = self->memory;
    return ONEHOP_OK;
}

void bench_nccl_end_row(bench_nccl *self)
{
    if (self->rank->comm->health->status)
        abort_comm(self);
    if (self->window && self->comm)
        self->deregister_window(self->comm, self->window);
    if (self->memory)
        self->release(self->memory);
    self->window = self->memory = NULL;
}

#define CALL(name, ...) OH_NCCL(&self->table, name, __VA_ARGS__, self->comm, stream)

/* The part that concerns one peer and one tensor, of a collective that NCCL has no call for. */
static onehop_status call_for_peer(const bench_nccl *self, const bench_workload *work, int call,
                                   int tensor, int peer, CUstream stream)
{
    const bench_row *row = work->row;
    const size_t start = bench_shard_start(row, peer) * row->unit_bytes[tensor];
    const size_t count = (bench_shard_start(row, peer + 1) * row->unit_bytes[tensor] - start) /
                         oh_dtype_bytes(row->dtype);
    const char *send = bench_buffer(&work->inputs[tensor], call);
    char *recv = bench_buffer(&work->outputs[tensor], call);

    if (!count)
        return ONEHOP_OK;
    if (row->shape.collective == OH_ALL_GATHER_V)
        return CALL(Broadcast, peer == self->world->rank ? send : recv + start, recv + start, count,
                    row->dtype, peer);
    if (row->shape.collective == OH_REDUCE_SCATTER_V)
        return CALL(Reduce, send + start, recv, count, row->dtype, row->shape.op, peer);
    OH_TRY(CALL(Send, send + start, count, row->dtype, peer));
    return CALL(Recv, recv + start, count, row->dtype, peer);
}

static onehop_status call_in_group(const bench_nccl *self, const bench_workload *work, int call,
                                   CUstream stream)
{
    onehop_status status = ONEHOP_OK;

    OH_TRY(OH_NCCL(&self->table, GroupStart));
    for (int tensor = 0; tensor < work->tensors; tensor++)
        for (int peer = 0; peer < self->world->world_size && !status; peer++)
            status = call_for_peer(self, work, call, tensor, peer, stream);
    const int ended = self->table.GroupEnd();
    return status ?: oh_nccl_check(&self->table, "GroupEnd", ended);
}

onehop_status bench_nccl_call(bench_nccl *self, bench_contender setting, const bench_workload *work,
                              int call, CUstream stream)
{
    const oh_shape *shape = &work->row->shape;
    const void *send = bench_buffer(&work->inputs[0], call);
    void *recv = bench_buffer(&work->outputs[0], call);

    if (bench_nccl_runs(self, BENCH_NCCL_NOWIN))
        setenv(NOWIN, setting == BENCH_NCCL_NOWIN ? "1" : "0", 1);
    if (shape->collective == OH_ALL_REDUCE)
        return CALL(AllReduce, send, recv, shape->count, shape->dtype, shape->op);
    if (shape->collective == OH_ALL_GATHER)
        return CALL(AllGather, send, recv, shape->count, shape->dtype);
    if (shape->collective == OH_REDUCE_SCATTER)
        return CALL(ReduceScatter, send, recv, shape->count, shape->dtype, shape->op);
    if (shape->collective == OH_BROADCAST)
        return CALL(Broadcast, send, recv, shape->count, shape->dtype, bench_root(work, call));
    if (shape->collective == OH_ALL_TO_ALL && self->all_to_all)
        return oh_nccl_check(
            &self->table, "AlltoAll",
            self->all_to_all(send, recv, shape->count, shape->dtype, self->comm, stream));
    return call_in_group(self, work, call, stream);
}

static onehop_status check_health(const bench_nccl *self)
{
    int result = OH_NCCL_SUCCESS;

    OH_TRY(onehop_comm_status(self->rank->comm));
    for (int peer = 0; peer < self->world->world_size; peer++)
        if (self->rank->comm->health->left[peer])
            return oh_team_fail_lost(self->world->team, peer);
    OH_TRY(OH_NCCL(&self->table, CommGetAsyncError, self->comm, &result));
    return result == OH_NCCL_IN_PROGRESS ? ONEHOP_OK
                                         : oh_nccl_check(&self->table, "CommGetAsyncError", result);
}

onehop_status bench_nccl_wait(bench_nccl *self, CUstream stream)
{
    int64_t timeout_ms = self->world->settings.timeout_ms;
    int64_t start = oh_running_ns();
    CUresult result;

    while ((result = oh_cu.StreamQuery(stream)) == CUDA_ERROR_NOT_READY) {
        OH_TRY(check_health(self));
        if (timeout_ms != ONEHOP_FOREVER && (oh_running_ns() - start) / 1000000 > timeout_ms)
            return oh_fail(ONEHOP_ERR_TIMEOUT, "NCCL's calls did not end within the timeout");
        usleep(POLL_US);
    }
    return oh_cuda_check("StreamQuery", result);
}
