/* A thread's NCCL group. Our calls are held until its outermost end, and NCCL's go straight on.
 * What every call does is inline. */
#ifndef OH_ADAPTER_NCCL_GROUP_H
#define OH_ADAPTER_NCCL_GROUP_H

#include <string.h>

#include "adapter/nccl/member.h"

#define OH_INLINE static inline __attribute__((always_inline))

typedef struct {
    int depth;
    int error;   /* as in NCCL, a call that fails takes the group with it */
    bool opened; /* NCCL's own group */
    bool mixed;
    bool has_duties;
    oh_member *first, *last;
    oh_member *with[OH_DUTIES];
} oh_group;

extern _Thread_local oh_group oh_own_group;

/* The compiler would otherwise look up the thread's storage at every use. */
OH_INLINE oh_group *oh_this_group(void)
{
    oh_group *self = &oh_own_group;

    __asm__("" : "+r"(self));
    return self;
}

/* Before a call of NCCL's that has no stream, and that a group may defer. */
void oh_group_admit(void);

/* Leaves a duty for the group's end. */
void oh_group_defer(oh_member *member, oh_duty duty);

/* After a call that was admitted: outside a group, does the duties. Gives the call's result. */
int oh_group_conclude(int result);

onehop_status oh_group_make_room(oh_member *member) __attribute__((cold));

OH_INLINE int oh_group_note(oh_group *self, int result)
{
    if (self->depth && oh_is_error(result) && !self->error)
        self->error = result;
    return result;
}

/* In a group, before a call of NCCL's. */
OH_INLINE void oh_group_open(oh_group *self)
{
    self->mixed = true;
    if (!self->opened)
        self->opened = oh_real.GroupStart() == OH_NCCL_SUCCESS;
}

OH_INLINE onehop_status oh_group_enlist(oh_group *self, oh_member *member, CUstream stream)
{
    OH_TRY(oh_order_add(member->order, stream));
    oh_member_use(member, true);
    if (!self->depth || member->grouped)
        return ONEHOP_OK;
    /* Ranks may name different communicators in different orders. With NCCL_COMM_ID, all have one
     * id, and so one key. */
    if (self->first && (self->first->rank == member->rank ||
                        memcmp(&self->first->key, &member->key, sizeof member->key)))
        self->mixed = true;
    member->grouped = true;
    member->next_in_group = NULL;
    *(self->first ? &self->last->next_in_group : &self->first) = member;
    self->last = member;
    return ONEHOP_OK;
}

/* After the calls have been made, with their result. A non-blocking communicator enqueues in the
 * background, until it next reports success. */
OH_INLINE int oh_group_release(oh_member *member, int result)
{
    if (result == OH_NCCL_IN_PROGRESS) {
        member->owed = true;
    } else {
        onehop_status status = oh_order_end(member->order);
        result = status && !result ? oh_report(status) : result;
    }
    /* Another thread's abort leaves the freeing to this one. */
    bool cancelled = member->cancelled;
    oh_member_use(member, false);
    if (__builtin_expect(cancelled, 0))
        oh_members_reap();
    return result;
}

/* Launches one of our calls, or holds it. The member is ready, and OH_ON. */
OH_INLINE int oh_group_run(oh_group *self, oh_member *member, oh_request request, CUstream stream)
{
    onehop_status status = oh_group_enlist(self, member, stream);

    if (!self->depth) {
        status = oh_order_begin(member->order, false, (void **)&stream);
        status = status ? status : oh_request_launch(&request, member->ours, stream);
        return oh_group_release(member, status ? oh_report(status) : OH_NCCL_SUCCESS);
    }
    if (!status && member->held_count == member->held_capacity)
        status = oh_group_make_room(member);
    if (status)
        return oh_group_note(self, oh_report(status));
    member->held[member->held_count++] = request;
    return OH_NCCL_SUCCESS;
}

/* Sets *member to the handle's if that is OH_ON, else to NULL. An error is the call's result. */
OH_INLINE int oh_group_find(oh_group *self, oh_nccl_comm handle, oh_member **member)
{
    oh_member *found = oh_member_find(handle);
    int result = found ? oh_member_ready(found) : OH_NCCL_SUCCESS;

    *member = found && found->stage == OH_ON ? found : NULL;
    return oh_group_note(self, result);
}

/* Around a call of NCCL's that enqueues on `stream`. `member` is from oh_group_find. What is wrong
 * with a stream is for NCCL to say. */
OH_INLINE int oh_pass_begin(oh_group *self, oh_member *member, CUstream stream)
{
    if (self->depth)
        oh_group_open(self);
    if (!member)
        return OH_NCCL_SUCCESS;
    onehop_status status = oh_group_enlist(self, member, stream);
    if (status)
        return oh_group_note(self, oh_report(status));
    if (self->depth)
        member->has_passed = true;
    else
        oh_order_begin(member->order, false, (void **)&stream);
    return OH_NCCL_SUCCESS;
}

OH_INLINE int oh_pass_end(oh_group *self, oh_member *member, int result)
{
    return self->depth || !member ? oh_group_note(self, result) : oh_group_release(member, result);
}

#endif
