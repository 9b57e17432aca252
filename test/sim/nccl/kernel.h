/* The work on the GPU. Collectives go round a ring, slice by slice, and round at every hop. */
#ifndef SIM_NCCL_KERNEL_H
#define SIM_NCCL_KERNEL_H

#include "comm.h"

enum function { ALL_REDUCE, REDUCE_SCATTER, REDUCE, ALL_GATHER, BROADCAST, SEND, RECEIVE };

static inline bool reduces(enum function function)
{
    return function <= REDUCE;
}

struct task {
    enum function function;
    CUdeviceptr input, output;
    size_t count; /* as the call gives it */
    ncclDataType_t type;
    int peer; /* or root */

    ncclRedOp_t op; /* one of the first four, with: */
    bool scales, divides;
    struct scalar scalar;

    size_t steps; /* done so far */
    bool done;
};

/* The channels that a task uses, or NULL, and the ranks at their other ends. */
struct route {
    struct channel *in, *out;
    int from, to;
};

struct route task_route(const struct task *task, const struct world *world);

/* The collectives run in order. Beside them, so do the sends to and the receives from each peer. */
ncclResult_t kernel_launch(struct ncclComm *comm, const struct task *tasks, int count,
                           CUstream stream);

#endif
