/* One process per rank. Where plain NCCL would hang, these run only under the drop-in. */
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "test/dropin/app.h"

static call start_sum(const rank *self, size_t count)
{
    call one = {.kind = ALL_REDUCE, .count = count};

    call_fill(&one, self, 1);
    ZERO(call_issue(&one, self, self->stream));
    return one;
}

/* As a framework's watchdog does. NCCL's queries look at the communicator's state, and still work.
 */
static void *watch(void *argument)
{
    const rank *self = argument;
    ncclResult_t state = ncclSuccess;
    int size;

    for (; state == ncclSuccess; usleep(1000))
        ZERO(ncclCommGetAsyncError(self->comm, &state));
    printf("state: %s\n", ncclGetErrorString(state));
    ZERO(ncclCommCount(self->comm, &size));
    return NULL;
}

static void see_failure(team *world, const call *failed)
{
    pthread_t watchdog;

    ZERO(pthread_create(&watchdog, NULL, watch, world->ranks));
    team_wait(world);
    ZERO(pthread_join(watchdog, NULL));
    printf("last error: %s\n", ncclGetLastError(NULL));
    CHECK(isnan(failed->recv[0]));
    printf("next call: %s\n",
           ncclGetErrorString(call_issue(failed, world->ranks, world->ranks[0].stream)));
    ncclGroupEnd();
    printf("then NCCL's: %s\n", ncclGetLastError(NULL));
}

static void kill_last_rank(const team *world)
{
    team_exercise(world);
    meet();
    if (first_rank == world_size - 1)
        raise(SIGKILL);
}

void peer_dies(team *world)
{
    kill_last_rank(world);
    call one = start_sum(world->ranks, 8);
    see_failure(world, &one);
}

void ranks_disagree(team *world)
{
    call one = start_sum(world->ranks, 64 + (first_rank == 1));
    see_failure(world, &one);
}

void peer_is_late(team *world)
{
    if (first_rank == 1)
        usleep(700000);
    team_call(world, (call){.kind = ALL_REDUCE, .count = 8});
}

void peer_never_calls(team *world)
{
    if (first_rank == 0) {
        call one = start_sum(world->ranks, 8);
        see_failure(world, &one);
    }
    meet();
}

static void *abort_soon(void *comm)
{
    usleep(100000);
    ZERO(ncclCommAbort(comm));
    return NULL;
}

/* Rank 1 lives, but never makes the call. */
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

void shrink_after_death(team *world)
{
    team rest = {.count = 1};
    call doomed = {.kind = ALL_REDUCE, .count = 8};
    int dead = world_size - 1;
    ncclResult_t state;

    kill_last_rank(world);
    call_fill(&doomed, world->ranks, 1);
    /* It fails at once if a quicker survivor has given up already. */
    call_issue(&doomed, world->ranks, world->ranks[0].stream);
    ZERO(ncclCommShrink(world->ranks[0].comm, &dead, 1, &rest.ranks[0].comm, NULL,
                        NCCL_SHRINK_ABORT));
    ZERO(ncclCommGetAsyncError(world->ranks[0].comm, &state));
    ZERO(state);
    rank_describe(rest.ranks);
    team_exercise(&rest);
    team_end(&rest);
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
