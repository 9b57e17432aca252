/* The all-reduce of ranks that outnumber their CPUs. */
#include <sched.h>

#include "test/unit/cpu_world.h"

#define RANKS 5
#define COUNT 5000 /* of fp32: past one-shot, and within one slot */

static float buffers[RANKS][COUNT];
static int odd_rank;

/* The ranks' threads inherit this one's CPUs. */
static void crowd_onto(int cpus)
{
    cpu_set_t allowed;
    cpu_set_t few;

    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    if (CPU_COUNT(&allowed) < cpus)
        skip();
    CPU_ZERO(&few);
    for (int cpu = 0; CPU_COUNT(&few) < cpus; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            CPU_SET(cpu, &few);
    assert_int_equal(sched_setaffinity(0, sizeof few, &few), 0);
    create(RANKS, 0, ONEHOP_OK);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    assert_int_equal(shm_of(RANKS - 1)->hubs, cpus);
}

static onehop_status add(member *self, size_t count)
{
    float *buffer = buffers[self->config.rank];

    return self->status =
               onehop_all_reduce(buffer, buffer, count, ONEHOP_F32, ONEHOP_SUM, self->comm, NULL);
}

/* With no pause between calls, so that a rank may be a call ahead of another. Every third is an
 * ordinary trade. */
static void add_many_times(member *self)
{
    float *buffer = buffers[self->config.rank];

    for (int turn = 0; turn < 300; turn++) {
        const int count = turn % 3 ? COUNT - turn : turn;
        for (int i = 0; i < count; i++)
            buffer[i] = (float)(i + turn * self->config.rank);
        if (add(self, count))
            return;
        for (int i = 0; i < count; i++)
            if (buffer[i] != (float)(RANKS * (2 * i + turn * (RANKS - 1))) / 2)
                self->status = oh_fail(ONEHOP_ERR_MISMATCH, "call %d is wrong at %d", turn, i);
        if (self->status)
            return;
    }
}

static void sums_are_exact_between_ordinary_trades_while_the_epoch_wraps(void **state)
{
    setenv("ONEHOP_FIRST_EPOCH", "4294967290", 1);
    for (int cpus = 1; cpus <= 2; cpus++) {
        crowd_onto(cpus);
        on_every_rank(add_many_times, ONEHOP_OK);
        const uint32_t epoch = shm_of(0)->epoch;
        for (onehop_dtype dtype = 0; dtype < OH_DTYPE_COUNT; dtype++)
            check_call((oh_shape){COUNT + dtype, OH_ALL_REDUCE, dtype, .op = dtype % OH_OP_COUNT},
                       call);
        assert_int_equal(shm_of(0)->epoch, epoch); /* which shows that the hubs ran them */
        destroy(state);
    }
}

static void differ(member *self)
{
    add(self, self->config.rank == odd_rank ? 1 : COUNT);
}

static void stay_away(member *self)
{
    self->status = ONEHOP_ERR_TIMEOUT;
    if (self->config.rank != odd_rank)
        add(self, COUNT);
}

static void leave(member *self)
{
    self->status = ONEHOP_ERR_PEER_LOST;
    if (self->config.rank != odd_rank) {
        add(self, COUNT);
    } else {
        onehop_comm_destroy(self->comm);
        self->comm = NULL;
    }
}

/* Once with a hub at fault, and once with a rank that only the hubs wait for. */
static void check_blame(void **state, void (*task)(member *), onehop_status expected)
{
    char name[16];

    for (odd_rank = 1; odd_rank < RANKS; odd_rank += 2) {
        crowd_onto(2);
        for (int rank = 0; rank < RANKS && expected == ONEHOP_ERR_TIMEOUT; rank++)
            onehop_comm_set_timeout(world[rank].comm, rank == RANKS - 1 ? 500 : LONG_TIMEOUT_MS);
        on_every_rank(task, expected);
        snprintf(name, sizeof name, "rank %d", odd_rank);
        for (int rank = 0; rank < RANKS; rank++)
            if (rank != odd_rank && !strstr(world[rank].error, name))
                fail_msg("rank %d does not name %s: %s", rank, name, world[rank].error);
        destroy(state);
    }
}

static void a_rank_in_another_call_is_named_to_all(void **state)
{
    check_blame(state, differ, ONEHOP_ERR_MISMATCH);
}

static void an_absent_rank_is_named_rather_than_the_hub_that_waits_for_it(void **state)
{
    check_blame(state, stay_away, ONEHOP_ERR_TIMEOUT);
}

static void a_rank_that_has_left_is_named_to_all(void **state)
{
    check_blame(state, leave, ONEHOP_ERR_PEER_LOST);
}

/* Rank 0, the only hub, makes no call until the others have given up. */
static void leave_while_the_hub_is_away(member *self)
{
    if (self->config.rank > 0) {
        leave(self);
        return;
    }
    for (int waited = 0; waited < LONG_TIMEOUT_MS / 2 && !onehop_comm_status(self->comm); waited++)
        usleep(1000);
    self->status = onehop_comm_status(self->comm);
}

static void a_late_hub_does_not_hide_a_departure(void **state)
{
    odd_rank = RANKS - 1;
    crowd_onto(1);
    on_every_rank(leave_while_the_hub_is_away, ONEHOP_ERR_PEER_LOST);
    destroy(state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(sums_are_exact_between_ordinary_trades_while_the_epoch_wraps),
        TEST(a_rank_in_another_call_is_named_to_all),
        TEST(an_absent_rank_is_named_rather_than_the_hub_that_waits_for_it),
        TEST(a_rank_that_has_left_is_named_to_all),
        TEST(a_late_hub_does_not_hide_a_departure),
    };

    setenv("ONEHOP_LOG", "off", 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
