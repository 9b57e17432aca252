#include "adapter/nccl/group.h"

#include <stdlib.h>

/* These leak memory in every group that is left empty, as one of only our calls would be. Their
 * group is opened when the first call of theirs comes. */
#define LEAKS_EMPTY_GROUPS(version) ((version) >= 22700 && (version) < 22907)

_Thread_local oh_group oh_own_group;

void oh_group_admit(void)
{
    oh_group *self = oh_this_group();

    if (self->depth)
        oh_group_open(self);
}

onehop_status oh_group_make_room(oh_member *member)
{
    size_t capacity = 2 * member->held_capacity + 4;
    oh_request *grown = realloc(member->held, capacity * sizeof *grown);

    if (!grown)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a group's calls");
    member->held = grown;
    member->held_capacity = capacity;
    return ONEHOP_OK;
}

void oh_group_defer(oh_member *member, oh_duty duty)
{
    oh_group *self = oh_this_group();

    member->next_with[duty] = self->with[duty];
    self->with[duty] = member;
    self->has_duties = true;
}

static int retire(oh_member *member, int result)
{
    oh_member_retire(member);
    return result;
}

/* Each gets NCCL's own result, so that one rank's failure does not keep another from its peers. */
static int do_duties(oh_group *self, int result)
{
    static int (*const duties[OH_DUTIES])(oh_member *, int) = {oh_setup_start, oh_setup_await,
                                                               oh_member_flush, retire};
    int outcome = result;

    self->has_duties = false;
    for (int duty = 0; duty < OH_DUTIES; duty++) {
        for (oh_member *member; (member = self->with[duty]);) {
            self->with[duty] = member->next_with[duty];
            int its = duties[duty](member, result);
            outcome = oh_is_error(outcome) ? outcome : its;
        }
    }
    return outcome;
}

int oh_group_conclude(int result)
{
    oh_group *self = oh_this_group();

    return self->depth ? oh_group_note(self, result) : do_duties(self, result);
}

/* Beside NCCL's calls, ours can deadlock both before and after them, so they go to side streams.
 * Ranks take turns because a stream's queue is finite: one rank's launches could block behind
 * kernels that wait for a rank whose launches come later. */
static void launch_held(oh_group *self)
{
    size_t turns = 0;

    for (oh_member *member = self->first; member; member = member->next_in_group) {
        bool is_ours = member->held_count;
        onehop_status status =
            oh_order_begin(member->order, is_ours && self->mixed, (void **)&member->launch);
        if (status && is_ours && !self->error)
            self->error = oh_report(status);
        turns = member->held_count > turns ? member->held_count : turns;
    }
    if (self->error)
        return;
    for (size_t turn = 0; turn < turns; turn++) {
        for (oh_member *member = self->first; member; member = member->next_in_group) {
            if (turn >= member->held_count)
                continue;
            onehop_status status =
                oh_request_launch(&member->held[turn], member->ours, member->launch);
            if (status && !self->error)
                self->error = oh_report(status);
        }
    }
}

/* `result` is that of NCCL's end. */
static int finish(oh_group *self, int result)
{
    for (oh_member *member = self->first, *next; member; member = next) {
        bool may_be_later = member->has_passed || oh_real.version >= OH_NCCL_FIRST_UNKNOWN;

        next = member->next_in_group;
        member->grouped = member->has_passed = false;
        member->held_count = 0;
        int its = oh_group_release(member, may_be_later ? result : OH_NCCL_SUCCESS);
        if (oh_is_error(its) && !self->error)
            self->error = its;
    }
    int error = self->error;
    self->first = NULL;
    self->error = OH_NCCL_SUCCESS;
    self->opened = false;
    if (self->has_duties)
        result = do_duties(self, result);
    return error && !oh_is_error(result) ? error : result;
}

int ncclGroupStart(void)
{
    OH_NEED(GroupStart);
    if (OH_CALLED_BY_NCCL())
        return oh_real.GroupStart();
    oh_group *self = oh_this_group();

    if (self->depth++)
        return OH_NCCL_SUCCESS;
    self->mixed = oh_real.version >= OH_NCCL_FIRST_UNKNOWN;
    if (LEAKS_EMPTY_GROUPS(oh_real.version))
        return OH_NCCL_SUCCESS;
    int result = oh_real.GroupStart();
    self->depth = self->opened = result == OH_NCCL_SUCCESS;
    return result;
}

int ncclGroupEnd(void)
{
    OH_NEED(GroupEnd);
    oh_group *self = oh_this_group();

    if (OH_CALLED_BY_NCCL() || !self->depth)
        return oh_real.GroupEnd();
    if (--self->depth)
        return OH_NCCL_SUCCESS;
    launch_held(self);
    return finish(self, self->opened ? oh_real.GroupEnd() : OH_NCCL_SUCCESS);
}

/* Nothing is launched, and the estimate is NCCL's for all of the group's calls. */
int ncclGroupSimulateEnd(void *estimate)
{
    OH_NEED(GroupSimulateEnd);
    oh_group *self = oh_this_group();

    if (!self->depth)
        return oh_real.GroupSimulateEnd(estimate);
    oh_group_open(self);
    if (--self->depth)
        return OH_NCCL_SUCCESS;
    for (oh_member *member = self->first; member; member = member->next_in_group)
        for (size_t i = 0; i < member->held_count; i++)
            oh_request_pass(&member->held[i], member->handle, member->order->streams[0]);
    return finish(self, oh_real.GroupSimulateEnd(estimate));
}
