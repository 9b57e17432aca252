/* What joined ranks can do, and how they learn of each other's failures. */
#include "test/unit/bootstrap_ranks.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define RECORD_BYTES 4096

static int hosts;

static void join_on_hosts(int count, int host_count)
{
    hosts = host_count;
    plan_ranks(count, hosts);
    join_ranks(count);
}

static char pattern(int rank, int round, size_t at)
{
    return (char)(rank * 37 + round * 11 + at * 7 + (at >> 8));
}

static void gather_records(test_rank *self)
{
    static const size_t sizes[] = {1, RECORD_BYTES, 0, 13};
    char mine[RECORD_BYTES];
    char *all = calloc(self->world_size, RECORD_BYTES);

    for (int round = 0; round < (self->world_size < ONEHOP_MAX_RANKS ? 4 : 1); round++) {
        size_t bytes = sizes[round];
        for (size_t at = 0; at < bytes; at++)
            mine[at] = pattern(self->rank, round, at);
        EXPECT(self, !oh_team_all_gather(self->team, mine, all, bytes));
        for (size_t at = 0; at < self->world_size * bytes; at++)
            EXPECT(self, all[at] == pattern(at / bytes, round, at % bytes));
    }
    free(all);
}

/* Rank 2 offers nothing; every other file's length tells whose it is. */
static void gather_descriptors(test_rank *self)
{
    int mine = self->rank == 2 ? -1 : memfd_create("test", MFD_CLOEXEC);
    int all[ONEHOP_MAX_RANKS];

    EXPECT(self, mine < 0 || !ftruncate(mine, 100 + self->rank));
    EXPECT(self, !oh_team_all_gather_fds(self->team, mine, all));
    for (int peer = 0; peer < self->world_size; peer++) {
        bool near = peer % hosts == self->rank % hosts;

        EXPECT(self, oh_team_same_host(self->team, peer) == near);
        EXPECT(self, oh_team_same_process(self->team, peer) == near);
        EXPECT(self, (all[peer] >= 0) == (near && peer != 2));
        if (all[peer] < 0)
            continue;
        EXPECT(self, lseek(all[peer], 0, SEEK_END) == 100 + peer);
        EXPECT(self, fcntl(all[peer], F_GETFD) == FD_CLOEXEC);
        close(all[peer]);
    }
    if (mine >= 0)
        close(mine);
}

static void gather_both(test_rank *self)
{
    gather_records(self);
    gather_descriptors(self);
    leave_rank(self);
}

static void bytes_reach_every_rank_and_descriptors_stay_within_a_host(void **state)
{
    static const int shapes[][2] = {{1, 1}, {2, 1}, {5, 1}, {2, 2}, {5, 3}, {16, 4}};

    (void)state;
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        join_on_hosts(shapes[i][0], shapes[i][1]);
        run_ranks(shapes[i][0], gather_both);
    }
}

static void the_largest_world_fits_in_one_process_under_the_usual_soft_limit(void **state)
{
    struct rlimit limit;

    (void)state;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max < 11000)
        skip();
    limit.rlim_cur = 1024;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    join_on_hosts(ONEHOP_MAX_RANKS, 1);
    run_ranks(ONEHOP_MAX_RANKS, gather_both);
}

static void agree_twice(test_rank *self)
{
    onehop_status agreed;
    onehop_status mine = ONEHOP_OK;

    if (self->rank == 1 || self->rank == 3)
        mine = oh_fail(self->rank == 1 ? ONEHOP_ERR_CUDA : ONEHOP_ERR_SYSTEM, "no %d", self->rank);
    EXPECT(self, !oh_team_agree(self->team, mine, &agreed));
    EXPECT(self, agreed == ONEHOP_ERR_CUDA && !strcmp(onehop_last_error(), "rank 1: no 1"));
    EXPECT(self, !oh_team_agree(self->team, ONEHOP_OK, &agreed) && agreed == ONEHOP_OK);
}

static void all_agree_on_the_lowest_failure_and_carry_on(void **state)
{
    (void)state;
    join_on_hosts(4, 2);
    run_ranks(4, agree_twice);
}

static void one_thread_can_arrive_for_all_ranks_many_times_before_it_waits(void **state)
{
    enum { COUNT = 3, TIMES = 2000 };

    (void)state;
    join_on_hosts(COUNT, 2);
    for (int i = 0; i < COUNT * TIMES; i++)
        assert_int_equal(oh_team_arrive(ranks[i / TIMES].team), ONEHOP_OK);
    for (int i = 0; i < COUNT * TIMES; i++)
        assert_int_equal(oh_team_wait(ranks[i / TIMES].team), ONEHOP_OK);
}

static onehop_status barrier(test_rank *self)
{
    OH_TRY(oh_team_arrive(self->team));
    return oh_team_wait(self->team);
}

static void await_change(test_rank *self, int departed)
{
    const oh_health *health = oh_team_health(self->team);

    for (int i = 0; i < 30000 && !(departed < 0 ? health->status : health->left[departed]); i++)
        usleep(1000);
}

static void assert_failed(test_rank *self, onehop_status status, int culprit, const char *text)
{
    int named;

    await_change(self, -1);
    assert_int_equal(oh_team_status(self->team, &named), status);
    assert_int_equal(named, culprit);
    assert_contains(onehop_last_error(), text);
}

static void a_wait_that_times_out_names_the_absent_rank_everywhere(void **state)
{
    (void)state;
    plan_ranks(3, 1);
    ranks[0].settings.timeout_ms = 700;
    join_ranks(3);
    assert_int_equal(oh_team_arrive(ranks[1].team), ONEHOP_OK);
    assert_int_equal(barrier(&ranks[0]), ONEHOP_ERR_TIMEOUT);
    for (int rank = 0; rank < 3; rank++)
        assert_failed(&ranks[rank], ONEHOP_ERR_TIMEOUT, 2, "rank 2 did not enter a barrier");
}

static void after_any_rank_has_left_the_rest_still_relay_errors(void **state)
{
    (void)state;
    for (int first = 0; first < 3; first++) {
        test_rank *second = &ranks[(first + 1) % 3];
        test_rank *third = &ranks[(first + 2) % 3];

        join_on_hosts(3, 2);
        leave_rank(&ranks[first]);
        await_change(third, first);
        assert_true(oh_team_health(third->team)->left[first]);
        assert_int_equal(oh_team_status(third->team, NULL), ONEHOP_OK);

        assert_int_equal(barrier(second), ONEHOP_ERR_PEER_LOST);
        assert_failed(third, ONEHOP_ERR_PEER_LOST, first, "destroyed its communicator");
        leave_rank(second);
        leave_rank(third);
    }
}

static void finish_then_abort_and_leave(test_rank *self)
{
    EXPECT(self, barrier(self) == ONEHOP_OK);
    if (self->rank == 1)
        oh_team_fail(self->team, ONEHOP_ERR_ABORTED, 1, "enough");
    EXPECT(self, barrier(self) == ONEHOP_ERR_ABORTED && !strcmp(onehop_last_error(), "enough"));
    leave_rank(self);
}

static void an_abort_spares_the_call_before_it_and_wins_over_every_departure(void **state)
{
    (void)state;
    for (int round = 0; round < 60; round++) {
        join_on_hosts(6, 1 + round % 3);
        run_ranks(6, finish_then_abort_and_leave);
    }
}

static void only_the_first_error_counts(void **state)
{
    (void)state;
    join_on_hosts(1, 1);
    oh_team_fail(ranks[0].team, ONEHOP_ERR_CUDA, -1, "first");
    assert_int_equal(oh_team_fail(ranks[0].team, ONEHOP_ERR_ABORTED, 0, "second"), ONEHOP_ERR_CUDA);
    assert_string_equal(onehop_last_error(), "first");
}

static atomic_bool has_told_status;

static void fail_rank(test_rank *self)
{
    oh_team_fail(self->team, ONEHOP_ERR_ABORTED, self->rank, "enough");
}

static void ask_status(test_rank *self)
{
    EXPECT(self, oh_team_status(ranks[0].team, NULL) == ONEHOP_ERR_ABORTED);
    has_told_status = true;
}

/* A full pipe on stderr holds the failing rank in its log, after its peer has been told. */
static void the_device_is_stopped_before_a_peer_hears_and_the_caller_hears_last(void **state)
{
    static uint32_t stop;
    char bytes[4096] = "";
    int ends[2];

    (void)state;
    join_on_hosts(2, 1);
    oh_team_add_stop_word(ranks[0].team, &stop);
    const int saved = dup(STDERR_FILENO);
    assert_int_equal(pipe(ends), 0);
    const ssize_t capacity = fcntl(ends[1], F_GETPIPE_SZ);
    for (ssize_t filled = 0; filled < capacity; filled += sizeof bytes)
        assert_int_equal(write(ends[1], bytes, sizeof bytes), sizeof bytes);
    dup2(ends[1], STDERR_FILENO);
    oh_log_set_level(OH_LOG_ERROR);

    start_rank(&ranks[0], fail_rank);
    await_change(&ranks[1], -1);
    const uint32_t stop_by_then = __atomic_load_n(&stop, __ATOMIC_SEQ_CST);
    start_rank(&ranks[1], ask_status);
    usleep(20000);
    const bool was_told_early = has_told_status;

    dup2(saved, STDERR_FILENO);
    for (ssize_t freed = 0; freed < capacity; freed += sizeof bytes)
        assert_int_equal(read(ends[0], bytes, sizeof bytes), sizeof bytes);
    finish_ranks(2);
    leave_rank(&ranks[1]);
    close(saved);
    close(ends[0]);
    close(ends[1]);
    assert_int_equal(stop_by_then, 1);
    assert_false(was_told_early);
}

static atomic_int hook_runs;
static atomic_bool kernel_failed;
static atomic_bool hook_saw_open_signal;

static void hook(void *context)
{
    sigset_t mask;

    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    if (gettid() != getpid() && !(sigismember(&mask, SIGINT) && sigismember(&mask, SIGUSR1)))
        hook_saw_open_signal = true;
    hook_runs++;
    if (kernel_failed)
        oh_team_fail(context, ONEHOP_ERR_MISMATCH, 1, "the kernel's error");
}

static void the_hook_runs_on_a_thread_that_takes_no_signal_until_it_is_removed(void **state)
{
    (void)state;
    join_on_hosts(1, 1);
    oh_team_watch(ranks[0].team, hook, ranks[0].team, 1);
    assert_true(hook_runs >= 1);
    for (int i = 0; i < 30000 && hook_runs < 5; i++)
        usleep(1000);
    oh_team_watch(ranks[0].team, NULL, NULL, 0);
    int runs = hook_runs;
    usleep(20000);
    assert_true(runs >= 5);
    assert_int_equal(hook_runs, runs);
    assert_false(hook_saw_open_signal);
}

static void the_hook_gets_its_error_in_before_a_relayed_one(void **state)
{
    (void)state;
    join_on_hosts(2, 1);
    oh_team_watch(ranks[0].team, hook, ranks[0].team, 0);
    kernel_failed = true;
    oh_team_fail(ranks[1].team, ONEHOP_ERR_ABORTED, 1, "later");
    assert_failed(&ranks[0], ONEHOP_ERR_MISMATCH, 1, "the kernel's error");
}

static void ignore(int number)
{
    (void)number;
}

static void join_and_gather_under_signals(test_rank *self)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1};
    const struct itimerspec often = {{0, 100000}, {0, 100000}};
    timer_t timer;

    event._sigev_un._tid = gettid();
    EXPECT(self, !timer_create(CLOCK_MONOTONIC, &event, &timer));
    EXPECT(self, !timer_settime(timer, 0, &often, NULL));
    if (self->rank == 0)
        for (int i = 0; i < 100; i++)
            pause();
    join_rank(self);
    EXPECT(self, self->status == ONEHOP_OK);
    if (!self->status)
        gather_both(self);
    timer_delete(timer);
}

static void signals_that_interrupt_system_calls_change_nothing(void **state)
{
    (void)state;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL);
    for (hosts = 1; hosts <= 2; hosts++) {
        plan_ranks(4, hosts);
        run_ranks(4, join_and_gather_under_signals);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RANKS_TEST(bytes_reach_every_rank_and_descriptors_stay_within_a_host),
        RANKS_TEST(the_largest_world_fits_in_one_process_under_the_usual_soft_limit),
        RANKS_TEST(all_agree_on_the_lowest_failure_and_carry_on),
        RANKS_TEST(one_thread_can_arrive_for_all_ranks_many_times_before_it_waits),
        RANKS_TEST(a_wait_that_times_out_names_the_absent_rank_everywhere),
        RANKS_TEST(after_any_rank_has_left_the_rest_still_relay_errors),
        RANKS_TEST(an_abort_spares_the_call_before_it_and_wins_over_every_departure),
        RANKS_TEST(only_the_first_error_counts),
        RANKS_TEST(the_device_is_stopped_before_a_peer_hears_and_the_caller_hears_last),
        RANKS_TEST(the_hook_runs_on_a_thread_that_takes_no_signal_until_it_is_removed),
        RANKS_TEST(the_hook_gets_its_error_in_before_a_relayed_one),
        RANKS_TEST(signals_that_interrupt_system_calls_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
