/* Enqueuing GPU calls: at once, or at the end of the thread's group. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/digest.h"
#include "core/submit.h"

/* A call, with copies of what it points to. */
struct oh_held_call {
    oh_call call;
    union {
        struct {
            onehop_rmsnorm rmsnorm;
            onehop_experts experts;
        };
        oh_uneven uneven;
        oh_user_kernel kernel;
    };
};

/* Each communicator queues its own calls, so a group is a list of communicators, sorted by key. The
 * list outlives the group's end while the caller's external calls are still to come. */
static _Thread_local struct {
    int depth;
    bool has_external;
    size_t launches;
    onehop_comm *first;
    oh_saved_error refusal;
} group;

/* An initialiser would clear the message too, at every group's end. */
#define NO_FAILURE_YET(name)                                                                       \
    oh_saved_error name;                                                                           \
    (name).status = ONEHOP_OK

OH_INLINE void keep_first(oh_saved_error *first, onehop_status status)
{
    if (__builtin_expect(status && !first->status, 0))
        *first = oh_save_error(status);
}

static void publish_has_graphs(const onehop_comm *comm)
{
    if (comm->order && oh_order_has_captured(comm->order))
        atomic_store_explicit(&comm->health->has_graphs, true, memory_order_relaxed);
}

/* `held` is as for the fallback's `hold`. */
OH_INLINE onehop_status launch(onehop_comm *comm, const oh_call *call, bool held)
{
    if (!oh_is_working(comm))
        return onehop_comm_status(comm);
    publish_has_graphs(comm);
    if (oh_is_ours(call->path) && call->shape.collective <= OH_USER_KERNEL)
        oh_count_one(&comm->health->calls);
    else if (call->path != ONEHOP_PATH_DECLINED)
        oh_team_record(comm->world.team, &call->shape, false, 0);
    if (call->shape.collective == OH_BARRIER)
        return oh_team_arrive(comm->world.team);
    if (call->shape.collective != OH_REFUSED)
        oh_count(comm, call);
    if (oh_is_ours(call->path))
        return oh_tell(comm, comm->transport->run(comm->state, call));
    if (call->path == ONEHOP_PATH_DECLINED)
        return ONEHOP_OK;
    comm->kept.has_captured_nccl |= comm->order && oh_order_is_capturing(comm->order);
    return oh_tell(comm,
                   (held ? comm->fallback->hold : comm->fallback->run)(comm->fallback_state, call));
}

/* What stands in for a refused call. With no kernels and no NCCL there is nothing to keep in step.
 */
static oh_call refused_call(const onehop_comm *comm, void *stream)
{
    return (oh_call){.shape = {.collective = OH_REFUSED},
                     .path = comm->transport ? ONEHOP_PATH_ONE_SHOT : comm->world.routes.fallback,
                     .stream = stream};
}

/* The peers make a call that this rank cannot, and would take its next one for it. But a spoiled
 * capture is thrown away whole, and streams in different captures are a fault of the arguments. */
static onehop_status fail_to_order(onehop_comm *comm, onehop_status status)
{
    if (status == ONEHOP_ERR_ARGUMENT)
        return status;
    oh_team_fail(comm->world.team, status, comm->world.rank, "rank %d could not launch a call: %s",
                 comm->world.rank, onehop_last_error());
    return onehop_comm_status(comm);
}

/* Empties the list. Each stream now waits for the calls that were launched for it, unless
 * onehop_external_end will see to that. */
static onehop_status clear_group(void)
{
    NO_FAILURE_YET(first);

    for (onehop_comm *comm; (comm = group.first);) {
        group.first = comm->group.next;
        if (comm->order && !comm->group.has_external)
            keep_first(&first, oh_order_end(comm->order));
        publish_has_graphs(comm);
        oh_externals_end(comm->externals);
        comm->group.is_member = comm->group.has_external = false;
        comm->group.count = comm->group.launched_at = comm->group.blocks = 0;
    }
    group.has_external = false;
    return oh_restore_error(&first);
}

/* Keys rise in the order of creation, so that a program which uses its communicators in that order
 * sees no change. The random half tells apart those that are made at once. A resume keeps the key,
 * whose order graphs hold. */
onehop_status oh_group_agree_on_key(onehop_comm *comm)
{
    static _Atomic uint32_t latest;
    uint32_t all[ONEHOP_MAX_RANKS][2];
    uint32_t mine[2] = {latest + 1, 0};
    oh_digest random;

    if (oh_random(&random) == ONEHOP_OK)
        memcpy(&mine[1], random.bytes, sizeof mine[1]);
    if (comm->world.keeps_routes) {
        mine[0] = comm->group.key >> 32;
        mine[1] = (uint32_t)comm->group.key;
    }
    OH_TRY(oh_team_all_gather(comm->world.team, mine, all, sizeof mine));
    for (int rank = 0; rank < comm->world.world_size; rank++)
        comm->group.key = MAX(comm->group.key, (uint64_t)all[rank][0] << 32 | all[rank][1]);
    latest = MAX(latest, comm->group.key >> 32);
    return ONEHOP_OK;
}

/* `stream` is NULL for a barrier, which has none. */
static onehop_status add_to_group(onehop_comm *comm, void *const *stream)
{
    OH_TRY(oh_check_comm(comm));
    if (oh_is_suspended(comm))
        return onehop_comm_status(comm);
    if (!comm->group.is_member) {
        onehop_comm **link = &group.first;
        while (*link && (*link)->group.key <= comm->group.key)
            link = &(*link)->group.next;
        comm->group.is_member = true;
        comm->group.next = *link;
        *link = comm;
    }
    return stream ? oh_order_add(comm->order, *stream) : ONEHOP_OK;
}

static onehop_status hold(onehop_comm *comm, const oh_call *call)
{
    OH_TRY(add_to_group(comm, call->shape.collective == OH_BARRIER ? NULL : &call->stream));
    if (comm->group.count == comm->group.capacity) {
        const size_t capacity = 2 * comm->group.capacity + 4;
        oh_held_call *grown = realloc(comm->group.calls, capacity * sizeof *grown);
        if (!grown)
            return fail_to_order(comm,
                                 oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a group of %zu calls",
                                         comm->group.count + 1));
        comm->group.calls = grown;
        comm->group.capacity = capacity;
    }
    oh_held_call *held = &comm->group.calls[comm->group.count++];
    held->call = *call;
    if (call->rmsnorm)
        held->rmsnorm = *call->rmsnorm;
    if (call->experts)
        held->experts = *call->experts;
    if (oh_is_user_kernel(call))
        held->kernel = *call->kernel;
    else if (call->uneven)
        held->uneven = *call->uneven;
    return ONEHOP_OK;
}

onehop_status oh_enqueue(onehop_comm *comm, const oh_call *call)
{
    comm->has_just_declined = false;
    if (group.depth)
        return hold(comm, call);
    if (!oh_is_working(comm))
        return onehop_comm_status(comm);
    if (group.first)
        OH_TRY(clear_group());

    oh_call placed = *call;
    onehop_status status = oh_order_begin_one(comm->order, &placed.stream);
    placed.is_in_context = oh_order_is_in_context(comm->order);
    status = status ? fail_to_order(comm, status) : launch(comm, &placed, false);
    const onehop_status ended = oh_order_end(comm->order);
    return status || !ended ? status : fail_to_order(comm, ended);
}

onehop_status oh_refuse(onehop_comm *comm, void *stream, onehop_status status)
{
    NO_FAILURE_YET(refusal);

    keep_first(&refusal, status);
    if (group.depth && (!comm || comm->order))
        keep_first(&group.refusal, status);
    if (comm) {
        const oh_call call = refused_call(comm, comm->order ? stream : NULL);
        const bool had_told = comm->has_told_failure;

        if (comm->order)
            oh_enqueue(comm, &call);
        else
            launch(comm, &call, false);
        comm->has_told_failure = had_told;
    }
    return oh_restore_error(&refusal);
}

/* Whether `comm`'s calls could end up behind another communicator's. Ranks may name communicators
 * in different orders, so each would then wait for the other. */
static bool shares_a_stream(const onehop_comm *comm)
{
    for (const onehop_comm *other = group.first; other; other = other->group.next)
        if (other != comm && other->order && oh_order_meets(comm->order, other->order))
            return true;
    return false;
}

/* Beside external calls, ours can deadlock both before and after them, so they go to side streams.
 * Gives the most calls that one communicator holds. */
static size_t begin_orders(oh_saved_error *first)
{
    size_t turns = 0;

    for (onehop_comm *comm = group.first; comm; comm = comm->group.next) {
        turns = MAX(turns, comm->group.count);
        if (!comm->order)
            continue;
        const bool forks = comm->group.count && (group.has_external || shares_a_stream(comm));
        const onehop_status status = oh_order_begin(comm->order, forks, &comm->group.launch_stream);
        /* What is wrong with an external call's stream is for its own library to say. */
        if (status && comm->group.count)
            keep_first(first, fail_to_order(comm, status));
    }
    return turns;
}

static onehop_status launch_held(onehop_comm *comm, oh_held_call *held)
{
    oh_call *call = &held->call;

    call->stream = comm->group.launch_stream;
    if (group.refusal.status && call->shape.collective != OH_BARRIER)
        *call = refused_call(comm, call->stream);
    if (call->rmsnorm)
        call->rmsnorm = &held->rmsnorm;
    if (call->experts)
        call->experts = &held->experts;
    if (oh_is_user_kernel(call))
        call->kernel = &held->kernel;
    else if (call->uneven)
        call->uneven = &held->uneven;
    return launch(comm, call, true);
}

/* The most blocks that one of the communicator's held calls takes. */
static int blocks_of(onehop_comm *comm)
{
    int most = 0;

    if (comm->group.blocks)
        return comm->group.blocks;
    for (const oh_held_call *held = comm->group.calls; held < comm->group.calls + comm->group.count;
         held++) {
        onehop_plan plan = ONEHOP_PLAN_INIT;
        if (oh_is_user_kernel(&held->call))
            plan.blocks = (int)held->kernel.given.grid[0];
        else if (comm->transport && held->call.shape.collective != OH_BARRIER &&
                 oh_is_ours(held->call.path))
            comm->transport->grid(comm->state, &held->call.shape, &plan);
        most = MAX(most, plan.blocks);
    }
    return comm->group.blocks = most;
}

/* A kernel waits for its peers while it holds its share of the GPU. If the group's kernels do not
 * all fit, two ranks could each fill their GPU with different ones. So they then run one after the
 * other, in the order of their launches, which all ranks share. External calls get half the room.
 */
static onehop_status wait_for_room(onehop_comm *comm)
{
    onehop_comm *previous = NULL;
    int blocks = 0;

    for (onehop_comm *other = group.first; other; other = other->group.next) {
        if (other->group.key == comm->group.key || other->world.device != comm->world.device)
            continue;
        blocks += blocks_of(other);
        if (other->group.launched_at > (previous ? previous->group.launched_at : 0))
            previous = other;
    }
    if (!previous || blocks + blocks_of(comm) <= comm->world.resident_blocks >> group.has_external)
        return ONEHOP_OK;
    return oh_order_follow(comm->order, previous->order);
}

/* Ranks go in turn because a stream's queue is finite: a rank's launches would block behind kernels
 * that wait for a rank whose launches come later. A failure does not stop the others' calls. */
static void launch_turn(size_t turn, oh_saved_error *first)
{
    const oh_transport *fallback = NULL;

    for (onehop_comm *comm = group.first; comm; comm = comm->group.next) {
        if (turn >= comm->group.count)
            continue;
        const onehop_status status =
            comm->order && group.first->group.next ? wait_for_room(comm) : ONEHOP_OK;
        if (status)
            keep_first(first, fail_to_order(comm, status));
        comm->group.launched_at = ++group.launches;
        keep_first(first, launch_held(comm, &comm->group.calls[turn]));
        if (comm->group.calls[turn].call.path == ONEHOP_PATH_NCCL)
            fallback = comm->fallback;
    }
    if (fallback)
        keep_first(first, fallback->release());
}

static void await_barriers(oh_saved_error *first)
{
    for (onehop_comm *comm = group.first; comm; comm = comm->group.next) {
        for (size_t i = 0; i < comm->group.count; i++)
            if (comm->group.calls[i].call.shape.collective == OH_BARRIER &&
                oh_team_wait(comm->world.team))
                keep_first(first, onehop_comm_status(comm));
        comm->group.count = 0;
    }
}

onehop_status onehop_group_start(void)
{
    if (group.depth++)
        return ONEHOP_OK;
    group.refusal.status = ONEHOP_OK;
    return group.first || group.has_external ? clear_group() : ONEHOP_OK;
}

onehop_status onehop_group_end(void)
{
    if (group.depth == 0)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "onehop_group_end has no onehop_group_start before it");
    if (--group.depth)
        return ONEHOP_OK;

    NO_FAILURE_YET(first);
    const size_t turns = begin_orders(&first);
    /* Streams that cannot be ordered are as bad as a refused call. */
    if (first.status && !group.refusal.status)
        group.refusal = first;
    for (size_t turn = 0; turn < turns; turn++)
        launch_turn(turn, &first);
    await_barriers(&first);
    if (!group.has_external)
        keep_first(&first, clear_group());
    return oh_restore_error(group.refusal.status ? &group.refusal : &first);
}

onehop_status onehop_group_cancel(void)
{
    if (group.depth == 0)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "onehop_group_cancel has no onehop_group_start before it");
    group.depth = 0;
    for (onehop_comm *comm = group.first; comm; comm = comm->group.next)
        comm->group.has_external = false;
    return clear_group();
}

onehop_status oh_group_forget(onehop_comm *comm)
{
    if (!comm->group.is_member)
        return ONEHOP_OK;
    if (!group.depth)
        clear_group();
    if (comm->group.is_member)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the communicator has calls in a group that has not ended");
    return ONEHOP_OK;
}

onehop_status onehop_external_start(onehop_comm *comm, void *stream)
{
    group.has_external |= group.depth > 0;
    if (!comm)
        return ONEHOP_OK;
    OH_TRY(oh_check_comm(comm));
    if (oh_is_suspended(comm))
        return onehop_comm_status(comm);
    if (!comm->has_just_declined)
        oh_count_one(&comm->external);
    if (comm->order)
        oh_externals_start(comm, comm->has_just_declined ? &comm->declined : NULL);
    comm->has_just_declined = false;
    if (!comm->order)
        return ONEHOP_OK;
    if (group.depth) {
        comm->group.has_external = true;
        return add_to_group(comm, &stream);
    }
    if (group.first)
        OH_TRY(clear_group());
    return oh_order_begin_one(comm->order, &stream);
}

onehop_status onehop_external_end(onehop_comm *comm)
{
    if (comm)
        OH_TRY(oh_check_comm(comm));
    if (group.first && !group.depth)
        OH_TRY(clear_group());
    if (!comm || !comm->order || (group.depth && comm->group.is_member))
        return ONEHOP_OK;
    const onehop_status status = oh_order_end_anywhere(comm->order);
    publish_has_graphs(comm);
    oh_externals_end(comm->externals);
    return status;
}

onehop_status onehop_barrier(onehop_comm *comm)
{
    OH_TRY(oh_check_comm(comm));
    const oh_call call = {.shape = {.collective = OH_BARRIER}};
    if (group.depth)
        return hold(comm, &call);
    bool failed = launch(comm, &call, false) || oh_team_wait(comm->world.team);
    return failed ? onehop_comm_status(comm) : ONEHOP_OK;
}
