/* Every call that may block or launch is queued in the thread's group, and runs when the outermost
 * group ends. A call outside a group is a group of its own. */
#ifndef SIM_NCCL_GROUP_H
#define SIM_NCCL_GROUP_H

#include "kernel.h"

/* Work on the host. The jobs of different communicators run side by side. */
struct job {
    ncclResult_t (*run)(struct ncclComm *comm, const void *arguments);
    void *arguments;
};

/* One communicator's part of a group. */
struct share {
    struct ncclComm *comm;
    struct job *jobs;
    struct task *tasks;
    CUstream *streams;
    int job_count, task_count, stream_count;
    cuuint64_t capture; /* the id of the capture that its streams are in, or 0 */
};

/* nccl.h declares these two without prototypes. */
ncclResult_t ncclGroupStart(void); // NOLINT(readability-redundant-declaration)
ncclResult_t ncclGroupEnd(void);   // NOLINT(readability-redundant-declaration)

void group_start(void);

/* Returns `result` if it is a failure, and otherwise what the outermost group's work gives: that is
 * ncclInProgress for non-blocking communicators. */
ncclResult_t group_end(ncclResult_t result);
bool group_is_open(void);

/* These copy their arguments. An `ending` job blocks whatever the communicator's mode. */
ncclResult_t group_add_job(struct ncclComm *comm, struct job job, size_t bytes, bool ending);
ncclResult_t group_add_task(struct ncclComm *comm, const struct task *task, CUstream stream);

/* As group_end. For a non-blocking communicator, it records a failure and returns the state. */
ncclResult_t group_end_for(struct ncclComm *comm, ncclResult_t result);

/* As group_end, for the calls that say ncclSuccess while they are still in progress. */
ncclResult_t group_end_quietly(ncclResult_t result);

#endif
