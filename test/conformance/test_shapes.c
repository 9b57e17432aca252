/* Counts and alignments. */
#include "test/conformance/suite.h"

static const onehop_dtype one_of_each_kind[] = {ONEHOP_BF16, ONEHOP_U8, ONEHOP_F32, ONEHOP_F16,
                                                ONEHOP_I64};

/* The type, the collective, in place and alignment all turn over as `turn` goes up. */
static call varied_call(int turn, size_t bytes, int extra_elements)
{
    onehop_dtype dtype = one_of_each_kind[turn % LENGTH(one_of_each_kind)];

    return (call){turn % 3, elements_in(bytes, dtype) + extra_elements, dtype,
                  .in_place = turn / 3 % 2, .misalign = turn % 4 == 3 ? turn : 0};
}

static void a_small_call_of_each_collective_is_right(rank *self)
{
    call calls[] = {{ALL_REDUCE, 256, ONEHOP_BF16},
                    {ALL_GATHER, 17, ONEHOP_U8},
                    {REDUCE_SCATTER, 8, ONEHOP_F32},
                    {RMSNORM, 2, ONEHOP_BF16, .norm = {64}}};
    uint64_t before = rank_info(self).calls;

    calls_run(self, calls, LENGTH(calls));
    CHECK(self, rank_info(self).calls == before + LENGTH(calls));
}

static void start_empty_calls(rank *self, void *unused)
{
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;

    (void)unused;
    norm.hidden_size = 64;
    norm.output_fp8 = &norm; /* asks for an output, with no scale to read */
    CHECK_OK(self,
             onehop_all_reduce(NULL, NULL, 0, ONEHOP_F32, ONEHOP_SUM, self->comm, self->stream));
    CHECK_OK(self, onehop_all_gather(NULL, NULL, 0, ONEHOP_U8, self->comm, self->stream));
    CHECK_OK(self, onehop_reduce_scatter(NULL, NULL, 0, ONEHOP_I64, ONEHOP_MIN, self->comm,
                                         self->stream));
    CHECK_OK(self, onehop_all_reduce_rmsnorm(&norm, self->comm, self->stream));
}

static void a_count_of_zero_needs_no_buffers(rank *self)
{
    call after = {ALL_REDUCE, 17, ONEHOP_F32};

    rank_drive(self, start_empty_calls, NULL);
    device_wait(self);
    calls_run(self, &after, 1);
}

static void every_small_count_is_right(rank *self)
{
    call_queue queue = {self};

    for (size_t count = 0; count <= by_effort(17, 130, 600); count++) {
        for (collective kind = ALL_REDUCE; kind <= REDUCE_SCATTER; kind++) {
            queue_add(&queue, (call){kind, count, ONEHOP_BF16, .in_place = count % 2});
            queue_add(&queue, (call){kind, count, ONEHOP_I8, .in_place = count % 3 == 0});
        }
    }
    queue_run(&queue);
}

static void each_rank_may_be_misaligned_differently(rank *self)
{
    call_queue queue = {self};

    for (int misalign = 1; misalign <= 11; misalign++) {
        for (int turn = 0; turn < (int)by_effort(3, 30, 30); turn++) {
            /* With whole vectors, the aligned ranks take their fast path beside the others. */
            call one = varied_call(turn + 3 * misalign, 272, misalign % 3 == 0);
            one.misalign = misalign;
            queue_add(&queue, one);
        }
    }
    queue_run(&queue);
}

/* Aligned and misaligned ranks run different code, which must cut a message up alike. */
static void one_misaligned_rank_splits_uneven_messages_as_the_others_do(rank *self)
{
    static const size_t vectors[] = {1200, 37, 530, 2051, 129, 4100, 9001, 33333};
    call_queue queue = {self};

    for (int i = 0; i < (int)by_effort(3, LENGTH(vectors), LENGTH(vectors)); i++) {
        /* The skew is picked by the sum of this and the rank's number, and is 1 byte at 11. */
        int misalign = self->number == i % self->world_size ? 77 - self->number : 0;
        for (collective kind = ALL_REDUCE; kind <= REDUCE_SCATTER; kind++)
            queue_add(&queue, (call){kind, 8 * vectors[i], ONEHOP_BF16, .misalign = misalign});
        queue_add(&queue, (call){RMSNORM, vectors[i] / 100 + 1, ONEHOP_BF16, .misalign = misalign,
                                 .norm = {264}});
    }
    queue_run(&queue);
}

static void counts_around_powers_of_two_are_right(rank *self)
{
    call_queue queue = {self};
    int turn = (int)options.world.seed;

    for (size_t bytes = 32; bytes <= by_effort(16 * KIB, 2 * MIB, 16 * MIB); bytes *= 2) {
        for (int extra = -1; extra <= 1; extra++) {
            for (size_t variant = 0; variant < by_effort(1, 3, 6); variant++)
                queue_add(&queue, varied_call(turn++, variant < 3 ? bytes : bytes / 2 * 3, extra));
        }
        turn++;
    }
    queue_run(&queue);
}

/* Slots are whole cache lines, so a wide run meets every boundary of a small buffer. */
static void counts_around_the_end_of_a_round_are_right(rank *self)
{
    size_t lines = bytes_for_rounds(self, 1) / 128 + 2;
    size_t steps = by_effort(6, 24, lines < 2048 ? lines : 96);
    call_queue queue = {self};
    int turn = (int)options.world.seed;

    for (size_t step = 1; step <= steps; step++)
        for (int extra = 0; extra <= 1; extra++)
            queue_add(&queue, varied_call(turn++, lines * step / steps * 128, extra));
    queue_run(&queue);
}

static void messages_of_many_rounds_are_right(rank *self)
{
    size_t bytes = bytes_for_rounds(self, 3);
    /* A two-shot round takes a share of the message from each rank. */
    size_t two_shot_bytes = bytes_for_rounds(self, self->world_size + 1);
    call_queue queue = {self};

    for (int turn = 0; turn < (int)by_effort(3, 6, 30); turn++) {
        bool fast = turn / 3 % 2 == (int)(options.world.seed % 2);
        queue_add(&queue, (call){turn % 3, bytes / 2 + !fast, ONEHOP_BF16, .in_place = turn % 2,
                                 .misalign = fast ? 0 : turn + 1});
    }
    queue_add(&queue, (call){ALL_REDUCE, two_shot_bytes / 4, ONEHOP_F32, .in_place = true});
    queue_add(&queue, (call){ALL_REDUCE, two_shot_bytes / 8 + 1, ONEHOP_I64, .misalign = 1});
    queue_run(&queue);
}

const suite_test shapes_tests[] = {
    TEST(a_small_call_of_each_collective_is_right, 0),
    TEST(a_count_of_zero_needs_no_buffers, 0),
    TEST(every_small_count_is_right, 0),
    TEST(each_rank_may_be_misaligned_differently, 0),
    TEST(one_misaligned_rank_splits_uneven_messages_as_the_others_do, 0),
    TEST(counts_around_powers_of_two_are_right, 0),
    TEST(counts_around_the_end_of_a_round_are_right, 0),
    TEST(messages_of_many_rounds_are_right, 0),
    {0},
};

static void ten_million_elements_are_right(rank *self)
{
    for (collective kind = ALL_REDUCE; kind <= REDUCE_SCATTER; kind++)
        calls_run(self, &(call){kind, 10556587, ONEHOP_BF16, .misalign = 1}, 1);
}

/* Outputs that outgrow the caches are written with other instructions. */
static void several_megabytes_of_each_type_are_right(rank *self)
{
    for (onehop_dtype dtype = 0; dtype < (int)TYPE_COUNT; dtype++)
        calls_run(self,
                  &(call){dtype % 3, elements_in(5 * MIB, dtype) + dtype / 6, dtype,
                          dtype % OP_COUNT, .in_place = dtype % 2, .misalign = dtype / 8},
                  1);
}

/* Each takes 2 GiB times the world size on every rank, or 4 GiB if that is more. */
static void counts_past_2_to_the_31_are_right(rank *self)
{
    size_t count = ((size_t)1 << 31) + 5;
    call calls[] = {{ALL_GATHER, count, ONEHOP_U8, .in_place = true},
                    {REDUCE_SCATTER, count, ONEHOP_U8, .in_place = true},
                    {ALL_REDUCE, count, ONEHOP_BF16, .in_place = true}};

    for (int i = 0; i < LENGTH(calls); i++)
        calls_run(self, &calls[i], 1);
}

const suite_test huge_tests[] = {
    TEST(ten_million_elements_are_right, 0),
    TEST(several_megabytes_of_each_type_are_right, 0),
    TEST(counts_past_2_to_the_31_are_right, 0),
    {0},
};
