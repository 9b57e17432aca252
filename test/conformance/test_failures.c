/* A rank that dies, leaves, never comes or is slow. It is the last one, unless a test says so.
 *
 * Nothing here is timed: a death that goes unnoticed shows as a timeout in place of a lost peer. */
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "test/conformance/suite.h"

/* Long enough for the others to be waiting, as a rule; the outcome is the same if they are not. */
#define SETTLE_MS 50
#define SHORT_TIMEOUT_MS 400

static int last_rank(const rank *self)
{
    return self->world_size - 1;
}

static call prepared_call(rank *self)
{
    call one = {ALL_REDUCE, 3000, ONEHOP_BF16};

    calls_run(self, &one, 1);
    calls_fill(self, &one, 1);
    return one;
}

static void check_blames(const rank *self, onehop_status actual, onehop_status expected, int blamed)
{
    CHECK_STATUS(self, actual, expected, rank_name(blamed));
    CHECK_STATUS(self, onehop_comm_status(self->comm), expected, rank_name(blamed));
    CHECK(self, rank_info(self).failed_rank == blamed);
}

/* Another thread's action, after a delay. */
typedef struct {
    const rank *self;
    int delay_ms;
    void (*action)(const rank *self);
    pthread_t thread;
} later;

static void *act_later(void *argument)
{
    const later *plan = argument;

    sleep_ms(plan->delay_ms);
    plan->action(plan->self);
    return NULL;
}

static void start_later(later *plan)
{
    CHECK(plan->self, pthread_create(&plan->thread, NULL, act_later, plan) == 0);
}

static void connect_with_short_timeout(rank *self)
{
    onehop_config config = rank_config(self);

    config.join_timeout_ms = config.timeout_ms;
    config.timeout_ms = SHORT_TIMEOUT_MS;
    CHECK_OK(self, rank_try_connect(self, &config));
}

static void a_rank_that_never_joins_is_named_at_the_timeout(rank *self)
{
    const int absentees[] = {last_rank(self), 0};

    for (int i = 0; i < (int)by_effort(1, 2, 2); i++) {
        onehop_config config = rank_config(self);
        config.timeout_ms = 3 * SHORT_TIMEOUT_MS;
        rank_meet(self);
        if (self->number != absentees[i])
            CHECK_STATUS(self, onehop_comm_create(&config, &self->comm), ONEHOP_ERR_TIMEOUT,
                         rank_name(absentees[i]));
    }
}

static void a_rank_that_skips_a_call_is_named_at_the_timeout(rank *self)
{
    call one = {ALL_GATHER, 3000, ONEHOP_F32};

    connect_with_short_timeout(self);
    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    check_blames(
        self, self->number == last_rank(self) ? rank_await_failure(self) : failing_call(self, &one),
        ONEHOP_ERR_TIMEOUT, last_rank(self));
}

static void resume_last_rank(const rank *self)
{
    CHECK(self, kill(rank_process(self, last_rank(self)), SIGCONT) == 0);
}

static void a_paused_rank_only_delays_the_job(rank *self)
{
    later resume = {self, (int)by_effort(200, 500, 5000), resume_last_rank};
    bool stops = self->layout == LAYOUT_PROCESSES;
    call calls[8];

    for (int i = 0; i < LENGTH(calls); i++)
        calls[i] = call_of_turn(i, 2000, ONEHOP_BF16);
    if (!stops && self->number == last_rank(self))
        calls[4].delay_ms = resume.delay_ms;
    calls_place(self, calls, LENGTH(calls));
    calls_fill(self, calls, LENGTH(calls));
    calls_submit(self, calls, 4);
    if (stops && self->number == 0) {
        CHECK(self, kill(rank_process(self, last_rank(self)), SIGSTOP) == 0);
        start_later(&resume);
    }
    calls_submit(self, calls + 4, 4);
    calls_check(self, calls, LENGTH(calls));
    if (stops && self->number == 0)
        pthread_join(resume.thread, NULL);
}

static void abort_communicator(const rank *self)
{
    CHECK_OK(self, onehop_comm_abort(self->comm));
}

static void an_abort_from_another_thread_releases_every_wait(rank *self)
{
    later abort = {self, SETTLE_MS, abort_communicator};

    connect_as_expected(self);
    call one = prepared_call(self);
    if (self->number == 0)
        start_later(&abort);
    check_blames(
        self, self->number == last_rank(self) ? rank_await_failure(self) : failing_call(self, &one),
        ONEHOP_ERR_ABORTED, 0);
    if (self->number == 0)
        pthread_join(abort.thread, NULL);
}

/* The peers stand at the harness's barrier throughout. */
static void abort_and_destroy_need_no_peer(rank *self)
{
    connect_as_expected(self);
    call one = prepared_call(self);
    if (self->number == 0) {
        if (self->cuda)
            CHECK_OK(self, call_start(self, &one));
        abort_communicator(self);
        rank_leave(self);
        if (self->cuda)
            call_check_failed(self, &one);
    }
    rank_meet(self);
    if (self->number != 0)
        check_blames(self, rank_await_failure(self), ONEHOP_ERR_ABORTED, 0);
}

static void a_rank_that_leaves_fails_only_the_calls_that_it_missed(rank *self)
{
    connect_as_expected(self);
    call one = prepared_call(self);
    calls_submit(self, &one, 1);
    if (self->number == last_rank(self)) {
        device_wait(self);
        rank_leave(self);
    } else {
        sleep_ms(SETTLE_MS);
        calls_check(self, &one, 1);
    }
    rank_meet(self);
    if (self->comm)
        check_blames(self, failing_call(self, &one), ONEHOP_ERR_PEER_LOST, last_rank(self));
}

static void a_barrier_names_a_rank_that_has_left(rank *self)
{
    connect_as_expected(self);
    if (self->number == last_rank(self))
        rank_leave(self);
    else
        check_blames(self, onehop_barrier(self->comm), ONEHOP_ERR_PEER_LOST, last_rank(self));
}

static void die(const rank *self)
{
    rank_kill(self, self->number);
}

/* The victim is rank 0, whom the others joined. */
static void a_rank_killed_amid_calls_is_named(rank *self)
{
    later death = {self, SETTLE_MS, die};
    onehop_status status;

    connect_as_expected(self);
    call one = {ALL_REDUCE, bytes_for_rounds(self, 2) / 4, ONEHOP_F32};
    calls_run(self, &one, 1);
    rank_meet(self);
    if (self->number == 0)
        start_later(&death);
    while ((status = call_start(self, &one)) == ONEHOP_OK)
        device_wait(self);
    check_blames(self, status, ONEHOP_ERR_PEER_LOST, 0);
    rank_leave(self);
}

/* The child holds copies of the dead rank's sockets until rank 0's process is gone. */
static void a_killed_rank_is_named_though_its_child_lives(rank *self)
{
    connect_as_expected(self);
    call one = prepared_call(self);
    if (self->number == last_rank(self)) {
        pid_t survivor = rank_process(self, 0);
        pid_t child = fork();
        CHECK(self, child >= 0);
        if (child == 0) {
            while (kill(survivor, 0) == 0)
                sleep_ms(10);
            _exit(0);
        }
        sleep_ms(SETTLE_MS);
        die(self);
    }
    check_blames(self, failing_call(self, &one), ONEHOP_ERR_PEER_LOST, last_rank(self));
    rank_leave(self);
}

#define FAILS (NEEDS_PEER | OWN_COMMUNICATOR)

const suite_test failures_tests[] = {
    TEST(a_paused_rank_only_delays_the_job, NEEDS_PEER),
    TEST(a_rank_that_never_joins_is_named_at_the_timeout, FAILS | NEEDS_OWN_CREATE),
    TEST(a_rank_that_skips_a_call_is_named_at_the_timeout, FAILS),
    TEST(an_abort_from_another_thread_releases_every_wait, FAILS),
    TEST(abort_and_destroy_need_no_peer, FAILS),
    TEST(a_rank_that_leaves_fails_only_the_calls_that_it_missed, FAILS),
    TEST(a_barrier_names_a_rank_that_has_left, FAILS),
    TEST(a_rank_killed_amid_calls_is_named, FAILS | NEEDS_PROCESSES),
    TEST(a_killed_rank_is_named_though_its_child_lives, FAILS | NEEDS_PROCESSES),
    {0},
};
