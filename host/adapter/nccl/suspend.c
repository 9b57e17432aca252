/* ncclCommSuspend and ncclCommResume. NCCL goes first in both, so that what it refuses changes
 * nothing, and so that it can carry a new address between hosts. */
#include "adapter/nccl/comm.h"

#define SUSPEND_MEMORY 1

/* NCCL does a group's suspends before its resumes, so one of each leaves things as they were. */
int oh_comm_suspend(oh_comm *comm, int result)
{
    comm->set_up.is_awaited = false;
    if (oh_is_error(result) || oh_group_has(comm, OH_RESUME))
        return result;
    return oh_set_up_change(comm, OH_SUSPENDING, result);
}

int oh_comm_resume(oh_comm *comm, int result)
{
    comm->set_up.is_awaited = false;
    if (oh_is_error(result) || comm->state != OH_SUSPENDED)
        return result;
    return oh_set_up_change(comm, OH_RESUMING, result);
}

int ncclCommSuspend(oh_nccl_comm handle, int flags)
{
    OH_NEED(CommSuspend);
    OH_RELEASED_ON_RETURN oh_comm *comm = oh_comm_find(handle, OH_USER);
    int result = comm && comm->state != OH_SUSPENDED ? oh_comm_ready(comm) : OH_NCCL_SUCCESS;

    oh_group_admit();
    if (result || !comm || !(flags & SUSPEND_MEMORY) || comm->state == OH_PLAIN)
        return oh_group_conclude(result ?: oh_real.CommSuspend(handle, flags));
    /* NCCL waits for all of the device's work. */
    if (oh_group_is_open())
        oh_group_defer(comm, OH_STOP_HOLDING);
    else
        result = oh_comm_stop_holding(comm, OH_NCCL_SUCCESS);
    const int theirs = oh_real.CommSuspend(handle, flags);
    if (!oh_is_error(theirs)) {
        oh_group_defer(comm, OH_SUSPEND);
        oh_group_defer(comm, OH_AWAIT);
    }
    return oh_group_conclude(theirs) ?: result;
}

/* If only onehop's side has failed, a second try is only of that. */
int ncclCommResume(oh_nccl_comm handle)
{
    OH_NEED(CommResume);
    OH_RELEASED_ON_RETURN oh_comm *comm = oh_comm_find(handle, OH_USER);
    const int ready = comm && comm->state != OH_SUSPENDED ? oh_comm_ready(comm) : OH_NCCL_SUCCESS;

    oh_group_admit();
    if (ready || !comm)
        return oh_group_conclude(ready ?: oh_real.CommResume(handle));
    const bool is_retry = comm->state == OH_SUSPENDED && comm->set_up.has_resumed_nccl;
    const int result = is_retry ? OH_NCCL_SUCCESS : oh_real.CommResume(handle);
    if (!oh_is_error(result)) {
        oh_group_defer(comm, OH_RESUME);
        oh_group_defer(comm, OH_AWAIT);
    }
    return oh_group_conclude(result);
}
