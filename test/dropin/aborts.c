/* Aborting and revoking, with two processes. Where rank 0 is stuck, rank 1 lives but never calls.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "test/dropin/app.h"

static void *abort_soon(void *comm)
{
    usleep(100000);
    ZERO(ncclCommAbort(comm));
    return NULL;
}

void abort_spinning(team *world)
{
    pthread_t other;

    team_exercise(world);
    if (first_rank == 0) {
        start_sum(world->ranks, 8);
        CHECK(cuStreamQuery(world->ranks[0].stream) == CUDA_ERROR_NOT_READY);
        ZERO(pthread_create(&other, NULL, abort_soon, world->ranks[0].comm));
        team_wait(world);
        ZERO(pthread_join(other, NULL));
        world->count = 0;
    }
    meet();
}

/* A rank that is done aborts, as older PyTorch does at a normal exit. That is no error to others.
 */
void abort_when_done(team *world)
{
    ncclResult_t state;

    team_exercise(world);
    if (first_rank == 0)
        team_end(world);
    meet();
    usleep(100000);
    foreach (world) {
        ZERO(ncclCommGetAsyncError(self->comm, &state));
        SHOW(state);
    }
}

/* A non-blocking communicator whose other rank never comes. */
void abort_creation(team *world)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    void *data = on_device(floats(1));
    ncclResult_t state;
    ncclUniqueId id;
    ncclComm_t comm;

    config.blocking = 0;
    ZERO(ncclGetUniqueId(&id));
    SHOW(ncclCommInitRankConfig(&comm, 2, id, 0, &config));
    usleep(20000);
    ZERO(ncclCommGetAsyncError(comm, &state));
    SHOW(state);
    SHOW(ncclAllReduce(data, data, 1, ncclFloat, ncclSum, comm, NULL));
    SHOW(ncclCommAbort(comm));
    team_exercise(world);
}

void abort_in_group(team *world)
{
    pthread_t other;

    meet();
    if (first_rank == 0) {
        ZERO(ncclGroupStart());
        start_sum(world->ranks, 8);
        ZERO(pthread_create(&other, NULL, abort_soon, world->ranks[0].comm));
        ZERO(pthread_join(other, NULL));
        CHECK(ncclGroupEnd() != ncclSuccess);
        world->count = 0;
    }
    meet();
}

static void *finalize(void *comm)
{
    ncclCommFinalize(comm);
    return NULL;
}

void abort_in_finalize(team *world)
{
    long (*calls)(const char *) = (long (*)(const char *))dlsym(RTLD_DEFAULT, "cudasim_nccl_calls");
    pthread_t other;

    if (first_rank == 0) {
        start_sum(world->ranks, 8);
        ZERO(pthread_create(&other, NULL, finalize, world->ranks[0].comm));
        while (!calls("ncclCommFinalize"))
            usleep(1000);
        abort_soon(world->ranks[0].comm);
        ZERO(pthread_join(other, NULL));
        world->count = 0;
    }
    meet();
}

/* The first to be revoked has its call behind the other's, on one stream. */
void revoke_two(team *world)
{
    team second;

    team_make(&second);
    if (first_rank == 0) {
        rank behind = second.ranks[0];
        behind.stream = world->ranks[0].stream;
        start_sum(world->ranks, 8);
        start_sum(&behind, 8);
        ZERO(ncclGroupStart());
        ZERO(ncclCommRevoke(behind.comm, NCCL_REVOKE_DEFAULT));
        ZERO(ncclCommRevoke(world->ranks[0].comm, NCCL_REVOKE_DEFAULT));
        ZERO(settle(&second, settle(world, ncclGroupEnd())));
        ZERO(cuStreamQuery(behind.stream));
    }
    meet();
    team_end(&second);
}

/* The abort that follows must release the graph. */
void replay_after_revoke(team *world)
{
    const rank *self = world->ranks;

    if (first_rank == 0) {
        ZERO(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        start_sum(self, 8);
        CUgraphExec executable = end_capture(self->stream);
        ZERO(ncclCommRevoke(self->comm, NCCL_REVOKE_DEFAULT));
        ZERO(cuGraphLaunch(executable, self->stream));
        team_end(world);
        ZERO(cuGraphExecDestroy(executable));
    }
    meet();
}
