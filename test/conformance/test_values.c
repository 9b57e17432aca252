/* The defined bits, for every type and operation and for awkward values. */
#include "test/conformance/suite.h"
#include "test/support/image.h"

/* Whole aligned vectors and everything else take different code, so each call is made in both. */
static void add_both_forms(call_queue *queue, call one, size_t bytes)
{
    one.count = elements_in(bytes, one.dtype);
    queue_add_varied(queue, one);
    one.count += 3;
    one.misalign = 1 + (int)one.dtype + (int)one.op;
    one.in_place = !one.in_place;
    queue_add_varied(queue, one);
}

static const onehop_dtype model_types[] = {ONEHOP_BF16, ONEHOP_F16, ONEHOP_F32};

/* The quick form gives each pair of type and operation to one of the two scatters. */
static void every_reduction(rank *self, value_kind values, size_t bytes)
{
    call_queue queue = {self};

    for (onehop_dtype dtype = 0; dtype < (int)TYPE_COUNT; dtype++) {
        for (onehop_op op = 0; op < (int)OP_COUNT; op++) {
            bool odd = (dtype + op + values) % 2;
            bool uneven = rank_next_seed(self) % 2;
            add_both_forms(&queue, (call){ALL_REDUCE, 0, dtype, op, values, odd}, bytes);
            for (int turn = 0; turn < (int)by_effort(1, 2, 2); turn++, uneven = !uneven)
                add_both_forms(
                    &queue,
                    (call){uneven ? REDUCE_SCATTER_V : REDUCE_SCATTER, 0, dtype, op, values, !odd},
                    bytes / 4);
        }
    }
    for (int pair = 0; pair < 9; pair++)
        for (int odd = 0; odd <= 1; odd++)
            queue_add(&queue, (call){PARTIALS, bytes / 8 + odd, model_types[pair % 3],
                                     .values = values, .misalign = odd * (1 + pair),
                                     .parts = 1 << (pair / 3 + pair + odd) % 3,
                                     .parts_dtype = model_types[pair / 3]});
    queue_run(&queue);
}

/* The kinds that move bits and compute nothing. The quick form gives each type to one of them. */
static void every_copy(rank *self, value_kind values, size_t bytes)
{
    static const collective kinds[] = {ALL_GATHER, BROADCAST, ALL_TO_ALL, ALL_GATHER_V,
                                       ALL_GATHER_MANY};
    call_queue queue = {self};

    for (onehop_dtype dtype = 0; dtype < (int)TYPE_COUNT; dtype++)
        for (size_t i = 0; i < by_effort(1, LENGTH(kinds), LENGTH(kinds)); i++)
            add_both_forms(&queue,
                           (call){kinds[(dtype + i + options.world.seed) % LENGTH(kinds)], 0, dtype,
                                  .values = values, dtype % 2},
                           bytes);
    queue_run(&queue);
}

static void every_type_and_operation_gives_the_defined_bits(rank *self)
{
    every_reduction(self, VALUES_ORDINARY, by_effort(256, 2 * KIB, 64 * KIB));
    every_copy(self, VALUES_ANY_BITS, by_effort(256, 2 * KIB, 64 * KIB));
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

/* Whether adding from left to right would get some element of a placed sum wrong. */
static bool tells_a_left_fold(const rank *self, const call *one)
{
    const span input = input_span(self, one, INPUT, 0);
    const onehop_dtype wide = one->dtype == ONEHOP_F64 ? ONEHOP_F64 : ONEHOP_F32;

    for (size_t at = 0; at < one->count; at++) {
        double sum = 0;
        for (int term = 0; term < input.source.world_size; term++) {
            sum += number_value(input.dtype, value_at(&input.source, term, at));
            sum = wide == ONEHOP_F32 ? (float)sum : sum;
        }
        if (number_round(one->dtype, sum) !=
            value_reduced(&input.source, ONEHOP_SUM, one->dtype, at))
            return true;
    }
    return false;
}

static void sums_are_pairwise_and_round_once(rank *self)
{
    static const onehop_dtype types[] = {ONEHOP_BF16, ONEHOP_F16, ONEHOP_F32, ONEHOP_F64,
                                         ONEHOP_F8E5M2};
    static const collective kinds[] = {REDUCE_SCATTER, REDUCE_SCATTER_V, PARTIALS};
    const size_t rounds = bytes_for_rounds(self, 1);
    call_queue queue = {self};

    for (int i = 0; i < LENGTH(types); i++) {
        call one = {ALL_REDUCE, 256, types[i], ONEHOP_SUM, VALUES_CANCELLING};
        calls_run(self, &one, 1);
        CHECK(self, tells_a_left_fold(self, &one) == (self->world_size > 3));
        /* The CPU has code of its own for what fits in a header. */
        for (one.count = 1; one.count <= 5; one.count += 2)
            queue_add(&queue, one);
        one.count = i % 2 ? 101 : elements_in(rounds, types[i]) + 9;
        one.op = i > 2 ? ONEHOP_AVG : ONEHOP_SUM;
        queue_add(&queue, one);
        for (int kind = 0; kind < LENGTH(kinds); kind++)
            add_both_forms(&queue, (call){kinds[kind], 0, types[i], ONEHOP_SUM, VALUES_CANCELLING},
                           128);
    }
    queue_add(&queue, (call){ALL_REDUCE, 64, ONEHOP_F32, ONEHOP_PROD});
    queue_add(&queue, (call){RMSNORM, 2, ONEHOP_BF16, .values = VALUES_CANCELLING, .norm = {64}});
    queue_add(&queue, (call){RMSNORM, 2, ONEHOP_F32, .values = VALUES_CANCELLING, .norm = {61}});
    queue_run(&queue);
}

static void any_power_of_two_of_parts_joins_the_same_tree(rank *self)
{
    call_queue queue = {self};
    int turn = (int)options.world.seed;

    for (int parts = 1; parts <= ONEHOP_MAX_PARTS; parts *= 2) {
        for (size_t variant = 0; variant < by_effort(2, 18, 18); variant++, turn++) {
            call one = {PARTIALS,
                        64 + turn % 2 * 3,
                        model_types[turn % 3],
                        .values = VALUES_CANCELLING,
                        .parts = parts,
                        .parts_dtype = model_types[turn / 3 % 3]};
            queue_add(&queue, one);
            one.kind = RMSNORM;
            one.norm.hidden_size = one.count;
            one.count = 2;
            queue_add(&queue, one);
        }
    }
    queue_run(&queue);
}

/* Each number of ranks has a tree of its own. The ranks that are left out of a world only wait. */
static void every_smaller_world_sums_pairwise_too(rank *self)
{
    for (int ranks = self->world_size - 1; ranks > 3; ranks--) {
        call calls[] = {{ALL_REDUCE, 128, ONEHOP_BF16, ONEHOP_SUM, VALUES_CANCELLING},
                        {ALL_REDUCE, 67, ONEHOP_F64, ONEHOP_SUM, VALUES_CANCELLING},
                        {PARTIALS, 64, ONEHOP_F16, .values = VALUES_CANCELLING, .parts = 2,
                         .parts_dtype = ONEHOP_F32}};
        onehop_config config = rank_config(self);
        calls_place(self, calls, LENGTH(calls));
        for (int i = 0; i < LENGTH(calls); i++)
            calls[i].seed = rank_next_seed(self);
        if (self->number >= ranks)
            continue;
        rank part = *self;
        config.world_size = part.world_size = ranks;
        CHECK_OK(self, onehop_comm_create(&config, &part.comm));
        for (call *one = calls; one < calls + LENGTH(calls); one++) {
            call_fill(&part, one);
            CHECK_OK(self, call_start(&part, one));
            calls_check(&part, one, 1);
            CHECK(self, tells_a_left_fold(&part, one));
        }
        CHECK_OK(self, onehop_comm_destroy(part.comm));
    }
}

static void gathers_move_every_nan_and_reserved_word_unchanged(rank *self)
{
    every_copy(self, VALUES_RESERVED, by_effort(KIB, 16 * KIB, 256 * KIB));
    every_copy(self, VALUES_SPECIAL, 256);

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
        {BROADCAST, words, ONEHOP_I32, .values = VALUES_RESERVED, .root = 1},
        {ALL_GATHER_V, words, ONEHOP_I32, .values = VALUES_RESERVED},
        {PARTIALS, words, ONEHOP_F32, .values = VALUES_RESERVED, .parts = 1,
         .parts_dtype = ONEHOP_F32},
    };

    calls_run(self, calls, LENGTH(calls));
}

const suite_test values_tests[] = {
    TEST(sums_are_pairwise_and_round_once, 0),
    TEST(any_power_of_two_of_parts_joins_the_same_tree, 0),
    TEST(gathers_move_every_nan_and_reserved_word_unchanged, 0),
    TEST(reserved_words_reduce_like_any_others, 0),
    TEST(reserved_words_leave_nothing_behind_for_later_rounds, 0),
    {0},
};

const suite_test worlds_tests[] = {
    TEST(every_smaller_world_sums_pairwise_too, OWN_COMMUNICATOR | NEEDS_PROCESSES),
    {0},
};
