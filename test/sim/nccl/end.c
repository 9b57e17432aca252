/* Every way to end a communicator. */
#include "group.h"
#include "test/sim/driver/base.h"

#include <stdlib.h>
#include <unistd.h>

enum { POLL_US = 500, POLLS_BEFORE_HINT = 4000 };

static ncclResult_t drain(void *pointer)
{
    struct ncclComm *comm = pointer;
    if (comm->order)
        TRY_CUDA(cuEventSynchronize(comm->order));
    return ncclSuccess;
}

ncclResult_t comm_drain(struct ncclComm *comm)
{
    return comm->context ? comm_in_context(comm, drain, comm) : ncclSuccess;
}

static ncclResult_t settle(struct ncclComm *comm, const void *unused)
{
    (void)unused;
    ncclResult_t result = comm_drain(comm);
    for (int polls = 0; comm->kernels; usleep(POLL_US))
        if (++polls == POLLS_BEFORE_HINT)
            say("NCCL: rank %d cannot end until the graphs that hold its calls are destroyed",
                comm->world.rank);
    return result;
}

static ncclResult_t free_resources(void *pointer)
{
    struct ncclComm *comm = pointer;
    cuMemFree(comm->buffer);
    if (comm->order)
        cuEventDestroy(comm->order);
    if (comm->scratch)
        cuEventDestroy(comm->scratch);
    return ncclSuccess;
}

void comm_reclaim(struct ncclComm *comm)
{
    settle(comm, NULL);
    if (comm->context) {
        comm_in_context(comm, free_resources, comm);
        cuDevicePrimaryCtxRelease(comm->device);
    }
    for (struct user_op *op = LIST_FIRST(&comm->user_ops), *next; op; op = next) {
        next = LIST_NEXT(op, link);
        free(op);
        live[OPERATORS]--;
    }
    for (struct registration *each = LIST_FIRST(&comm->registrations), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        free(each);
        live[REGISTRATIONS]--;
    }
    comm_release(&comm);
}

/* As in NCCL, only the last of a process's ranks waits, and it does so for all of them. */
static ncclResult_t run_end(struct ncclComm *comm, const void *unused)
{
    (void)unused;
    struct ncclComm *ended[MAX_RANKS];
    for (int i = comm_end(comm, ended); i > 0; i--)
        comm_reclaim(ended[i - 1]);
    return ncclSuccess;
}

static ncclResult_t end(struct ncclComm *comm)
{
    group_start();
    return group_end_quietly(group_add_job(comm, (struct job){run_end, NULL}, 0, true));
}

/* Also waits until other threads' calls have let go. */
static void stop(struct ncclComm *comm)
{
    comm->stop = true;
    while (comm->groups)
        usleep(POLL_US);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    ENTER();
    if (!comm)
        return ncclSuccess;
    HOLD(comm);
    if (!comm->stop && (comm->made || !comm->blocking))
        TRY(group_note(comm_check_ready(comm)));
    return end(comm);
}
ALIAS(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    ENTER();
    if (!comm)
        return ncclSuccess;
    HOLD(comm);
    stop(comm);
    return end(comm);
}
ALIAS(ncclCommAbort);

static ncclResult_t add_finalize(struct ncclComm *comm)
{
    TRY(comm_check_ready(comm));
    REQUIRE(!atomic_exchange(&comm->finalized, true), InvalidArgument,
            "the communicator was finalized or revoked before");
    return group_add_job(comm, (struct job){settle, NULL}, 0, false);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    ENTER();
    if (!comm)
        return ncclSuccess;
    HOLD(comm);
    group_start();
    return group_end_for(comm, add_finalize(comm));
}
ALIAS(ncclCommFinalize);

static ncclResult_t run_revoke(struct ncclComm *comm, const void *unused)
{
    (void)unused;
    TRY(comm_drain(comm));
    comm->stop = false;
    return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags)
{
    ENTER();
    if (!comm)
        return ncclSuccess;
    HOLD(comm);
    REQUIRE(revokeFlags == NCCL_REVOKE_DEFAULT, InvalidArgument, "the flags must be 0");
    REQUIRE(!atomic_exchange(&comm->finalized, true), InvalidArgument,
            "the communicator was finalized or revoked before");
    comm->revoked = true;
    stop(comm);
    group_start();
    return group_end_for(comm, group_add_job(comm, (struct job){run_revoke, NULL}, 0, false));
}
ALIAS(ncclCommRevoke);
