/* The defined bits, for every type and operation and for awkward values. */
#include <stdlib.h>

#include "test/conformance/suite.h"

/* Whole aligned vectors and everything else take different code, so each call is made in both. */
static void add_both_forms(call_queue *queue, call one, size_t bytes)
{
    one.count = elements_in(bytes, one.dtype);
    queue_add(queue, one);
    one.count += 3;
    one.misalign = 1 + (int)one.dtype + (int)one.op;
    one.in_place = !one.in_place;
    queue_add(queue, one);
}

static void every_reduction(rank *self, value_kind values, size_t bytes)
{
    call_queue queue = {self};

    for (onehop_dtype dtype = 0; dtype < (int)TYPE_COUNT; dtype++) {
        for (onehop_op op = 0; op < (int)OP_COUNT; op++) {
            bool odd = (dtype + op + values) % 2;
            add_both_forms(&queue, (call){ALL_REDUCE, 0, dtype, op, values, odd}, bytes);
            add_both_forms(&queue, (call){REDUCE_SCATTER, 0, dtype, op, values, !odd}, bytes / 4);
        }
    }
    queue_run(&queue);
}

static void every_gather(rank *self, value_kind values, size_t bytes)
{
    call_queue queue = {self};

    for (onehop_dtype dtype = 0; dtype < (int)TYPE_COUNT; dtype++)
        add_both_forms(&queue, (call){ALL_GATHER, 0, dtype, .values = values, dtype % 2}, bytes);
    queue_run(&queue);
}

static void every_type_and_operation_gives_the_defined_bits(rank *self)
{
    every_reduction(self, VALUES_ORDINARY, by_effort(256, 2 * KIB, 64 * KIB));
    every_gather(self, VALUES_ANY_BITS, by_effort(256, 2 * KIB, 64 * KIB));
}

static void so_do_zeros_subnormals_extremes_and_nans(rank *self)
{
    every_reduction(self, VALUES_SPECIAL, by_effort(512, 4 * KIB, 64 * KIB));
}

static void so_do_random_bit_patterns(rank *self)
{
    if (options.effort != EFFORT_QUICK) {
        every_reduction(self, VALUES_ANY_BITS, by_effort(0, 2 * KIB, 64 * KIB));
        return;
    }
    call_queue queue = {self};
    for (onehop_dtype dtype = ONEHOP_F16; dtype < (int)TYPE_COUNT; dtype++)
        add_both_forms(&queue, (call){ALL_REDUCE, 0, dtype, .values = VALUES_ANY_BITS}, 512);
    queue_run(&queue);
}

const suite_test types_tests[] = {
    TEST(every_type_and_operation_gives_the_defined_bits, 0),
    TEST(so_do_zeros_subnormals_extremes_and_nans, 0),
    TEST(so_do_random_bit_patterns, 0),
    {0},
};

/* The answers are written out here as well as worked out by the reference. */
static void check_known_sum(rank *self, onehop_dtype dtype, int ranks_needed, uint64_t answer)
{
    const size_t counts[] = {1, 8, 1001, elements_in(bytes_for_rounds(self, 1), dtype) + 9};
    bool known =
        dtype == ONEHOP_F32 ? self->world_size >= ranks_needed : self->world_size == ranks_needed;

    for (int i = 0; i < LENGTH(counts); i++) {
        call calls[] = {{ALL_REDUCE, counts[i], dtype, ONEHOP_SUM, VALUES_CANCELLING},
                        {REDUCE_SCATTER, counts[i], dtype, ONEHOP_SUM, VALUES_CANCELLING}};
        calls_run(self, calls, LENGTH(calls));
        void *output = call_read(self, &calls[0], OUTPUT);
        for (size_t at = 0; known && at < counts[i]; at++)
            CHECK(self, number_load(dtype, output, at) == answer);
        free(output);
    }
}

static void sums_go_in_rank_order_and_round_once(rank *self)
{
    check_known_sum(self, ONEHOP_F32, 4, 0x3f800000); /* 2^24 + 1 - 2^24 + 1 = 1 */
    check_known_sum(self, ONEHOP_BF16, 8, 0x4384);    /* 256 and seven 1s give 264 */
}

static void gathers_move_every_nan_and_reserved_word_unchanged(rank *self)
{
    every_gather(self, VALUES_RESERVED, by_effort(KIB, 16 * KIB, 256 * KIB));
    every_gather(self, VALUES_SPECIAL, 256);

    call nans[] = {{ALL_GATHER, 2048, ONEHOP_F16, .values = VALUES_NANS},
                   {ALL_GATHER, 257, ONEHOP_BF16, .values = VALUES_NANS},
                   {ALL_GATHER, 16, ONEHOP_F8E5M2, .values = VALUES_NANS},
                   {ALL_GATHER, 256, ONEHOP_F32, .values = VALUES_NANS},
                   {ALL_GATHER, 256, ONEHOP_U64, .values = VALUES_NANS}};
    calls_run(self, nans, LENGTH(nans));
}

static void reserved_words_reduce_like_any_others(rank *self)
{
    static const value_kind kinds[] = {VALUES_RESERVED, VALUES_RESERVED_SUM, VALUES_NANS};
    size_t bytes = by_effort(512, 8 * KIB, 256 * KIB);
    call_queue queue = {self};

    for (onehop_dtype dtype = 0; dtype < (int)TYPE_COUNT; dtype++) {
        for (int i = 0; i < LENGTH(kinds); i++)
            add_both_forms(&queue, (call){ALL_REDUCE, 0, dtype, ONEHOP_SUM, kinds[i]}, bytes);
        add_both_forms(&queue, (call){ALL_REDUCE, 0, dtype, ONEHOP_MAX, VALUES_RESERVED}, bytes);
        add_both_forms(&queue, (call){REDUCE_SCATTER, 0, dtype, ONEHOP_SUM, VALUES_RESERVED},
                       bytes / 2);
    }
    queue_run(&queue);
}

/* An escape that outlived its round would change a later one. */
static void reserved_words_leave_nothing_behind_for_later_rounds(rank *self)
{
    size_t words = elements_in(bytes_for_rounds(self, 2), ONEHOP_I32);
    call calls[] = {
        {ALL_GATHER, words, ONEHOP_I32, .values = VALUES_RESERVED},
        {ALL_REDUCE, words + 1, ONEHOP_I32, ONEHOP_SUM, VALUES_RESERVED_SUM},
        {ALL_REDUCE, words, ONEHOP_F32, ONEHOP_SUM, VALUES_RESERVED},
        {REDUCE_SCATTER, words, ONEHOP_U32, ONEHOP_SUM, VALUES_RESERVED},
    };

    calls_run(self, calls, LENGTH(calls));
}

const suite_test values_tests[] = {
    TEST(sums_go_in_rank_order_and_round_once, 0),
    TEST(gathers_move_every_nan_and_reserved_word_unchanged, 0),
    TEST(reserved_words_reduce_like_any_others, 0),
    TEST(reserved_words_leave_nothing_behind_for_later_rounds, 0),
    {0},
};
