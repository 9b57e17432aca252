#include "test/dropin/app.h"

#define CALLS 20

/* Rank after rank, each with many calls, on two streams. */
void nested_groups(team *world)
{
    static call calls[MOST_RANKS][CALLS];
    CUstream others[MOST_RANKS];

    ZERO(ncclGroupStart());
    for (int i = 0; i < world->count; i++) {
        const rank *self = &world->ranks[i];
        others[i] = new_stream(self);
        for (int n = 0; n < CALLS; n++) {
            calls[i][n] = (call){.kind = n % 3, .count = 1 + n};
            call_fill(&calls[i][n], self, n);
            ZERO(ncclGroupStart());
            ZERO(call_issue(&calls[i][n], self, n % 2 ? others[i] : self->stream));
            ZERO(ncclGroupEnd());
        }
        ZERO(cuStreamQuery(self->stream));
        CHECK(calls[i][0].recv[0] == -1);
    }
    ZERO(settle(world, ncclGroupEnd()));
    for (int i = 0; i < world->count; i++) {
        ZERO(cuStreamSynchronize(others[i]));
        for (int n = 0; n < CALLS; n++)
            call_check(&calls[i][n], &world->ranks[i]);
    }
}

typedef struct {
    call sum, ring;
} mixture;

static void fill(mixture *both, const rank *self, int salt)
{
    *both = (mixture){{.kind = ALL_REDUCE, .count = 40}, {.kind = ALL_REDUCE, .count = 9}};
    call_fill(&both->sum, self, salt);
    call_fill(&both->ring, self, salt + 1);
}

static void pass_round_ring(const call *ring, const rank *self)
{
    ZERO(ncclSend(on_device(ring->send), ring->count, ncclFloat, (self->rank + 1) % self->size,
                  self->comm, self->stream));
    ZERO(ncclRecv(on_device(ring->recv), ring->count, ncclFloat,
                  (self->rank + self->size - 1) % self->size, self->comm, self->stream));
}

static void check(const mixture *both, const rank *self)
{
    call_check(&both->sum, self);
    for (size_t i = 0; i < both->ring.count; i++)
        CHECK(both->ring.recv[i] ==
              value((self->rank + self->size - 1) % self->size, both->ring.salt, i));
}

/* Rank 0 groups a sum with a ring. The others make the two apart, in either order, so that each
 * fixed order on rank 0 would deadlock once. */
static void group_on_one_side(const team *world, bool sum_is_first)
{
    const rank *self = world->ranks;
    mixture both;

    fill(&both, self, 10 + sum_is_first);
    if (self->rank == 0)
        ZERO(ncclGroupStart());
    for (int step = 0; step < 2; step++) {
        ZERO(ncclGroupStart());
        if (step == !sum_is_first)
            ZERO(call_issue(&both.sum, self, self->stream));
        else
            pass_round_ring(&both.ring, self);
        ZERO(self->rank ? settle(world, ncclGroupEnd()) : ncclGroupEnd());
    }
    if (self->rank == 0)
        ZERO(settle(world, ncclGroupEnd()));
    team_wait(world);
    check(&both, self);
}

void mixed_groups(team *world)
{
    mixture all[MOST_RANKS];

    ZERO(ncclGroupStart());
    for (int i = 0; i < world->count; i++) {
        fill(&all[i], &world->ranks[i], 1);
        pass_round_ring(&all[i].ring, &world->ranks[i]);
        ZERO(call_issue(&all[i].sum, &world->ranks[i], world->ranks[i].stream));
    }
    ZERO(settle(world, ncclGroupEnd()));
    team_wait(world);
    for (int i = 0; i < world->count; i++)
        check(&all[i], &world->ranks[i]);
    if (world->count == 1) {
        group_on_one_side(world, true);
        group_on_one_side(world, false);
    }
}

/* Six communicators on one stream, in opposite orders on two ranks. On a GPU of few multiprocessors
 * their kernels do not all fit. */
void crossed_groups(team *world)
{
    enum { TEAMS = 6 };
    team teams[TEAMS];
    call calls[TEAMS];

    for (int i = 0; i < TEAMS; i++)
        team_make(&teams[i]);
    ZERO(ncclGroupStart());
    for (int step = 0; step < TEAMS; step++) {
        const int i = first_rank ? TEAMS - 1 - step : step;
        calls[i] = (call){.kind = i % 2 ? ALL_GATHER : ALL_REDUCE, .count = 16384 + i};
        call_fill(&calls[i], teams[i].ranks, i);
        ZERO(call_issue(&calls[i], teams[i].ranks, world->ranks[0].stream));
    }
    ZERO(ncclGroupEnd());
    team_wait(world);
    for (int i = 0; i < TEAMS; i++) {
        call_check(&calls[i], teams[i].ranks);
        team_end(&teams[i]);
    }
}

/* Neither a group with a bad call, nor one that is only simulated, runs anything. */
void spoiled_groups(team *world)
{
    const rank *self = world->ranks;
    call one = {.kind = ALL_REDUCE, .count = 4};
    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;

    call_fill(&one, self, 1);
    ZERO(ncclGroupStart());
    ZERO(call_issue(&one, self, self->stream));
    SHOW(ncclRecv(on_device(one.recv), 1, ncclFloat, -5, self->comm, self->stream));
    SHOW(ncclGroupEnd());

    ZERO(ncclGroupStart());
    ZERO(call_issue(&one, self, self->stream));
    SHOW(ncclGroupSimulateEnd(&estimate));
    printf("estimate: %g\n", estimate.estimatedTime);
    team_wait(world);
    CHECK(one.recv[0] == -1);
    team_exercise(world);
}

/* As frameworks make their calls. */
void many_groups(team *world)
{
    const rank *self = world->ranks;
    call one = {.kind = ALL_REDUCE, .count = 4};

    call_fill(&one, self, 1);
    for (int i = 0; i < CALLS; i++) {
        ZERO(ncclGroupStart());
        ZERO(call_issue(&one, self, self->stream));
        ZERO(ncclGroupEnd());
    }
    team_wait(world);
    call_check(&one, self);
}

/* As PyTorch does when only some ranks are given splits. One process per rank. */
void all_to_all_meets_sends(team *world)
{
    const rank *self = world->ranks;
    call one = {.kind = ALL_TO_ALL, .count = 33};

    call_fill(&one, self, 1);
    ZERO(ncclGroupStart());
    if (self->rank == 0)
        ZERO(call_issue(&one, self, self->stream));
    for (int peer = 0; self->rank > 0 && peer < self->size; peer++) {
        ZERO(ncclSend(on_device(one.send + peer * one.count), one.count, ncclFloat, peer,
                      self->comm, self->stream));
        ZERO(ncclRecv(on_device(one.recv + peer * one.count), one.count, ncclFloat, peer,
                      self->comm, self->stream));
    }
    ZERO(ncclGroupEnd());
    team_wait(world);
    call_check(&one, self);
    team_exercise(world);
}
