/* Functions from after NCCL 2.28. */
#include <dlfcn.h>
#include <math.h>
#include <unistd.h>

#include "test/dropin/app.h"
#include "test/sim/cudasim.h"

#define NEWER __attribute__((weak))
#include "test/sim/nccl/newer.h"

static ncclResult_t issue(const call *one, const rank *self, const ncclCollConfig_t *config)
{
    void *send = on_device(one->send);
    void *recv = on_device(one->recv);

    if (one->kind == ALL_GATHER)
        return ncclAllGatherConfig(send, recv, one->count, ncclFloat, self->comm, self->stream,
                                   config);
    return (one->kind == ALL_REDUCE ? ncclAllReduceConfig : ncclReduceScatterConfig)(
        send, recv, one->count, ncclFloat, ncclSum, self->comm, self->stream, config);
}

/* A call with no configuration pairs with a plain one. */
void configured(team *world)
{
    const ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    const ncclCollConfig_t spoiled = {0};
    const rank *self = world->ranks;

    for (collective kind = ALL_REDUCE; kind <= REDUCE_SCATTER; kind++) {
        call with = {.kind = kind, .count = 12};
        call without = {.kind = kind, .count = 13};

        call_fill(&with, self, 1);
        call_fill(&without, self, 2);
        ZERO(issue(&with, self, &config));
        ZERO(self->rank ? issue(&without, self, NULL) : call_issue(&without, self, self->stream));
        SHOW(issue(&with, self, &spoiled));
        team_wait(world);
        call_check(&with, self);
        call_check(&without, self);
    }
}

/* The last rank joins the others, and then all split. */
void grows(team *world)
{
    bool is_old = first_rank < world_size - 1;
    team few = {.count = 1};
    team grown = {.count = 1};
    team child = {.count = 1};
    ncclComm_t *old = &few.ranks[0].comm;
    ncclUniqueId id;

    team_adopt(world, &few,
               ncclCommSplit(world->ranks[0].comm, is_old ? 0 : NCCL_SPLIT_NOCOLOR, 0, old, NULL));
    if (first_rank == 0)
        ZERO(ncclCommGetUniqueId(*old, &id));
    share(&id, sizeof id);
    team_adopt(&few, &grown,
               ncclCommGrow(*old, world_size, is_old && first_rank ? NULL : &id,
                            is_old ? -1 : first_rank, &grown.ranks[0].comm, NULL));
    team_adopt(&grown, &child,
               ncclCommSplit(grown.ranks[0].comm, 0, 0, &child.ranks[0].comm, NULL));
    team_exercise(&grown);
    team_exercise(&child);
    team_end(&child);
    team_end(&grown);
    team_end(&few);
}

static ncclResult_t change(const team *world, bool suspends)
{
    ncclResult_t result = ncclSuccess;

    if (world->count > 1)
        ZERO(ncclGroupStart());
    for (const rank *self = world->ranks; self < world->ranks + world->count; self++)
        result =
            suspends ? ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM) : ncclCommResume(self->comm);
    return settle(world, world->count > 1 ? ncclGroupEnd() : result);
}

static long shared_objects(void)
{
    __typeof__(cudasim_live) *held = dlsym(RTLD_DEFAULT, "cudasim_live");

    return held("mappings") + held("ipc mappings") + held("handles") + held("multicast bindings");
}

static void capture_sums(team *world, call *calls, CUgraphExec *made)
{
    foreach (world) {
        calls[self - world->ranks] = (call){.kind = ALL_REDUCE, .count = 20};
        call_fill(&calls[self - world->ranks], self, 1);
        ZERO(cuCtxSetCurrent(self->context));
        ZERO(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    }
    ZERO(ncclGroupStart());
    foreach (world)
        ZERO(call_issue(&calls[self - world->ranks], self, self->stream));
    ZERO(settle(world, ncclGroupEnd()));
    foreach (world) {
        ZERO(cuCtxSetCurrent(self->context));
        made[self - world->ranks] = end_capture(self->stream);
    }
}

static void replay_sums(team *world, call *calls, const CUgraphExec *made, int salt)
{
    foreach (world) {
        call_fill(&calls[self - world->ranks], self, salt);
        ZERO(cuCtxSetCurrent(self->context));
        ZERO(cuGraphLaunch(made[self - world->ranks], self->stream));
    }
    team_wait(world);
}

void sleeps(team *world)
{
    call calls[MOST_RANKS];
    CUgraphExec made[MOST_RANKS] = {0};

    team_exercise(world);
    capture_sums(world, calls, made);
    foreach (world)
        SHOW(ncclCommSuspend(self->comm, 0));
    for (int cycle = 0; cycle < 2; cycle++) {
        SHOW(change(world, true));
        for (int tries = 0; shared_objects(); usleep(10000))
            CHECK(tries++ < 3000);
        foreach (world) {
            ncclResult_t state;
            ZERO(ncclCommGetAsyncError(self->comm, &state));
            SHOW(state);
        }
        SHOW(change(world, false));
        replay_sums(world, calls, made, 2 + cycle);
        foreach (world)
            call_check(&calls[self - world->ranks], self);
    }
    team_exercise(world);
    foreach (world)
        ZERO(cuGraphExecDestroy(made[self - world->ranks]));
    /* A refusal in a group stops whichever of the other ranks' jobs have yet to end. */
    const bool can_be_refused = is_blocking() && world->count == 1;
    if (can_be_refused)
        SHOW(change(world, false));
    SHOW(change(world, true));
    if (can_be_refused)
        SHOW(change(world, true));
}

/* NCCL's own kernels would fault. One process per rank, as in the next. */
void uses_while_suspended(team *world)
{
    const rank *self = world->ranks;
    CUgraphExec made = NULL;
    call one = {0};

    capture_sums(world, &one, &made);
    ZERO(change(world, true));
    SHOW(call_issue(&one, self, self->stream));
    SHOW(ncclSend(on_device(one.send), 1, ncclFloat, !self->rank, self->comm, self->stream));
    puts(ncclGetLastError(NULL));
    replay_sums(world, &one, &made, 2);
    CHECK(one.recv && isnan(one.recv[0]));
    await_error(self);
    ZERO(change(world, false));
    replay_sums(world, &one, &made, 3);
    call_check(&one, self);
    ZERO(cuGraphExecDestroy(made));
}

void resumes_twice(team *world)
{
    ZERO(change(world, true));
    SHOW(change(world, false));
    puts(ncclGetLastError(NULL));
    ZERO(change(world, false));
    team_exercise(world);
}

void suspends_twice_in_a_group(team *world)
{
    ZERO(ncclGroupStart());
    for (int time = 0; time < 2; time++)
        SHOW(ncclCommSuspend(world->ranks[0].comm, NCCL_SUSPEND_MEM));
    SHOW(ncclGroupEnd());
}

void sleeps_and_wakes_in_a_group(team *world)
{
    for (int cycle = 0; cycle < 2; cycle++) {
        ZERO(ncclGroupStart());
        foreach (world) {
            SHOW(ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM));
            SHOW(ncclCommResume(self->comm));
        }
        ZERO(settle(world, ncclGroupEnd()));
        team_exercise(world);
        ZERO(change(world, true));
        ZERO(change(world, false));
    }
}
