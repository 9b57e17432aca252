/* Calls in CUDA graphs. */
#include "test/conformance/suite.h"

#define HIDDEN_SIZE 7168

/* The calls of one graph. */
typedef struct {
    call *calls;
    int count;
    graph made;
} recording;

static void capture(rank *self, recording *one)
{
    graph_begin(self);
    calls_submit(self, one->calls, one->count);
    one->made = graph_end(self);
}

static void replay(const rank *self, const recording *one, int times)
{
    calls_fill(self, one->calls, one->count);
    for (int i = 0; i < times; i++)
        graph_launch(self, &one->made);
    calls_check(self, one->calls, one->count);
}

static void run_eagerly(rank *self, call *placed)
{
    calls_fill(self, placed, 1);
    calls_submit(self, placed, 1);
    calls_check(self, placed, 1);
}

static void graphs_of_1_2_and_3_calls_replay_between_eager_calls(rank *self)
{
    call calls[] = {
        {ALL_REDUCE, 1024, ONEHOP_BF16},
        {ALL_GATHER, by_effort(4096, 65536, 65536), ONEHOP_BF16},
        {REDUCE_SCATTER, 8, ONEHOP_F32},
        {ALL_REDUCE, bytes_for_rounds(self, 1) / 4 + 5, ONEHOP_I32, .values = VALUES_RESERVED},
        {RMSNORM, 3, ONEHOP_BF16, .norm = {512, .fp8_dtype = ONEHOP_F8E4M3, .fp8_scale = 0.25f}},
        {ALL_GATHER, 0, ONEHOP_U8},
        {ALL_REDUCE, 24, ONEHOP_F16},
    };
    recording graphs[] = {{&calls[0], 1}, {&calls[1], 2}, {&calls[3], 3}};
    call *eager = &calls[6];

    calls_place(self, calls, LENGTH(calls));
    for (int i = 0; i < LENGTH(graphs); i++) {
        capture(self, &graphs[i]);
        graph_instantiate(self, &graphs[i].made);
    }
    for (int turn = 0; turn < (int)by_effort(6, 24, 120); turn++) {
        uint64_t bits = rank_next_seed(self);
        replay(self, &graphs[(turn < 3 ? (uint64_t)turn : bits) % 3], 1 + turn % 2);
        if (bits >> 32 & 1)
            run_eagerly(self, eager);
    }
    for (int i = 0; i < LENGTH(graphs); i++)
        graph_destroy(self, &graphs[i].made);
}

/* call_start wipes the counts and the lists, so a graph must hold copies. */
static void a_graph_of_every_kind_of_call_replays(rank *self)
{
    call calls[2 * ALL_KINDS];
    recording all = {calls, LENGTH(calls)};

    for (int turn = 0; turn < LENGTH(calls); turn++)
        calls[turn] = call_of_turn(turn, turn < ALL_KINDS ? 528 : 37, ONEHOP_BF16);
    calls_place(self, calls, LENGTH(calls));
    capture(self, &all);
    graph_instantiate(self, &all.made);
    replay(self, &all, 1);
    replay(self, &all, 2);
    graph_destroy(self, &all.made);
}

static void one_rank_may_replay_what_the_others_call(rank *self)
{
    call calls[] = {{ALL_REDUCE, 4096, ONEHOP_BF16}, {ALL_GATHER, 100, ONEHOP_U8}};
    recording both = {calls, LENGTH(calls)};

    calls_place(self, calls, LENGTH(calls));
    capture(self, &both);
    graph_instantiate(self, &both.made);
    for (int replayer = 0; replayer < self->world_size && replayer < 3; replayer++) {
        calls_fill(self, calls, LENGTH(calls));
        if (self->number == replayer)
            graph_launch(self, &both.made);
        calls_submit(self, calls, self->number == replayer ? 0 : LENGTH(calls));
        calls_check(self, calls, LENGTH(calls));
    }
    graph_destroy(self, &both.made);
}

/* Collective, with every rank idle, since ranks may share the device. */
static size_t free_device_bytes(const rank *self)
{
    size_t free_bytes = 0;

    device_wait(self);
    rank_meet(self);
#ifdef OH_WITH_CUDA
    size_t total;
    CHECK_CU(self, MemGetInfo, &free_bytes, &total);
#endif
    rank_meet(self);
    return free_bytes;
}

static void check_no_growth(const rank *self, size_t free_before, const char *during)
{
    size_t free_now = free_device_bytes(self);

    if (free_now < free_before)
        rank_fail(self, "device memory grew by %zu bytes during %s", free_before - free_now,
                  during);
}

/* Three collectives at rows, 2 x rows and 4 x rows, in nine graphs with one output buffer. The
 * driver takes memory of its own for an instantiated graph, so that step is left out of the count.
 */
static void share_one_output(rank *self, size_t rows, int replays)
{
    enum { GRAPHS = 9 };
    call calls[GRAPHS];
    recording graphs[GRAPHS];
    call eager = {ALL_REDUCE, HIDDEN_SIZE, ONEHOP_BF16};
    size_t largest = 0;

    for (int i = 0; i < GRAPHS; i++) {
        size_t elements = (rows << i / 3) * HIDDEN_SIZE;
        calls[i] = (call){i % 3, i % 3 ? elements / self->world_size : elements, ONEHOP_BF16};
        size_t bytes = call_place(self, &calls[i], NULL);
        largest = bytes > largest ? bytes : largest;
    }
    char *memory = device_reserve(self, largest);
    call_place(self, &eager, memory);

    size_t free_before = free_device_bytes(self);
    for (int i = 0; i < GRAPHS; i++) {
        call_place(self, &calls[i], memory);
        CHECK(self, call_buffer(&calls[i], OUTPUT) == call_buffer(&eager, OUTPUT));
        graphs[i] = (recording){&calls[i], 1};
        capture(self, &graphs[i]);
    }
    check_no_growth(self, free_before, "capture");

    for (int i = 0; i < GRAPHS; i++)
        graph_instantiate(self, &graphs[i].made);
    free_before = free_device_bytes(self);
    for (int turn = 0; turn < replays; turn++) {
        replay(self, &graphs[(7 * turn + turn / GRAPHS + options.world.seed) % GRAPHS], 1);
        if (turn % 3 != 1)
            run_eagerly(self, &eager);
    }
    run_eagerly(self, &eager);
    check_no_growth(self, free_before, "replays and eager calls");
    for (int i = 0; i < GRAPHS; i++)
        graph_destroy(self, &graphs[i].made);
}

static void capturing_16384_rows_takes_no_device_memory(rank *self)
{
    share_one_output(self, 4096, 0);
}

static void graphs_that_share_an_output_replay_in_any_order(rank *self)
{
    share_one_output(self, by_effort(1, 16, 64), (int)by_effort(9, 18, 27));
}

const suite_test graphs_tests[] = {
    TEST(graphs_of_1_2_and_3_calls_replay_between_eager_calls, NEEDS_GPU),
    TEST(a_graph_of_every_kind_of_call_replays, NEEDS_GPU),
    TEST(one_rank_may_replay_what_the_others_call, NEEDS_GPU),
    TEST(capturing_16384_rows_takes_no_device_memory, NEEDS_GPU),
    TEST(graphs_that_share_an_output_replay_in_any_order, NEEDS_GPU),
    {0},
};

static void graphs_of_up_to_16384_rows_replay_in_any_order(rank *self)
{
    share_one_output(self, 4096, 12);
}

const suite_test full_graphs_tests[] = {
    TEST(graphs_of_up_to_16384_rows_replay_in_any_order, NEEDS_GPU),
    {0},
};

/* Sequence-parallel decoding: tokens are padded up to a multiple of the world size. */
static void decoding_steps_replay_from_graphs(rank *self)
{
    static const size_t tokens[] = {8, 32, 128, 1024};

    for (size_t i = 0; i < by_effort(2, 3, 4); i++) {
        size_t count = (tokens[i] + self->world_size - 1) / self->world_size * HIDDEN_SIZE;
        call calls[] = {{ALL_GATHER, count, ONEHOP_BF16}, {REDUCE_SCATTER, count, ONEHOP_BF16}};
        recording step = {calls, LENGTH(calls)};

        calls_place(self, calls, LENGTH(calls));
        capture(self, &step);
        graph_instantiate(self, &step.made);
        replay(self, &step, 1);
        replay(self, &step, 1);
        graph_destroy(self, &step.made);
    }
}

const suite_test workload_tests[] = {
    TEST(decoding_steps_replay_from_graphs, NEEDS_GPU),
    {0},
};
