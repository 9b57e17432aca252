/* Barriers and groups. */
#include <time.h>

#include "test/conformance/suite.h"

static uint64_t now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static void a_barrier_returns_only_after_every_rank_has_called_it(rank *self)
{
    for (int late = 0; late < self->world_size && late < 3; late++) {
        if (self->number == late)
            sleep_ms(20);
        uint64_t called = now_ns();
        CHECK_OK(self, onehop_barrier(self->comm));
        uint64_t returned = now_ns();
        CHECK(self, returned >= rank_share(self, late, called));
    }
}

static void call_between_barriers(rank *self, void *one)
{
    CHECK_OK(self, onehop_barrier(self->comm));
    CHECK_OK(self, call_start(self, one));
    CHECK_OK(self, onehop_barrier(self->comm));
}

static void nested_groups_hold_many_calls_and_barriers(rank *self)
{
    call calls[24];

    for (int i = 0; i < LENGTH(calls); i++)
        calls[i] = call_of_turn(i, 3 + i, ONEHOP_BF16);
    calls_place(self, calls, LENGTH(calls));
    calls_fill(self, calls, LENGTH(calls));
    CHECK_OK(self, onehop_group_start());
    rank_drive(self, call_between_barriers, &calls[0]);
    CHECK_OK(self, onehop_group_start());
    calls_submit(self, calls + 1, LENGTH(calls) - 1);
    CHECK_OK(self, onehop_group_end());
    CHECK_OK(self, onehop_group_end());
    rank_meet(self);
    calls_check(self, calls, LENGTH(calls));
}

static void a_group_enqueues_nothing_before_its_end(rank *self)
{
    call one = {ALL_REDUCE, 64, ONEHOP_F32};

    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    CHECK_OK(self, onehop_group_start());
    CHECK_OK(self, call_start(self, &one));
    rank_meet(self);
    call_check_untouched(self, &one);
    CHECK_STATUS(self, onehop_comm_destroy(self->comm), ONEHOP_ERR_ARGUMENT, "group");
    rank_meet(self);
    CHECK_OK(self, onehop_group_end());
    calls_check(self, &one, 1);
}

static void a_group_cannot_end_before_it_starts(rank *self)
{
    CHECK_STATUS(self, onehop_group_end(), ONEHOP_ERR_ARGUMENT, "onehop_group_start");
    CHECK_STATUS(self, onehop_group_cancel(), ONEHOP_ERR_ARGUMENT, "onehop_group_start");
    CHECK_OK(self, onehop_group_start());
    CHECK_OK(self, onehop_group_end());
}

/* Only rank 0 makes the group, so anything that was left of it would put it out of step. A CPU call
 * runs at once, and cannot be cancelled. */
static void a_cancelled_group_leaves_no_trace(rank *self)
{
    call calls[] = {{ALL_REDUCE, 64, ONEHOP_F32}, {ALL_REDUCE, 64, ONEHOP_F32}};
    const uint64_t before = rank_info(self).calls;

    calls_place(self, calls, LENGTH(calls));
    calls_fill(self, calls, LENGTH(calls));
    if (self->number == 0) {
        CHECK_OK(self, onehop_group_start());
        CHECK_OK(self, onehop_barrier(self->comm));
        CHECK_OK(self, onehop_group_start());
        if (self->cuda) {
            CHECK_OK(self, call_start(self, &calls[0]));
            CHECK_OK(self, onehop_external_start(self->comm, self->stream));
            CHECK_STATUS(self, onehop_all_reduce_rmsnorm(NULL, self->comm, self->stream),
                         ONEHOP_ERR_ARGUMENT);
        }
        CHECK_OK(self, onehop_group_cancel());
        CHECK_STATUS(self, onehop_group_end(), ONEHOP_ERR_ARGUMENT, "onehop_group_start");
    }
    CHECK_OK(self, onehop_group_start());
    CHECK_OK(self, call_start(self, &calls[1]));
    CHECK_OK(self, onehop_barrier(self->comm));
    CHECK_OK(self, onehop_group_end());
    calls_check(self, &calls[1], 1);
    call_check_untouched(self, &calls[0]);
    CHECK(self, rank_info(self).calls == before + 1);
}

static void a_group_may_take_barriers_in_any_order(rank *self)
{
    rank twin = rank_twin(self, self->cuda);

    rank_connect(&twin);
    CHECK_OK(self, onehop_group_start());
    for (int i = 0; i < 2; i++)
        CHECK_OK(self, onehop_barrier((self->number + i) % 2 ? twin.comm : self->comm));
    CHECK_OK(self, onehop_group_end());
    rank_disconnect(&twin);
    device_close(&twin);
}

const suite_test groups_tests[] = {
    TEST(a_barrier_returns_only_after_every_rank_has_called_it, 0),
    TEST(nested_groups_hold_many_calls_and_barriers, 0),
    TEST(a_group_enqueues_nothing_before_its_end, NEEDS_GPU),
    TEST(a_group_cannot_end_before_it_starts, 0),
    TEST(a_cancelled_group_leaves_no_trace, 0),
    TEST(a_group_may_take_barriers_in_any_order, 0),
    {0},
};
