#include "adapter/nccl/group.h"

#include <stdlib.h>
#include <string.h>

/* These leak memory in every group that is left empty, as one of only our calls would be. Their
 * group is opened when the first call of theirs comes. */
#define LEAKS_EMPTY_GROUPS(version) ((version) >= 22700 && (version) < 22907)

typedef struct {
    int depth;
    int error;   /* as in NCCL, a call that fails takes the group with it */
    bool opened; /* NCCL's group */
    bool mixed;
    bool has_duties;
    oh_member *first, *last;
    oh_member *with[OH_DUTIES];
} group;

static _Thread_local group own;

/* The compiler would otherwise look up the thread's storage at every use. */
static inline group *this_group(void)
{
    group *self = &own;

    __asm__("" : "+r"(self));
    return self;
}

static int note(group *self, int result)
{
    if (self->depth && oh_is_error(result) && !self->error)
        self->error = result;
    return result;
}

static inline int to_result(onehop_status status)
{
    return status ? oh_report(status) : OH_NCCL_SUCCESS;
}

static void admit(group *self)
{
    if (!self->depth)
        return;
    self->mixed = true;
    if (!self->opened)
        self->opened = oh_real.GroupStart() == OH_NCCL_SUCCESS;
}

void oh_group_admit(void)
{
    admit(this_group());
}

static onehop_status enlist(group *self, oh_member *member, CUstream stream)
{
    OH_TRY(oh_order_add(&member->order, stream));
    oh_member_use(member, true);
    if (!self->depth || member->grouped)
        return ONEHOP_OK;
    /* Ranks may name different communicators in different orders. */
    if (self->first && memcmp(&self->first->key, &member->key, sizeof member->key))
        self->mixed = true;
    member->grouped = true;
    member->next_in_group = NULL;
    *(self->first ? &self->last->next_in_group : &self->first) = member;
    self->last = member;
    return ONEHOP_OK;
}

static onehop_status hold(oh_member *member, const oh_request *request)
{
    if (member->held_count == member->held_capacity) {
        size_t capacity = 2 * member->held_capacity + 4;
        oh_request *grown = realloc(member->held, capacity * sizeof *grown);
        if (!grown)
            return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a group's calls");
        member->held = grown;
        member->held_capacity = capacity;
    }
    member->held[member->held_count++] = *request;
    return ONEHOP_OK;
}

/* A non-blocking communicator enqueues in the background, until it next reports success. */
static inline int release(oh_member *member, int passed)
{
    onehop_status status = ONEHOP_OK;

    if (passed == OH_NCCL_IN_PROGRESS)
        member->owed = true;
    else
        status = oh_order_end(&member->order);
    oh_member_use(member, false);
    return status && !passed ? oh_report(status) : passed;
}

int oh_group_run(oh_member *member, const oh_request *request, CUstream stream)
{
    group *self = this_group();
    onehop_status status = enlist(self, member, stream);

    if (self->depth || status)
        return note(self, to_result(status ? status : hold(member, request)));
    status = oh_order_begin(&member->order, false, &stream);
    return release(member,
                   to_result(status ? status : oh_request_launch(request, member->ours, stream)));
}

int oh_pass_begin(oh_member **found, CUstream stream)
{
    group *self = this_group();
    oh_member *member = *found;

    admit(self);
    if (!member)
        return OH_NCCL_SUCCESS;
    int result = oh_member_ready(member);
    if (result || member->stage != OH_ON) {
        *found = NULL;
        return note(self, result);
    }
    result = to_result(enlist(self, member, stream));
    if (result)
        return note(self, result);
    /* What is wrong with a stream is for NCCL to say. */
    if (self->depth)
        member->has_passed = true;
    else
        oh_order_begin(&member->order, false, &stream);
    return OH_NCCL_SUCCESS;
}

int oh_pass_end(oh_member *member, int result)
{
    group *self = this_group();

    return self->depth || !member ? note(self, result) : release(member, result);
}

void oh_group_defer(oh_member *member, oh_duty duty)
{
    group *self = this_group();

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
static int do_duties(group *self, int result)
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
    group *self = this_group();

    return self->depth ? note(self, result) : do_duties(self, result);
}

/* Beside NCCL's calls, ours can deadlock both before and after them, so they go to side streams.
 * Ranks take turns because a stream's queue is finite: one rank's launches could block behind
 * kernels that wait for a rank whose launches come later. */
static void launch_held(group *self)
{
    size_t turns = 0;

    for (oh_member *member = self->first; member; member = member->next_in_group) {
        bool is_ours = member->held_count;
        onehop_status status =
            oh_order_begin(&member->order, is_ours && self->mixed, &member->launch);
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
static int finish(group *self, int result)
{
    for (oh_member *member = self->first, *next; member; member = next) {
        bool may_be_later = member->has_passed || oh_real.version >= OH_NCCL_FIRST_UNKNOWN;

        next = member->next_in_group;
        member->grouped = member->has_passed = false;
        member->held_count = 0;
        int its = release(member, may_be_later ? result : OH_NCCL_SUCCESS);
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
    group *self = this_group();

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
    group *self = this_group();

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
    group *self = this_group();

    if (!self->depth)
        return oh_real.GroupSimulateEnd(estimate);
    admit(self);
    if (--self->depth)
        return OH_NCCL_SUCCESS;
    for (oh_member *member = self->first; member; member = member->next_in_group)
        for (size_t i = 0; i < member->held_count; i++)
            oh_request_pass(&member->held[i], member->handle, member->order.streams[0]);
    return finish(self, oh_real.GroupSimulateEnd(estimate));
}
