/* Counts and alignments. */
#include "test/conformance/suite.h"

static const onehop_dtype one_of_each_kind[] = {ONEHOP_BF16, ONEHOP_U8, ONEHOP_F32, ONEHOP_F16,
                                                ONEHOP_I64};

/* The type, the collective, in place and alignment all turn over as `turn` goes up. */
static call varied_call(int turn, size_t bytes, int extra_elements)
{
    onehop_dtype dtype = one_of_each_kind[turn % LENGTH(one_of_each_kind)];

    return call_varied((call){turn % PLAIN_KINDS, elements_in(bytes, dtype) + extra_elements, dtype,
                              .in_place = turn / PLAIN_KINDS % 2,
                              .misalign = turn % 4 == 3 ? turn : 0},
                       turn);
}

static void a_small_call_of_each_collective_is_right(rank *self)
{
    call calls[ALL_KINDS];
    uint64_t before = rank_info(self).calls;

    for (int kind = 0; kind < ALL_KINDS; kind++)
        calls[kind] = call_of_turn(kind, kind % 2 ? 17 : 64, kind % 2 ? ONEHOP_U8 : ONEHOP_BF16);
    calls_run(self, calls, LENGTH(calls));
    CHECK(self, rank_info(self).calls == before + LENGTH(calls));
}

static void start_empty_calls(rank *self, void *unused)
{
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;

    (void)unused;
    for (int kind = 0; kind < PLAIN_KINDS; kind++) {
        const call unplaced = call_of_turn(kind, 0, ONEHOP_F32);
        CHECK_OK(self, call_start(self, &unplaced));
    }
    norm.hidden_size = 64;
    norm.output_fp8 = &norm; /* asks for an output, with no scale to read */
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
        for (collective kind = 0; kind < PLAIN_KINDS; kind++) {
            queue_add_varied(&queue, (call){kind, count, ONEHOP_BF16, .in_place = count % 2});
            queue_add_varied(&queue, (call){kind, count, ONEHOP_I8, .in_place = count % 3 == 0});
        }
    }
    queue_run(&queue);
}

static void each_rank_may_be_misaligned_differently(rank *self)
{
    call_queue queue = {self};

    for (int misalign = 1; misalign <= 11; misalign++) {
        for (int turn = 0; turn < (int)by_effort(5, 45, 90); turn++) {
            /* With whole vectors, the aligned ranks take their fast path beside the others. */
            call one = varied_call(turn + 5 * misalign, 272, misalign % 3 == 0);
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
        for (int kind = 0; kind < ALL_KINDS; kind++) {
            call one = call_of_turn(i * ALL_KINDS + kind, 8 * vectors[i], ONEHOP_BF16);
            one.misalign = misalign;
            queue_add(&queue, one);
        }
    }
    queue_run(&queue);
}

static void counts_around_powers_of_two_are_right(rank *self)
{
    call_queue queue = {self};
    int turn = (int)options.world.seed;

    for (size_t bytes = 32; bytes <= by_effort(16 * KIB, 2 * MIB, 16 * MIB); bytes *= 2) {
        for (int extra = -1; extra <= 1; extra++) {
            for (size_t variant = 0; variant < by_effort(1, 3, 9); variant++)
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
    size_t steps = by_effort(9, 27, lines < 2048 ? lines : 96);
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

    for (int turn = 0; turn < PLAIN_KINDS * (int)by_effort(1, 2, 8); turn++) {
        bool fast = turn / PLAIN_KINDS % 2 == (int)(options.world.seed % 2);
        queue_add_varied(&queue, (call){turn % PLAIN_KINDS, bytes / 2 + !fast, ONEHOP_BF16,
                                        .in_place = turn % 2, .misalign = fast ? 0 : turn + 1});
    }
    queue_add(&queue, (call){ALL_REDUCE, two_shot_bytes / 4, ONEHOP_F32, .in_place = true});
    queue_add(&queue, (call){ALL_REDUCE, two_shot_bytes / 8 + 1, ONEHOP_I64, .misalign = 1});
    queue_run(&queue);
}

static void any_rank_may_be_the_root(rank *self)
{
    call_queue queue = {self};

    for (unsigned root = 0; root < (unsigned)self->world_size; root++) {
        queue_add(&queue, (call){BROADCAST, 1 + root, ONEHOP_F16, .root = root});
        queue_add(&queue, (call){BROADCAST, 1024, ONEHOP_U8, .in_place = root % 2, .root = root});
    }
    queue_run(&queue);
}

/* A rank with nothing to send, or to receive, must still keep pace through every round. */
static void one_rank_may_have_all_of_an_uneven_call_or_none(rank *self)
{
    const size_t count = bytes_for_rounds(self, 2) / 4 + 3;
    size_t counts[2][ONEHOP_MAX_RANKS];
    call_queue queue = {self};

    for (int turn = 0; turn < (int)by_effort(1, 3, 8); turn++) {
        const int chosen = (int)(rank_next_seed(self) % self->world_size);
        for (int number = 0; number < self->world_size; number++) {
            counts[0][number] = number == chosen ? count : 0;
            counts[1][number] = number == chosen ? 0 : 40;
        }
        for (int form = 0; form < 2; form++) {
            for (collective kind = ALL_GATHER_V; kind <= ALL_GATHER_MANY; kind++)
                queue_add(&queue,
                          (call){kind, form ? 40 : count, ONEHOP_F16, .in_place = (turn + form) % 2,
                                 .counts = counts[form], .tensors = kind == ALL_GATHER_MANY ? 2 : 0,
                                 .widths = {1, 2}});
        }
        queue_run(&queue);
    }
}

/* As in expert-parallel decoding: activations, expert numbers, weights and scales. */
static void tensors_of_any_number_and_width_are_gathered_at_once(rank *self)
{
    static const unsigned short widths[] = {1024, 32, 32, 7, 0, 1, 48, 333};
    call_queue queue = {self};

    for (int turn = 0; turn < ONEHOP_MAX_TENSORS * (int)by_effort(1, 4, 16); turn++) {
        call one = {ALL_GATHER_MANY,
                    1 + turn % 5 * 2,
                    ONEHOP_U8,
                    .values = turn % 2 ? VALUES_RESERVED : VALUES_ANY_BITS,
                    .in_place = turn % 3 == 1,
                    .misalign = turn % 5 == 4 ? turn : 0,
                    .spread = (unsigned)rank_next_seed(self),
                    .tensors = 1 + turn % ONEHOP_MAX_TENSORS};
        for (int tensor = 0; tensor < one.tensors; tensor++)
            one.widths[tensor] = widths[(tensor + turn / ONEHOP_MAX_TENSORS) % LENGTH(widths)];
        queue_add(&queue, one);
    }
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
    TEST(any_rank_may_be_the_root, 0),
    TEST(one_rank_may_have_all_of_an_uneven_call_or_none, 0),
    TEST(tensors_of_any_number_and_width_are_gathered_at_once, 0),
    {0},
};

static void ten_million_elements_are_right(rank *self)
{
    for (int kind = 0; kind < PLAIN_KINDS; kind++) {
        call one = call_of_turn(kind, 10556587, ONEHOP_BF16);
        one.misalign = 1;
        calls_run(self, &one, 1);
    }
}

/* Outputs that outgrow the caches are written with other instructions. */
static void several_megabytes_of_each_type_are_right(rank *self)
{
    call_queue queue = {self};

    for (onehop_dtype dtype = 0; dtype < (int)TYPE_COUNT; dtype++) {
        const collective kinds[] = {dtype % 3, BROADCAST + dtype % (PLAIN_KINDS - BROADCAST)};
        for (int i = 0; i < LENGTH(kinds); i++)
            queue_add_varied(&queue, (call){kinds[i], elements_in(5 * MIB, dtype) + dtype / 6,
                                            dtype, dtype % OP_COUNT, .in_place = dtype % 2,
                                            .misalign = dtype / 8});
    }
    queue_run(&queue);
}

/* Each takes 2 GiB times the world size on every rank, or 4 GiB if that is more. */
static void counts_past_2_to_the_31_are_right(rank *self)
{
    size_t count = ((size_t)1 << 31) + 5;
    call calls[] = {{ALL_GATHER, count, ONEHOP_U8, .in_place = true},
                    {REDUCE_SCATTER, count, ONEHOP_U8, .in_place = true},
                    {ALL_REDUCE, count, ONEHOP_BF16, .in_place = true},
                    {BROADCAST, count, ONEHOP_BF16, .in_place = true},
                    {ALL_GATHER_V, count, ONEHOP_U8, .in_place = true},
                    {REDUCE_SCATTER_V, count, ONEHOP_U8, .in_place = true}};

    for (int i = 0; i < LENGTH(calls); i++)
        calls_run(self, &calls[i], 1);
}

const suite_test huge_tests[] = {
    TEST(ten_million_elements_are_right, 0),
    TEST(several_megabytes_of_each_type_are_right, 0),
    TEST(counts_past_2_to_the_31_are_right, 0),
    {0},
};
