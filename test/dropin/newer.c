/* Functions from after NCCL 2.28. One process per rank. */
#include "test/dropin/app.h"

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
