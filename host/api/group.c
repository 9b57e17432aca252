#include "api/group.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

typedef struct {
    onehop_comm *comm;
    size_t turn, order; /* its place among its communicator's entries, and among all */
    bool barrier;
    onehop_path path;
    oh_call call;
    onehop_rmsnorm rmsnorm;
} entry;

/* Small groups, the usual kind, allocate nothing. */
#define INLINE_ENTRIES 16

_Thread_local int oh_group_depth;
static _Thread_local struct {
    size_t count, heap_capacity;
    entry *heap;
    entry first[INLINE_ENTRIES];
} group;

static entry *entries(void)
{
    return group.heap ? group.heap : group.first;
}

static onehop_status make_room(void)
{
    if (group.count < (group.heap ? group.heap_capacity : INLINE_ENTRIES))
        return ONEHOP_OK;
    entry *grown = realloc(group.heap, 2 * group.count * sizeof *grown);
    if (!grown)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a group of %zu calls", group.count + 1);
    for (size_t i = 0; !group.heap && i < group.count; i++)
        grown[i] = group.first[i];
    group.heap = grown;
    group.heap_capacity = 2 * group.count;
    return ONEHOP_OK;
}

static const entry *latest_of(const onehop_comm *comm)
{
    for (size_t i = group.count; i-- > 0;)
        if (entries()[i].comm == comm)
            return &entries()[i];
    return NULL;
}

bool oh_group_holds(const onehop_comm *comm)
{
    return latest_of(comm) != NULL;
}

onehop_status oh_group_hold(onehop_comm *comm, const oh_call *call, onehop_path path)
{
    OH_TRY(make_room());
    const entry *previous = latest_of(comm);
    entry *held = &entries()[group.count];

    held->comm = comm;
    held->turn = previous ? previous->turn + 1 : 0;
    held->order = group.count++;
    held->barrier = !call;
    held->path = path;
    if (call)
        held->call = *call;
    if (call && call->rmsnorm)
        held->rmsnorm = *call->rmsnorm;
    return ONEHOP_OK;
}

static int by_turn(const void *left, const void *right)
{
    const entry *a = left;
    const entry *b = right;

    if (a->turn != b->turn)
        return a->turn < b->turn ? -1 : 1;
    return a->order < b->order ? -1 : 1;
}

static onehop_status start(entry *held)
{
    if (held->barrier)
        return oh_bootstrap_arrive(held->comm->world.bootstrap);
    if (held->call.rmsnorm)
        held->call.rmsnorm = &held->rmsnorm;
    return oh_comm_run(held->comm, &held->call, held->path, true);
}

typedef struct {
    onehop_status status;
    char message[OH_MESSAGE_BYTES];
} first_failure;

static void note(first_failure *first, onehop_status status)
{
    if (status && !first->status) {
        first->status = status;
        snprintf(first->message, sizeof first->message, "%s", onehop_last_error());
    }
}

/* Ranks go in turn because a stream's queue is finite: a rank's launches would block behind kernels
 * that wait for a rank whose launches come later. A failure does not stop the others' calls. */
static onehop_status release(void)
{
    entry *const end = entries() + group.count;
    const oh_backend *fallback = NULL;
    first_failure first;

    first.status = ONEHOP_OK;
    qsort(entries(), group.count, sizeof(entry), by_turn);
    for (entry *held = entries(); held < end; held++) {
        note(&first, start(held));
        if (held->path == ONEHOP_PATH_NCCL)
            fallback = held->comm->fallback;
        if (fallback && (held + 1 == end || held[1].turn != held->turn))
            note(&first, fallback->release());
    }
    for (entry *held = entries(); held < end; held++)
        if (held->barrier && oh_bootstrap_wait(held->comm->world.bootstrap))
            note(&first, onehop_comm_status(held->comm));
    free(group.heap);
    group.heap = NULL;
    group.count = 0;
    return first.status ? oh_fail(first.status, "%s", first.message) : ONEHOP_OK;
}

onehop_status onehop_group_start(void)
{
    oh_group_depth++;
    return ONEHOP_OK;
}

onehop_status onehop_group_end(void)
{
    if (oh_group_depth == 0)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "onehop_group_end has no onehop_group_start before it");
    return --oh_group_depth ? ONEHOP_OK : release();
}

onehop_status onehop_barrier(onehop_comm *comm)
{
    if (!comm)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the communicator is null");
    if (oh_group_depth)
        return oh_group_hold(comm, NULL, 0);
    bool failed =
        oh_bootstrap_arrive(comm->world.bootstrap) || oh_bootstrap_wait(comm->world.bootstrap);
    return failed ? onehop_comm_status(comm) : ONEHOP_OK;
}
