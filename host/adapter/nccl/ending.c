/* A communicator's state, and every way to end it. */
#include "adapter/nccl/group.h"

int oh_member_poll(oh_member *member, int *state)
{
    onehop_status status = ONEHOP_OK;

    pthread_mutex_lock(&member->lock);
    /* Read first: a success that NCCL reports says nothing of a call made since. */
    bool owed = member->owed;
    int result = oh_real.CommGetAsyncError(member->handle, state);
    if (!result && *state == OH_NCCL_SUCCESS && owed) {
        status = oh_order_end_anywhere(member->order);
        member->owed = false;
    }
    pthread_mutex_unlock(&member->lock);
    return status ? oh_report(status) : result;
}

static int our_state(oh_member *member)
{
    if (member->stage >= OH_CREATING)
        return OH_NCCL_IN_PROGRESS;
    if (member->stage == OH_SETUP_REFUSED)
        return oh_member_settle(member);
    bool flushing = member->flushing && oh_order_is_running(member->order);
    onehop_status status = member->stage == OH_ON ? onehop_comm_status(member->ours) : ONEHOP_OK;
    if (status)
        return oh_report(status);
    return flushing ? OH_NCCL_IN_PROGRESS : OH_NCCL_SUCCESS;
}

int ncclCommGetAsyncError(oh_nccl_comm comm, int *state)
{
    OH_NEED(CommGetAsyncError);
    if (OH_CALLED_BY_NCCL())
        return oh_real.CommGetAsyncError(comm, state);
    oh_member *member = oh_member_find(comm);
    int result = member ? oh_member_poll(member, state) : oh_real.CommGetAsyncError(comm, state);

    oh_members_publish();
    if (member && !result && !oh_is_error(*state)) {
        int ours = our_state(member);
        *state = ours ? ours : *state;
    }
    return result;
}

/* Many programs abort to end a job that went well. Aborting ours fails the peers' calls too, even
 * those that have all they need from this rank, so it is kept for kernels that may be waiting.
 * A graph may have launched some since an earlier cancellation. */
void oh_member_cancel(oh_member *member)
{
    pthread_mutex_lock(&member->lock);
    member->cancelled = true;
    member->stage = OH_PLAIN;
    bool in_hand = member->busy || member->owed;
    if (member->owed) {
        oh_order_end_anywhere(member->order);
        member->owed = false;
    }
    pthread_cond_broadcast(&member->changed);
    pthread_mutex_unlock(&member->lock);
    if (oh_member_has_kernels(member) && (in_hand || !oh_order_is_idle(member->order)))
        onehop_comm_abort(member->ours);
}

int oh_member_flush(oh_member *member, int result)
{
    if (!oh_is_error(result) && oh_member_has_kernels(member)) {
        member->flushing = result == OH_NCCL_IN_PROGRESS;
        if (result == OH_NCCL_SUCCESS)
            oh_order_drain(member->order);
    }
    member->flushers--;
    oh_members_reap();
    return result;
}

/* Our kernels are waited for only at a group's end: they may be queued behind those of another
 * communicator that the group releases. `result` is that of NCCL's call. */
static int conclude_with_flush(oh_member *member, int result)
{
    if (member && oh_is_error(result))
        oh_member_flush(member, result);
    else if (member)
        oh_group_defer(member, OH_FLUSH);
    return oh_group_conclude(result);
}

/* NCCL may end a communicator whose set-up we refused, and says what else is wrong itself. */
static oh_member *find_settled(oh_nccl_comm comm)
{
    oh_member *member = oh_member_find(comm);

    oh_group_admit();
    if (member && member->stage != OH_SETUP_REFUSED)
        oh_member_ready(member);
    return member;
}

int ncclCommFinalize(oh_nccl_comm comm)
{
    OH_NEED(CommFinalize);
    oh_member *member = find_settled(comm);

    if (member)
        member->flushers++;
    return conclude_with_flush(member, oh_real.CommFinalize(comm));
}

int ncclCommDestroy(oh_nccl_comm comm)
{
    OH_NEED(CommDestroy);
    oh_member *member = find_settled(comm);

    if (!member)
        return oh_group_conclude(oh_real.CommDestroy(comm));
    if (member->stage >= OH_CREATING)
        oh_member_cancel(member);
    oh_member_show(member, false);
    int result = oh_real.CommDestroy(comm);
    if (oh_is_error(result))
        oh_member_show(member, true);
    else
        oh_group_defer(member, OH_RETIRE);
    return oh_group_conclude(result);
}

int ncclCommAbort(oh_nccl_comm comm)
{
    OH_NEED(CommAbort);
    oh_member *member = oh_member_find(comm);

    oh_group_admit();
    if (member) {
        oh_member_cancel(member);
        oh_member_show(member, false);
        oh_group_defer(member, OH_RETIRE);
    }
    return oh_group_conclude(oh_real.CommAbort(comm));
}

/* NCCL refuses all flags, and then every call. */
int ncclCommRevoke(oh_nccl_comm comm, int flags)
{
    OH_NEED(CommRevoke);
    oh_member *member = flags ? NULL : oh_member_find(comm);

    oh_group_admit();
    if (member) {
        member->flushers++;
        oh_member_cancel(member);
    }
    return conclude_with_flush(member, oh_real.CommRevoke(comm, flags));
}
