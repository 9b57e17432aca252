/* A refused call keeps its place in the sequence. If all ranks have it, the next calls are right.
 * If one has, no rank may take the next call for it: they all have the same shape, so only the
 * values would show that. */
#include "test/conformance/suite.h"

#define STEPS 4
#define BAD_STEP 1

typedef enum { EAGERLY, IN_A_GROUP, IN_A_GRAPH, IN_A_GROUP_IN_A_GRAPH } manner;

typedef struct {
    call calls[STEPS];
    int mistake;
    bool errs, retries;
} sequence;

/* One for each of the places at which the library checks a call. */
enum { NULL_BUFFER, UNKNOWN_TYPE, TOO_MANY_BYTES, OWN_ARGUMENT, MISTAKES };

static void make_bad_call(const rank *self, call one, int mistake)
{
    onehop_status status;

    if (mistake == NULL_BUFFER) {
        one.buffers[OUTPUT].present = false;
        status = call_start(self, &one);
    } else if (mistake == UNKNOWN_TYPE) {
        status = onehop_all_to_all(NULL, NULL, 0, (onehop_dtype)77, self->comm, self->stream);
    } else if (mistake == TOO_MANY_BYTES) {
        status = onehop_all_gather(NULL, NULL, SIZE_MAX, ONEHOP_F32, self->comm, self->stream);
    } else if (one.kind == BROADCAST) {
        status = onehop_broadcast(NULL, NULL, 0, ONEHOP_F32, -1, self->comm, self->stream);
    } else if (one.kind == ALL_GATHER_MANY) {
        status = onehop_all_gather_many(NULL, NULL, NULL, 0, NULL, self->comm, self->stream);
    } else if (one.kind == PARTIALS) {
        one.parts = 3;
        status = call_start(self, &one);
    } else if (one.kind == RMSNORM) {
        status = onehop_all_reduce_rmsnorm(NULL, self->comm, self->stream);
    } else {
        status = onehop_all_gather_v(NULL, NULL, NULL, ONEHOP_F32, self->comm, self->stream);
    }
    CHECK_STATUS(self, status, ONEHOP_ERR_ARGUMENT);
}

/* Every rank has a share, so that a null output is refused on any of them. */
static sequence prepare(rank *self, collective kind, int mistake, bool errs)
{
    static _Thread_local size_t counts[ONEHOP_MAX_RANKS];
    sequence steps = {.mistake = mistake, .errs = errs};

    for (int step = 0; step < STEPS; step++) {
        steps.calls[step] = call_of_turn(kind, 96, ONEHOP_F32);
        steps.calls[step].widths[0] += kind == ALL_GATHER_MANY;
        steps.calls[step].counts = counts;
    }
    for (int number = 0; number < self->world_size; number++)
        counts[number] = steps.calls[0].count;
    calls_place(self, steps.calls, STEPS);
    calls_fill(self, steps.calls, STEPS);
    return steps;
}

/* Goes on whatever the calls return, as a careless program would. */
static void make_steps(const rank *self, const sequence *steps, onehop_status *statuses)
{
    for (int step = 0; step < STEPS; step++) {
        const bool errs = step == BAD_STEP && steps->errs;
        if (errs)
            make_bad_call(self, steps->calls[step], steps->mistake);
        statuses[step] =
            errs && !steps->retries ? ONEHOP_ERR_ARGUMENT : call_start(self, &steps->calls[step]);
    }
}

/* Gives what the group's end returned. */
static onehop_status run_steps(rank *self, const sequence *steps, manner how,
                               onehop_status *statuses)
{
    const bool grouped = how == IN_A_GROUP || how == IN_A_GROUP_IN_A_GRAPH;
    onehop_status ended = ONEHOP_OK;

    if (how >= IN_A_GRAPH)
        graph_begin(self);
    if (grouped)
        CHECK_OK(self, onehop_group_start());
    make_steps(self, steps, statuses);
    if (grouped)
        ended = onehop_group_end();
    if (how >= IN_A_GRAPH) {
        graph made = graph_end(self);
        graph_instantiate(self, &made);
        graph_launch(self, &made);
        graph_destroy(self, &made);
    }
    device_wait(self);
    return ended;
}

static bool moves_no_data(const rank *self, manner how)
{
    return self->cuda && (how == IN_A_GROUP || how == IN_A_GROUP_IN_A_GRAPH);
}

static int manners(const rank *self)
{
    return self->cuda ? IN_A_GROUP_IN_A_GRAPH + 1 : IN_A_GROUP + 1;
}

/* The ranks need not make the same mistake. */
static void a_call_that_all_ranks_refuse_does_no_harm(rank *self)
{
    for (int turn = 0; turn < ALL_KINDS * (int)by_effort(1, 4, 4); turn++) {
        const manner how = (turn + turn / ALL_KINDS + options.world.seed) % manners(self);
        const sequence steps =
            prepare(self, turn % ALL_KINDS, (turn + self->number) % MISTAKES, true);
        const uint64_t before = rank_info(self).calls;
        onehop_status statuses[STEPS];

        const onehop_status ended = run_steps(self, &steps, how, statuses);
        CHECK_STATUS(self, ended, moves_no_data(self, how) ? ONEHOP_ERR_ARGUMENT : ONEHOP_OK);
        CHECK_OK(self, onehop_comm_status(self->comm));
        CHECK(self, rank_info(self).calls - before == (moves_no_data(self, how) ? 0 : STEPS - 1));
        for (int step = 0; step < STEPS; step++) {
            CHECK_STATUS(self, statuses[step], step == BAD_STEP ? ONEHOP_ERR_ARGUMENT : ONEHOP_OK);
            if (step == BAD_STEP || moves_no_data(self, how))
                call_check_untouched(self, &steps.calls[step]);
            else
                calls_check(self, &steps.calls[step], 1);
        }
    }
    calls_run(self, &(call){ALL_REDUCE, 96, ONEHOP_F32}, 1);
}

/* From the bad step on, a call returns the error, or was enqueued before that was known. */
static void fall_out_of_step(rank *self, int turn, manner how, bool retries)
{
    const int odd = turn % self->world_size;
    const bool is_odd = self->number == odd;
    onehop_status statuses[STEPS];

    connect_as_expected(self);
    sequence steps = prepare(self, turn % ALL_KINDS, turn % MISTAKES, is_odd);
    steps.retries = retries;
    const onehop_status ended = run_steps(self, &steps, how, statuses);
    if (is_odd && moves_no_data(self, how))
        CHECK_STATUS(self, ended, ONEHOP_ERR_ARGUMENT);
    for (int step = moves_no_data(self, how) ? 0 : BAD_STEP; step < STEPS; step++) {
        if (is_odd && (moves_no_data(self, how) || (step == BAD_STEP && !retries)))
            call_check_untouched(self, &steps.calls[step]);
        else if (statuses[step] || !self->cuda)
            CHECK_STATUS(self, statuses[step], ONEHOP_ERR_MISMATCH);
        else if (how != IN_A_GROUP || !ended || !call_is_untouched(self, &steps.calls[step]))
            call_check_failed(self, &steps.calls[step]);
    }
    CHECK_STATUS(self, onehop_comm_status(self->comm), ONEHOP_ERR_MISMATCH, rank_name(odd),
                 "refused");
}

static void a_call_that_one_rank_refuses_is_a_mismatch(rank *self)
{
    const int first = (int)(options.world.seed % 1000);

    for (int how = 0; how < manners(self); how++)
        for (size_t i = 0; i < by_effort(2, ALL_KINDS, 4 * ALL_KINDS); i++)
            fall_out_of_step(self, how + i ? first + 3 * how + (int)i : ALL_REDUCE, how, false);
}

/* The peers cannot tell a second try from the next call. */
static void so_is_a_second_try_on_one_rank(rank *self)
{
    for (int how = 0; how < manners(self); how++)
        fall_out_of_step(self, 1 + how, how, true);
}

static void so_are_two_refusals_against_one(rank *self)
{
    connect_as_expected(self);
    const sequence steps = prepare(self, ALL_REDUCE, NULL_BUFFER, true);
    for (int times = self->number == 1 ? 2 : 1; times > 0; times--)
        make_bad_call(self, steps.calls[0], NULL_BUFFER);
    CHECK_STATUS(self, failing_call(self, &steps.calls[1]), ONEHOP_ERR_MISMATCH, "refused");
}

/* Its buffers are not looked at, so that it is declined on every rank. */
static void a_declined_call_does_no_harm_even_in_a_group(rank *self)
{
    call calls[] = {{ALL_REDUCE, 96, ONEHOP_F32}, {ALL_GATHER, 96, ONEHOP_F32}};

    connect_to_decline(self);
    calls_place(self, calls, LENGTH(calls));
    for (int grouped = 0; grouped <= 1; grouped++) {
        calls_fill(self, calls, LENGTH(calls));
        if (grouped)
            CHECK_OK(self, onehop_group_start());
        CHECK_OK(self, call_start(self, &calls[0]));
        decline_a_call(self);
        CHECK_OK(self, call_start(self, &calls[1]));
        if (grouped)
            CHECK_OK(self, onehop_group_end());
        calls_check(self, calls, LENGTH(calls));
    }
    CHECK(self, rank_info(self).path_calls[ONEHOP_PATH_DECLINED] == 2);
}

/* The refusal comes last, and in an inner group. */
static void a_refusal_stops_every_communicator_in_its_group(rank *self)
{
    rank twin = rank_twin(self, true);

    rank_connect(&twin);
    const sequence ours = prepare(self, ALL_REDUCE, NULL_BUFFER, true);
    const sequence twins = prepare(&twin, ALL_GATHER, NULL_BUFFER, false);
    for (int null_comm = 0; null_comm <= 1; null_comm++) {
        rank bad = *self;
        bad.comm = null_comm ? NULL : self->comm;
        CHECK_OK(self, onehop_group_start());
        CHECK_OK(self, call_start(&twin, &twins.calls[0]));
        CHECK_OK(self, onehop_group_start());
        make_bad_call(&bad, ours.calls[0], NULL_BUFFER);
        CHECK_OK(self, onehop_group_end());
        CHECK_STATUS(self, onehop_group_end(), ONEHOP_ERR_ARGUMENT, "null");
        call_check_untouched(&twin, &twins.calls[0]);
        device_wait(self);
    }
    /* The next group starts afresh. */
    CHECK_OK(self, onehop_group_start());
    CHECK_OK(self, call_start(&twin, &twins.calls[0]));
    CHECK_OK(self, call_start(self, &ours.calls[0]));
    CHECK_OK(self, onehop_group_end());
    calls_check(&twin, twins.calls, 1);
    calls_check(self, ours.calls, 1);
    rank_disconnect(&twin);
    device_close(&twin);
}

#define FAILS (NEEDS_PEER | OWN_COMMUNICATOR)

const suite_test refusals_tests[] = {
    TEST(a_call_that_all_ranks_refuse_does_no_harm, 0),
    TEST(a_refusal_stops_every_communicator_in_its_group, NEEDS_GPU),
    TEST(a_declined_call_does_no_harm_even_in_a_group, NEEDS_GPU | OWN_COMMUNICATOR),
    TEST(a_call_that_one_rank_refuses_is_a_mismatch, FAILS),
    TEST(so_is_a_second_try_on_one_rank, FAILS),
    TEST(so_are_two_refusals_against_one, FAILS),
    {0},
};
