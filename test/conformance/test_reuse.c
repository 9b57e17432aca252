/* Long runs of calls: slots that are used again, and counters that wrap. */
#include <stdio.h>

#include "test/conformance/suite.h"

static void large_and_small_calls_alternate_with_one_rank_late(rank *self)
{
    size_t large = by_effort(8192, 65536, 65536);
    const size_t counts[] = {large, 8, 8, large, 24};
    call_queue queue = {self};

    for (int turn = 0; turn < (int)by_effort(18, 90, 900); turn++) {
        bool late = turn % 4 == 1 && turn / 4 % self->world_size == self->number;
        queue_add_varied(&queue, (call){turn % PLAIN_KINDS, counts[turn % LENGTH(counts)],
                                        ONEHOP_BF16, .delay_ms = late ? 2 : 0});
    }
    queue_run(&queue);
}

static call random_call(uint64_t bits)
{
    call one = {
        .kind = bits % PLAIN_KINDS,
        .dtype = (bits >> 8) % TYPE_COUNT,
        .op = (bits >> 16) % OP_COUNT,
        .values = (bits >> 20) % (VALUES_RESERVED_SUM + 1),
        .in_place = bits >> 24 & 1,
        .misalign = bits >> 25 & 1 ? (int)(bits >> 26 & 15) : 0,
    };
    size_t bytes = scramble(bits) % ((size_t)16 << (bits >> 32) % by_effort(9, 13, 16));

    /* Half are whole vectors, and most of those the sums that have fast paths. */
    if (bits >> 40 & 1) {
        static const onehop_dtype fast[] = {ONEHOP_BF16, ONEHOP_F16, ONEHOP_F32};
        bytes -= bytes % 16;
        one.dtype = (bits >> 41) % 4 < 3 ? fast[(bits >> 41) % 4] : one.dtype;
        one.op = ONEHOP_SUM;
    }
    one.count = elements_in(bytes, one.dtype);
    return call_varied(one, bits);
}

static void run_random_calls(rank *self, size_t count)
{
    call_queue queue = {self};

    for (size_t i = 0; i < count; i++)
        queue_add(&queue, random_call(rank_next_seed(self)));
    queue_run(&queue);
}

static void a_random_run_of_calls_is_right(rank *self)
{
    run_random_calls(self, by_effort(60, 600, 4000));
}

/* Each call reads what the one before it wrote, with nothing between their kernels. */
static void a_call_may_read_the_output_of_the_call_before(rank *self)
{
    call sum = {ALL_REDUCE, 7168, ONEHOP_BF16};
    call chain[8] = {0};

    calls_place(self, &sum, 1);
    calls_fill(self, &sum, 1);
    chain[0] = sum;
    for (int i = 1; i < LENGTH(chain); i++) {
        /* The maximum of equal values changes nothing, unless it reads too early. */
        chain[i] = sum;
        chain[i].op = i % 2 ? ONEHOP_MAX : ONEHOP_MIN;
        chain[i].buffers[INPUT] = sum.buffers[OUTPUT];
    }
    calls_submit(self, chain, LENGTH(chain));
    calls_check(self, &sum, 1);
}

const suite_test reuse_tests[] = {
    TEST(large_and_small_calls_alternate_with_one_rank_late, 0),
    TEST(a_random_run_of_calls_is_right, 0),
    TEST(a_call_may_read_the_output_of_the_call_before, 0),
    {0},
};

/* The boundary falls within a call of several rounds, or among the mixed calls after it. */
static void cross_epoch(rank *self, uint64_t boundary)
{
    for (int below = 2; below <= (int)by_effort(9, 9, 16); below += (int)by_effort(7, 7, 1)) {
        char first[24];
        snprintf(first, sizeof first, "%llu", (unsigned long long)(boundary - below));
        connect_with(self, "ONEHOP_FIRST_EPOCH", first);
        size_t count = elements_in(bytes_for_rounds(self, 3), ONEHOP_F32);
        calls_run(self, &(call){ALL_REDUCE, count, ONEHOP_F32}, 1);
        run_random_calls(self, 12);
    }
}

static void calls_are_right_as_the_epoch_passes_2_to_the_31(rank *self)
{
    cross_epoch(self, UINT64_C(1) << 31);
}

static void calls_are_right_as_the_epoch_wraps(rank *self)
{
    cross_epoch(self, UINT64_C(1) << 32);
}

const suite_test epochs_tests[] = {
    TEST(calls_are_right_as_the_epoch_passes_2_to_the_31, OWN_COMMUNICATOR),
    TEST(calls_are_right_as_the_epoch_wraps, OWN_COMMUNICATOR),
    {0},
};
