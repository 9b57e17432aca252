/* The all-reduce of ranks that outnumber their CPUs. */
#include <sched.h>
#include <stdlib.h>

#include "test/unit/cpu_ranks.h"

#define RANKS 5
#define COUNT 5000 /* of fp32: past one-shot, and within one slot */

/* All ranks take the same first few of the CPUs that they may use. */
static void connect_on(rank *self, int cpus)
{
    cpu_set_t allowed;
    cpu_set_t few;

    CHECK(self, sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    if (CPU_COUNT(&allowed) < cpus)
        rank_skip(self, "it needs two CPUs");
    CPU_ZERO(&few);
    for (int cpu = 0; CPU_COUNT(&few) < cpus; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            CPU_SET(cpu, &few);
    CHECK(self, sched_setaffinity(0, sizeof few, &few) == 0);
    rank_connect(self);
    CHECK(self, sched_setaffinity(0, sizeof allowed, &allowed) == 0);
    CHECK(self, shm_of(self)->placement.hubs == cpus);
}

/* With no pause between calls, a rank may be a call ahead of another. Every third is too small for
 * the hubs. */
ON_RANKS(sums_are_exact_between_ordinary_exchanges_while_the_epoch_wraps, RANKS)
{
    static call calls[90];

    rank_setenv(self, "ONEHOP_FIRST_EPOCH", "4294967290");
    for (int cpus = 1; cpus <= 2; cpus++) {
        connect_on(self, cpus);
        for (int turn = 0; turn < LENGTH(calls); turn++)
            calls[turn] = (call){ALL_REDUCE, turn % 3 ? COUNT - turn : turn, ONEHOP_F32,
                                 .in_place = turn % 2};
        calls_run(self, calls, LENGTH(calls));

        const uint32_t epoch = shm_of(self)->epoch;
        for (onehop_dtype dtype = 0; dtype < (int)TYPE_COUNT; dtype++)
            calls[dtype] =
                (call){ALL_REDUCE, COUNT + dtype, dtype, dtype % OP_COUNT, VALUES_SPECIAL};
        calls_run(self, calls, TYPE_COUNT);
        CHECK(self, shm_of(self)->epoch == epoch); /* which shows that the hubs ran them */
    }
}

static onehop_status add(const rank *self, size_t count)
{
    static float values[COUNT];

    return onehop_all_reduce(values, values, count, ONEHOP_F32, ONEHOP_SUM, self->comm, NULL);
}

/* Once with a hub at fault, and once with a rank that only the hubs wait for. Only the last rank,
 * which is no hub, has a short timeout. */
static void check_blame(rank *self, onehop_status expected)
{
    for (int odd = 1; odd < RANKS; odd += 2) {
        connect_on(self, 2);
        if (expected == ONEHOP_ERR_TIMEOUT && self->number == RANKS - 1)
            CHECK_OK(self, onehop_comm_set_timeout(self->comm, 500));
        if (self->number != odd)
            CHECK_STATUS(self, add(self, COUNT), expected, rank_name(odd));
        else if (expected == ONEHOP_ERR_MISMATCH)
            CHECK_STATUS(self, add(self, 1), expected);
        else if (expected == ONEHOP_ERR_PEER_LOST)
            rank_leave(self);
    }
}

ON_RANKS(a_rank_in_another_call_is_named_to_all, RANKS)
{
    check_blame(self, ONEHOP_ERR_MISMATCH);
}

ON_RANKS(an_absent_rank_is_named_rather_than_the_hub_that_waits_for_it, RANKS)
{
    check_blame(self, ONEHOP_ERR_TIMEOUT);
}

ON_RANKS(a_rank_that_has_left_is_named_to_all, RANKS)
{
    check_blame(self, ONEHOP_ERR_PEER_LOST);
}

/* Rank 0, the only hub, makes no call. */
ON_RANKS(a_late_hub_does_not_hide_a_departure, RANKS)
{
    connect_on(self, 1);
    if (self->number == RANKS - 1)
        rank_leave(self);
    else
        CHECK_STATUS(self, self->number ? add(self, COUNT) : rank_await_failure(self),
                     ONEHOP_ERR_PEER_LOST, rank_name(RANKS - 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_are_exact_between_ordinary_exchanges_while_the_epoch_wraps),
        cmocka_unit_test(a_rank_in_another_call_is_named_to_all),
        cmocka_unit_test(an_absent_rank_is_named_rather_than_the_hub_that_waits_for_it),
        cmocka_unit_test(a_rank_that_has_left_is_named_to_all),
        cmocka_unit_test(a_late_hub_does_not_hide_a_departure),
    };

    setenv("ONEHOP_LOG", "off", 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
