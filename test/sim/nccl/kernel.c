#include "kernel.h"

#include "arithmetic.h"
#include "test/sim/driver/base.h"
#include "test/sim/driver/native.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct kernel {
    struct ncclComm *comm;
    bool started, stuck, corrupts;
    int count;
    struct task tasks[];
};

/* One slice's visit to this rank. Offsets and counts are in elements. */
struct step {
    bool receives, loads, stores, sends;
    size_t from, to, count;
    bool last;
};

CALL(kernel_runs, "ncclKernel", false);
CALL(kernel_results, "ncclResult", false);

struct route task_route(const struct task *task, const struct world *world)
{
    int rank = world->rank;
    if (task->function == SEND)
        return (struct route){.out = world_pair(world, rank, task->peer), .to = task->peer};
    if (task->function == RECEIVE)
        return (struct route){.in = world_pair(world, task->peer, rank), .from = task->peer};
    int before = (rank + world->size - 1) % world->size;
    return (struct route){world_ring(world, before), world_ring(world, rank), before,
                          (rank + 1) % world->size};
}

static int hops_per_round(enum function function, int size)
{
    if (function == ALL_REDUCE)
        return 2 * size - 1;
    return function == REDUCE_SCATTER || function == ALL_GATHER ? size : 1;
}

/* A round moves one slice of each rank's part. A part's sum starts at the rank after its owner. */
static struct step next_step(const struct task *task, int rank, int size)
{
    int hops = hops_per_round(task->function, size);
    int hop = (int)(task->steps % hops);
    size_t stride =
        SLICE_BYTES / type_bytes(task->type) * (task->function == ALL_REDUCE ? size : 1);
    size_t start = task->steps / hops * stride;
    size_t count = MIN(stride, task->count - start);
    size_t part = (3 * size + rank - hop - reduces(task->function)) % size;
    int place = (size + rank - task->peer - reduces(task->function)) % size; /* in a chain */
    struct step step = {.receives = hop > 0,
                        .sends = hop < hops - 1,
                        .from = start,
                        .to = start,
                        .count = count,
                        .last = hop == hops - 1 && start + count == task->count};
    switch (task->function) {
    case ALL_REDUCE: {
        size_t slice = (count + size - 1) / size;
        size_t skipped = MIN(part * slice, count);
        step.from = step.to = start + skipped;
        step.count = MIN(slice, count - skipped);
        step.loads = hop < size;
        step.stores = hop >= size - 1;
        break;
    }
    case REDUCE_SCATTER:
        step.from += part * task->count;
        step.loads = true;
        step.stores = !step.sends;
        break;
    case ALL_GATHER:
        step.to += part * task->count;
        step.loads = !step.receives;
        step.stores = true;
        break;
    case REDUCE:
    case BROADCAST:
        step.receives = place > 0;
        step.sends = place < size - 1;
        step.loads = task->function == REDUCE || !step.receives;
        step.stores = task->function == BROADCAST || !step.sends;
        break;
    case SEND:
    case RECEIVE:
        step.loads = step.sends = task->function == SEND;
        step.stores = step.receives = task->function == RECEIVE;
    }
    return step;
}

static struct label label_of(const struct task *task)
{
    struct label label = {.bytes = task->count * type_bytes(task->type)};
    if (task->function < SEND)
        label = (struct label){task->function, 0, 0, task->peer, label.bytes};
    if (reduces(task->function)) {
        label.type = task->type;
        label.op = task->op;
    }
    return label;
}

/* Leaves the step's result in `data`. Returns false after a fault. */
static bool compute(const struct task *task, const struct step *step, int size, void *data,
                    const void *arrived, struct context *context)
{
    size_t width = type_bytes(task->type);
    if (arrived && !step->loads) {
        memcpy(data, arrived, step->count * width);
        return true;
    }
    if (!cudasim_native_load(context, data, task->input + step->from * width, step->count * width,
                             reduces(task->function) ? width : 1))
        return false;
    uint64_t factor = task->scalar.value;
    if (task->scalar.on_device && !cudasim_native_load(context, &factor, factor, width, width))
        return false;
    if (task->scales)
        scale(task->type, data, factor, step->count);
    if (arrived)
        combine(task->type, task->op, data, arrived, step->count);
    if (task->divides && step->stores)
        divide(task->type, data, size, step->count);
    return true;
}

static bool store(struct kernel *kernel, const struct task *task, const struct step *step,
                  char *data, struct context *context)
{
    size_t width = type_bytes(task->type);
    char damage = kernel->corrupts && step->count ? 0x40 : 0;
    kernel->corrupts &= !damage;
    data[width - 1] ^= damage;
    bool stored = cudasim_native_store(context, task->output + step->to * width, data,
                                       step->count * width, reduces(task->function) ? width : 1);
    data[width - 1] ^= damage;
    return stored;
}

/* A count can be ahead of the other end's by any amount, once an abort has ended a wait. */
static int64_t backlog(const struct channel *channel)
{
    return (int64_t)(channel->sent - channel->received);
}

/* Returns whether it could be taken. A `blind` step waits for nothing. */
static bool take_step(struct kernel *kernel, struct task *task, bool blind, struct context *context)
{
    static _Alignas(64) char scratch[SLICE_BYTES]; /* the driver's lock guards it */
    struct world *world = &kernel->comm->world;
    struct route route = task_route(task, world);
    struct step step = next_step(task, world->rank, world->size);
    struct channel *in = step.receives ? route.in : NULL;
    struct channel *out = step.sends ? route.out : NULL;
    if (!blind && ((in && backlog(in) <= 0) || (out && backlog(out) >= SLOTS)))
        return false;
    struct label label = label_of(task);
    if (!blind && in && memcmp(&in->labels[in->received % SLOTS], &label, sizeof label)) {
        say("NCCL: rank %d hangs, because rank %d made a different call", world->rank, route.from);
        kernel->stuck = true;
        return false;
    }
    char *data = out ? out->slots[out->sent % SLOTS] : scratch;
    if (!compute(task, &step, world->size, data, in ? in->slots[in->received % SLOTS] : NULL,
                 context) ||
        (step.stores && !store(kernel, task, &step, data, context))) {
        kernel->stuck = true; /* until the driver sees the fault */
        return true;
    }
    if (in) {
        in->received++;
        world_wake_kernel(world, route.from);
    }
    if (out) {
        out->labels[out->sent % SLOTS] = label;
        out->sent++;
        world_wake_kernel(world, route.to);
    }
    task->steps++;
    task->done = step.last;
    return true;
}

static int queue_of(const struct task *task)
{
    return task->function < SEND ? 0 : 1 + 2 * task->peer + (task->function == SEND);
}

/* nccl.h lets a send block the GPU until its receive runs, so here it does. */
static bool awaits_receiver(const struct task *task, const struct world *world)
{
    const struct channel *out = task_route(task, world).out;
    return task->function == SEND && out->sent != out->received;
}

static void start(struct kernel *kernel)
{
    ncclResult_t failure = planned_failure(&kernel_runs);
    if (failure != ncclSuccess)
        kernel->comm->failure = failure;
    kernel->corrupts = planned_failure(&kernel_results) != ncclSuccess;
    kernel->started = true;
}

/* As in NCCL, an abort only ends the waits. The kernel goes on with whatever its slots hold, and
 * its peers take what it sends for good data. */
static enum native_state run_blind(struct kernel *kernel, struct context *context)
{
    for (struct task *task = kernel->tasks; task < kernel->tasks + kernel->count; task++)
        while (task->function < SEND && !task->done && !kernel->stuck)
            take_step(kernel, task, true, context);
    return NATIVE_DONE;
}

static enum native_state advance(void *parameters, struct context *context)
{
    struct kernel *kernel = parameters;
    if (kernel->comm->stop)
        return run_blind(kernel, context);
    if (!kernel->started)
        start(kernel);
    if (kernel->comm->failure != ncclSuccess)
        return NATIVE_WAITING;
    bool busy[1 + 2 * MAX_RANKS] = {0};
    bool progressed = false;
    bool finished = true;
    for (struct task *task = kernel->tasks; task < kernel->tasks + kernel->count; task++) {
        bool *queue_is_busy = &busy[queue_of(task)];
        while (!*queue_is_busy && !task->done && !kernel->stuck &&
               take_step(kernel, task, false, context))
            progressed = true;
        *queue_is_busy |= !task->done;
        finished &= task->done && !awaits_receiver(task, &kernel->comm->world);
    }
    if (finished)
        return NATIVE_DONE;
    return progressed ? NATIVE_PROGRESSED : NATIVE_WAITING;
}

static void count_copy(void *parameters, int change)
{
    ((struct kernel *)parameters)->comm->kernels += change;
}

ncclResult_t kernel_launch(struct ncclComm *comm, const struct task *tasks, int count,
                           CUstream stream)
{
    static const struct native_kernel code = {advance, count_copy};
    size_t bytes = sizeof(struct kernel) + count * sizeof *tasks;
    struct kernel *kernel = allocate(bytes);
    kernel->comm = comm;
    kernel->count = count;
    memcpy(kernel->tasks, tasks, count * sizeof *tasks);
    CUresult result = cudasim_native_launch(&code, kernel, bytes, stream);
    free(kernel);
    return from_cuda(result, "launching a kernel");
}
