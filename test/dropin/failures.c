/* One process per rank. Where plain NCCL would hang, these run only under the drop-in. */
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#include "test/dropin/app.h"

/* Long enough for a stream that is not held to run on. */
#define A_WHILE_US 100000

const volatile float *use_result(const rank *self)
{
    float *flag = floats(1);

    ZERO(cuMemsetD32Async((CUdeviceptr)on_device(flag), 0, 1, self->stream));
    return flag;
}

void await_error(const rank *self)
{
    ncclResult_t state = ncclSuccess;
    int size;

    for (; state == ncclSuccess; usleep(1000))
        ZERO(ncclCommGetAsyncError(self->comm, &state));
    printf("state: %s\nlast error: %s\n", ncclGetErrorString(state), ncclGetLastError(NULL));
    ZERO(ncclCommCount(self->comm, &size));
}

/* The stream goes on only once the application has ended the communicator. */
static void end_after_failure(team *world)
{
    const volatile float *unused = use_result(world->ranks);
    call next = {.kind = ALL_REDUCE, .count = 8};

    await_error(world->ranks);
    call_fill(&next, world->ranks, 1);
    printf("next call: %s\n",
           ncclGetErrorString(call_issue(&next, world->ranks, world->ranks[0].stream)));
    ncclGroupEnd();
    printf("then NCCL's: %s\n", ncclGetLastError(NULL));
    usleep(A_WHILE_US);
    CHECK(*unused);
    if (strstr(ending, "revoke")) {
        ZERO(ncclCommRevoke(world->ranks[0].comm, NCCL_REVOKE_DEFAULT));
        team_wait(world);
        ending = "destroy";
    }
    team_end(world);
    ZERO(cuCtxSynchronize());
    CHECK(!*unused);
}

/* The survivors have made their calls before any can hear of the death. */
void peer_dies(team *world)
{
    call one = {0};

    if (first_rank < world_size - 1)
        one = start_sum(world->ranks, 8);
    meet();
    if (!one.recv)
        raise(SIGKILL);
    end_after_failure(world);
    CHECK(one.recv && isnan(one.recv[0]));
}

/* An integer cannot be NaN, so only the held stream keeps 5 from passing for 5 + 5. */
static void sum_integers_alone(const team *world)
{
    const rank *self = world->ranks;
    int32_t *data = (int32_t *)floats(1);

    team_exercise(world);
    if (first_rank == 1)
        _exit(0);
    *data = 5;
    ZERO(ncclAllReduce(on_device(data), on_device(data), 1, ncclInt32, ncclSum, self->comm,
                       self->stream));
}

void peer_exits(team *world)
{
    sum_integers_alone(world);
    end_after_failure(world);
}

/* A program that never polls. */
void unread_failure(team *world)
{
    sum_integers_alone(world);
    if (strstr(ending, "grouped"))
        ZERO(ncclGroupStart());
    ncclResult_t result =
        (strstr(ending, "finalize") ? ncclCommFinalize : ncclCommDestroy)(world->ranks[0].comm);
    if (strstr(ending, "grouped"))
        result = ncclGroupEnd();
    printf("%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
    if (strstr(ending, "finalize"))
        ZERO(ncclCommAbort(world->ranks[0].comm));
    ZERO(cuCtxSynchronize());
    world->count = 0;
}

void ranks_disagree(team *world)
{
    call one = start_sum(world->ranks, 64 + (first_rank == 1));
    end_after_failure(world);
    CHECK(isnan(one.recv[0]));
}

/* With the tests' tuning file, one rank's call is onehop's and the other's is NCCL's. */
void sizes_disagree(team *world)
{
    team_call(world, (call){.kind = ALL_REDUCE, .count = 1024});
    start_sum(world->ranks, 1023 + first_rank);
    await_error(world->ranks);
    meet();
}

/* Rank 1 comes only when rank 0 has warned of it. */
static void be_late(const team *world, size_t count)
{
    team_call(world, (call){.kind = ALL_REDUCE, .count = count});
    if (first_rank == 1)
        await_log(0, "waited");
    team_call(world, (call){.kind = ALL_REDUCE, .count = count});
}

void peer_is_late(team *world)
{
    be_late(world, 8);
}

void peer_is_late_for_nccl(team *world)
{
    be_late(world, 1024);
}

void peer_never_calls(team *world)
{
    if (first_rank == 0) {
        start_sum(world->ranks, 8);
        end_after_failure(world);
    }
    meet();
}

/* Three sums, of which the second is refused on the ranks from `first_refused` on. They carry on,
 * as a program that ignores results does. Its peers must not take their third sum for the second.
 */
static void sum_with_a_refusal(const rank *self, call sums[3], int first_refused, bool is_null,
                               bool is_grouped)
{
    for (int i = 0; i < 3; i++) {
        const bool is_refused = i == 1 && self->rank >= first_refused;
        sums[i] = (call){.kind = ALL_REDUCE, .count = 8};
        call_fill(&sums[i], self, i);
        if (is_grouped)
            ZERO(ncclGroupStart());
        ncclResult_t result = ncclAllReduce(
            is_refused && is_null ? NULL : on_device(sums[i].send), on_device(sums[i].recv), 8,
            is_refused && !is_null ? ncclNumTypes : ncclFloat, ncclSum, self->comm, self->stream);
        result = is_grouped ? ncclGroupEnd() : result;
        CHECK(!is_refused || result == ncclInvalidArgument);
    }
}

static void see_mismatch(team *world, const call sums[3])
{
    const rank self = world->ranks[0];

    await_error(&self);
    meet();
    team_end(world);
    ZERO(cuCtxSynchronize());
    call_check(&sums[0], &self);
    for (int i = 1; i < 3; i++)
        CHECK(isnan(sums[i].recv[0]) || sums[i].recv[0] == -1);
}

static void refuse_on_one_rank(team *world, bool is_null, bool is_grouped)
{
    call sums[3];

    sum_with_a_refusal(world->ranks, sums, 1, is_null, is_grouped);
    see_mismatch(world, sums);
}

void null_on_one_rank(team *world)
{
    refuse_on_one_rank(world, true, false);
}

void bad_type_on_one_rank(team *world)
{
    refuse_on_one_rank(world, false, false);
}

void null_in_a_group(team *world)
{
    refuse_on_one_rank(world, true, true);
}

void null_in_a_graph(team *world)
{
    CUstream stream = world->ranks[0].stream;
    call sums[3];

    ZERO(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    sum_with_a_refusal(world->ranks, sums, 1, true, false);
    CUgraphExec executable = end_capture(stream);
    ZERO(cuGraphLaunch(executable, stream));
    see_mismatch(world, sums);
    ZERO(cuGraphExecDestroy(executable));
}

void refused_on_all_ranks(team *world)
{
    call sums[3];

    for (int way = 0; way < 4; way++) {
        sum_with_a_refusal(world->ranks, sums, 0, way & 1, way & 2);
        team_wait(world);
        call_check(&sums[0], world->ranks);
        CHECK(sums[1].recv[0] == -1);
        call_check(&sums[2], world->ranks);
    }
}

void shrink_after_death(team *world)
{
    team rest = {.count = 1};
    call doomed = {.kind = ALL_REDUCE, .count = 8};
    int dead = world_size - 1;
    ncclResult_t state;

    team_exercise(world);
    meet();
    if (first_rank == dead)
        raise(SIGKILL);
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
