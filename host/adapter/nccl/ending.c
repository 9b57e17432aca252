/* A communicator's state, and every way to end it. */
#include "adapter/nccl/group.h"

int oh_member_poll(oh_member *member, int *state)
{
    onehop_status status = ONEHOP_OK;

    pthread_mutex_lock(&member->lock);
    int result = oh_real.CommGetAsyncError(member->handle, state);
    if (!result && *state == OH_NCCL_SUCCESS && member->owed) {
        status = oh_order_end_any(&member->order);
        member->owed = false;
    }
    pthread_mutex_unlock(&member->lock);
    return status ? oh_report(status) : result;
}

static int our_state(oh_member *member)
{
    if (member->stage >= OH_CREATING)
        return OH_NCCL_IN_PROGRESS;
    if (member->stage != OH_ON)
        return member->stage == OH_REFUSED ? oh_member_settle(member) : OH_NCCL_SUCCESS;
    bool flushing = member->flushing && oh_order_is_running(&member->order);
    onehop_status status = onehop_comm_status(member->ours);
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
 * those that have all they need from this rank, so it is kept for kernels that may be waiting. */
void oh_member_cancel(oh_member *member)
{
    pthread_mutex_lock(&member->lock);
    oh_stage stage = member->stage;
    member->cancelled = true;
    member->stage = OH_PLAIN;
    bool in_hand = member->busy || member->owed;
    if (member->owed) {
        oh_order_end_any(&member->order);
        member->owed = false;
    }
    pthread_cond_broadcast(&member->changed);
    pthread_mutex_unlock(&member->lock);
    if (stage == OH_ON && (in_hand || !oh_order_is_idle(&member->order)))
        onehop_comm_abort(member->ours);
}

int oh_member_flush(oh_member *member, int result)
{
    member->flushing = result == OH_NCCL_IN_PROGRESS;
    if (result == OH_NCCL_SUCCESS && member->stage == OH_ON)
        oh_order_drain(&member->order);
    return result;
}

/* NCCL may end a communicator whose set-up we refused, and says what else is wrong itself. */
static oh_member *find_settled(oh_nccl_comm comm)
{
    oh_member *member = oh_member_find(comm);

    oh_group_admit();
    if (member && member->stage != OH_REFUSED)
        oh_member_ready(member);
    return member;
}

int ncclCommFinalize(oh_nccl_comm comm)
{
    OH_NEED(CommFinalize);
    oh_member *member = find_settled(comm);
    int result = oh_real.CommFinalize(comm);

    if (member && !oh_is_error(result))
        oh_group_defer(member, OH_FLUSH);
    return oh_group_conclude(result);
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
    if (member)
        oh_member_cancel(member);
    int result = oh_real.CommRevoke(comm, flags);
    if (member && member->ours && !oh_is_error(result))
        oh_order_drain(&member->order);
    return oh_group_conclude(result);
}
