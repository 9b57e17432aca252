/* From one communicator's queued tasks to one kernel on its streams. */
#ifndef SIM_NCCL_LAUNCH_H
#define SIM_NCCL_LAUNCH_H

#include "group.h"

ncclResult_t launch_queue(struct share *share, const struct task *task, CUstream stream);

/* A channel is connected on first use, which blocks the host until the peer uses it too. */
bool launch_is_connected(const struct share *share);
ncclResult_t launch_connect(const struct share *share);

ncclResult_t launch_check_siblings(const struct share *one, const struct share *other);
ncclResult_t launch_share(struct share *share);

/* For a communicator of one rank, whose collectives do not wait for the group's end. */
ncclResult_t launch_now(struct ncclComm *comm, const struct task *task, CUstream stream);

#endif
