/* Aborting and revoking, with two processes. Where rank 0 is stuck, rank 1 lives but never calls.
 */
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <unistd.h>

#include "test/dropin/app.h"

/* A sum that waits for rank 1, and what follows it on the stream. */
typedef struct {
    call sum;
    const volatile float *unused;
    ncclComm_t comm;
} stuck;

static stuck get_stuck(const rank *self)
{
    const call sum = start_sum(self, 8);

    return (stuck){sum, use_result(self), self->comm};
}

/* So that only the abort can be what ends it. */
static void check_still_stuck(const stuck *one)
{
    ncclResult_t state;

    usleep(100000);
    ZERO(ncclCommGetAsyncError(one->comm, &state));
    CHECK(state == ncclSuccess && *one->unused && one->sum.recv[0] == -1);
}

static void check_released(const stuck *one)
{
    ZERO(cuCtxSynchronize());
    CHECK(!*one->unused && isnan(one->sum.recv[0]));
}

static void *abort_stuck(void *one)
{
    check_still_stuck(one);
    ZERO(ncclCommAbort(((stuck *)one)->comm));
    return NULL;
}

/* Rank 1 prints what it is told. */
static void end_after_abort(team *world)
{
    if (first_rank == 0)
        world->count = 0;
    else
        await_error(world->ranks);
    meet();
}

void abort_waiting(team *world)
{
    pthread_t other;

    team_exercise(world);
    if (first_rank == 0) {
        stuck one = get_stuck(world->ranks);
        ZERO(pthread_create(&other, NULL, abort_stuck, &one));
        team_wait(world);
        ZERO(pthread_join(other, NULL));
        check_released(&one);
    }
    end_after_abort(world);
}

/* A rank that is done aborts, as older PyTorch does at a normal exit. That fails nothing: the other
 * hears only when it makes one more call, and then that the rank has left. */
void abort_when_done(team *world)
{
    team_exercise(world);
    if (first_rank == 0)
        team_end(world);
    meet();
    foreach (world) {
        start_sum(self, 8);
        await_error(self);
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

static void *abort_now(void *comm)
{
    ZERO(ncclCommAbort(comm));
    return NULL;
}

void abort_in_group(team *world)
{
    pthread_t other;

    meet();
    if (first_rank == 0) {
        ZERO(ncclGroupStart());
        const call sum = start_sum(world->ranks, 8);
        ZERO(pthread_create(&other, NULL, abort_now, world->ranks[0].comm));
        ZERO(pthread_join(other, NULL));
        CHECK(ncclGroupEnd() != ncclSuccess);
        team_wait(world);
        CHECK(sum.recv[0] == -1);
    }
    end_after_abort(world);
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
        stuck one = get_stuck(world->ranks);
        ZERO(pthread_create(&other, NULL, finalize, one.comm));
        while (!calls("ncclCommFinalize"))
            usleep(1000);
        check_still_stuck(&one);
        CHECK(pthread_tryjoin_np(other, NULL) != 0);
        abort_now(one.comm);
        ZERO(pthread_join(other, NULL));
        check_released(&one);
    }
    end_after_abort(world);
}

/* The first to be revoked has its call behind the other's, on one stream. */
void revoke_two(team *world)
{
    team second;

    team_make(&second);
    if (first_rank == 0) {
        rank behind = second.ranks[0];
        behind.stream = world->ranks[0].stream;
        const stuck calls[] = {get_stuck(world->ranks), get_stuck(&behind)};
        check_still_stuck(&calls[0]);
        ZERO(ncclGroupStart());
        ZERO(ncclCommRevoke(behind.comm, NCCL_REVOKE_DEFAULT));
        ZERO(ncclCommRevoke(world->ranks[0].comm, NCCL_REVOKE_DEFAULT));
        ZERO(settle(&second, settle(world, ncclGroupEnd())));
        CHECK(isnan(calls[0].sum.recv[0]) && isnan(calls[1].sum.recv[0]));
        check_released(&calls[1]);
    }
    meet();
    team_end(&second);
}

static CUgraphExec capture_sum(const rank *self, call *sum)
{
    ZERO(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    *sum = start_sum(self, 8);
    return end_capture(self->stream);
}

/* The last graph's end frees the communicator, on another thread. */
static void await_freeing(void)
{
    long (*live)(const char *) = (long (*)(const char *))dlsym(RTLD_DEFAULT, "cudasim_live");

    while (live("modules") || live("events"))
        usleep(1000);
}

/* The abort that follows must release the graph. */
void replay_after_revoke(team *world)
{
    const rank *self = world->ranks;

    if (first_rank == 0) {
        stuck one = {.comm = self->comm};
        CUgraphExec executable = capture_sum(self, &one.sum);
        ZERO(ncclCommRevoke(self->comm, NCCL_REVOKE_DEFAULT));
        ZERO(cuGraphLaunch(executable, self->stream));
        one.unused = use_result(self);
        team_end(world);
        check_released(&one);
        ZERO(cuGraphExecDestroy(executable));
        await_freeing();
    }
    end_after_abort(world);
}

/* With any ending. The context must live on, for the next communicator. */
void replay_after_abort(team *world)
{
    const rank self = world->ranks[0];
    CUstream stream = new_stream(&self);
    call sum;

    CUgraphExec executable = capture_sum(&self, &sum);
    ZERO(cuGraphLaunch(executable, stream));
    ZERO(cuStreamSynchronize(stream));
    call_check(&sum, &self);
    meet();
    team_end(world);
    meet();
    ZERO(cuGraphLaunch(executable, stream));
    ZERO(cuStreamSynchronize(stream));
    CHECK(isnan(sum.recv[0]));
    ZERO(cuGraphExecDestroy(executable));
    team_make(world);
    team_exercise(world);
}
