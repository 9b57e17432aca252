/* A thread's NCCL group. Our calls are held until its outermost end, and NCCL's go straight on. */
#ifndef OH_ADAPTER_NCCL_GROUP_H
#define OH_ADAPTER_NCCL_GROUP_H

#include "adapter/nccl/member.h"

/* Launches one of our calls, or holds it. The member is OH_ON. */
int oh_group_run(oh_member *member, const oh_request *request, CUstream stream);

/* Around a call of NCCL's that enqueues on `stream`. Beginning fails the call, or succeeds and may
 * set *member to NULL, which it may be already. Ending gives the call's result. */
int oh_pass_begin(oh_member **member, CUstream stream);
int oh_pass_end(oh_member *member, int result);

/* Before any other call of NCCL's that a group may defer. */
void oh_group_admit(void);

/* Leaves a duty for the group's end. */
void oh_group_defer(oh_member *member, oh_duty duty);

/* After a call that was admitted: outside a group, does the duties. Gives the call's result. */
int oh_group_conclude(int result);

/* In collectives.c */
onehop_status oh_request_launch(const oh_request *request, onehop_comm *comm, CUstream stream);
int oh_request_pass(const oh_request *request, oh_nccl_comm comm, CUstream stream);

#endif
