/* One process per rank. Where plain NCCL would hang, these run only under the drop-in. */
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "test/dropin/app.h"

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
