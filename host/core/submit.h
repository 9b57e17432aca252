/* The one way from an entry point to a transport. The CPU's share of it is inline, since there a
 * whole call takes a fraction of a microsecond. */
#ifndef OH_CORE_SUBMIT_H
#define OH_CORE_SUBMIT_H

#include "core/comm.h"

/* group.c. Enqueues a GPU call in its place in the communicator's order, or holds it until the end
 * of the thread's group. */
onehop_status oh_enqueue(onehop_comm *comm, const oh_call *call);
/* group.c. Refuses a call with `status` and the last error, which it returns. The call still takes
 * its turn, so that the peers cannot take this rank's next call for it. `comm` may be NULL. */
onehop_status oh_refuse(onehop_comm *comm, void *stream, onehop_status status)
    __attribute__((cold));
/* group.c. Collective: gives a new GPU communicator its place in every group's order. */
onehop_status oh_group_agree_on_key(onehop_comm *comm);
/* group.c. Takes `comm` out of the thread's group, or fails if that is open and holds its calls. */
onehop_status oh_group_forget(onehop_comm *comm);

OH_INLINE bool oh_is_working(const onehop_comm *comm)
{
    return __builtin_expect(!atomic_load_explicit(&comm->health->status, memory_order_relaxed), 1);
}

/* Returns a transport's status. If that is the communicator's failure, the caller has now been told
 * of it, so destroy need not report it again. */
OH_INLINE onehop_status oh_tell(onehop_comm *comm, onehop_status status)
{
    if (__builtin_expect(status, 0) && status == atomic_load(&comm->health->status))
        comm->has_told_failure = true;
    return status;
}

OH_INLINE void oh_count(onehop_comm *comm, const oh_call *call)
{
    if (!oh_count_one(&comm->made[oh_class_of(&call->shape)][call->path]))
        oh_log_first_use(comm, call);
}

/* Chooses the path of a call whose shape has been checked. This comes before the checks of the
 * buffers, so that a call that one rank declines is declined by all. */
OH_INLINE onehop_status oh_choose(onehop_comm *comm, oh_call *call)
{
    call->path = oh_route(&comm->world.routes, &call->shape);
    if (__builtin_expect(call->path != ONEHOP_PATH_DECLINED, 1))
        return ONEHOP_OK;
    if (!oh_is_working(comm))
        return onehop_comm_status(comm);
    oh_count(comm, call);
    comm->has_just_declined = true;
    comm->declined = call->shape;
    return oh_fail(ONEHOP_ERR_UNSUPPORTED, "the call is declined: %s",
                   oh_reason(&comm->world.routes, &call->shape, call->path));
}

/* Runs or enqueues a call that has passed its checks. */
OH_INLINE onehop_status oh_submit(onehop_comm *comm, const oh_call *call)
{
    if (comm->order)
        return oh_enqueue(comm, call);
    if (!oh_is_working(comm))
        return onehop_comm_status(comm);
    oh_count(comm, call);
    oh_count_one(&comm->health->calls);
    return oh_tell(comm, comm->transport->run(comm->state, call));
}

#endif
