#include "test/support/team.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "test/support/device.h"
#include "test/support/team_state.h"

#define DEFAULT_DEADLINE_S 300
#define TRIES_TO_BE_IN_TIME 5

/* In the ranks' processes */

static void *serve(void *argument)
{
    rank *self = argument;
    team_state *shared = self->shared;
    rank_state *mine = &shared->ranks[self->number];

    for (;;) {
        while (sem_wait(&mine->start))
            continue;
        if (!shared->body)
            break;
        shared->body(self, shared->argument);
        mine->phase = RANK_IDLE;
        sem_post(&shared->changed);
    }
    rank_disconnect(self);
    device_close(self);
    return NULL;
}

static void prepare_process(const world_spec *spec, int first)
{
    /* cmocka's handlers would jump back into a copy of the test runner. */
    static const int crashes[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS};
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++)
        signal(crashes[i], SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);

    /* Streams that share a hardware queue would put one rank's kernel behind another's. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    if (spec->hosts > 1) {
        char host[16];
        snprintf(host, sizeof host, "%d", first / (spec->ranks / spec->hosts));
        setenv("CUDASIM_HOST", host, 1);
        setenv("ONEHOP_HOST_ID", host, 1);
        setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    }
}

static _Noreturn void host_ranks(team_state *shared, int first, int count)
{
    const world_spec *spec = &shared->spec;
    rank ranks[ONEHOP_MAX_RANKS] = {0};
    pthread_t threads[ONEHOP_MAX_RANKS];

    prepare_process(spec, first);
    for (int i = 0; i < count; i++) {
        ranks[i] = (rank){first + i, spec->ranks, spec->cuda, spec->layout, .shared = shared};
        if (i > 0)
            CHECK(&ranks[i], pthread_create(&threads[i], NULL, serve, &ranks[i]) == 0);
    }
    serve(&ranks[0]);
    for (int i = 1; i < count; i++)
        pthread_join(threads[i], NULL);
    exit(0);
}

/* In the test's process */

static team_state *make_team_state(const world_spec *spec)
{
    team_state *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t between_processes;

    assert_ptr_not_equal(shared, MAP_FAILED);
    shared->spec = *spec;
    assert_int_equal(getrandom(&shared->identity, sizeof(uint64_t), 0), sizeof(uint64_t));
    sem_init(&shared->changed, true, 0);
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &between_processes, spec->ranks);
    for (int number = 0; number < spec->ranks; number++)
        sem_init(&shared->ranks[number].start, true, 0);
    return shared;
}

static void tear_down(team *ranks)
{
    const rank_state *states = ranks->shared->ranks;

    for (int number = 0; number < ONEHOP_MAX_RANKS; number++)
        if (states[number].process > 0)
            kill(states[number].process, SIGKILL);
    for (int number = 0; number < ONEHOP_MAX_RANKS; number++)
        if (states[number].process > 0)
            waitpid(states[number].process, NULL, 0);
    munmap(ranks->shared, sizeof *ranks->shared);
    ranks->shared = NULL;
}

static void start(team *ranks)
{
    const world_spec *spec = &ranks->spec;
    int per_process = spec->layout == LAYOUT_PROCESSES ? 1 : spec->ranks;

    ranks->shared = make_team_state(spec);
    fflush(NULL);
    for (int first = 0; first < spec->ranks; first += per_process) {
        pid_t process = fork();
        if (process == 0)
            host_ranks(ranks->shared, first, per_process);
        if (process < 0) {
            tear_down(ranks);
            fail_msg("no process could be started for rank %d", first);
            return;
        }
        ranks->shared->ranks[first].process = process;
    }
}

/* Turns the end of a rank's process into its phase. */
static void reap(rank_state *each, bool exit_expected)
{
    int status;

    if (!each->process || waitpid(each->process, &status, WNOHANG) <= 0)
        return;
    each->process = 0;
    if (each->phase == RANK_FAILED || each->phase == RANK_SKIPPED)
        return;
    if (each->was_killed || (exit_expected && status == 0)) {
        each->phase = RANK_IDLE;
        return;
    }
    snprintf(each->message, sizeof each->message, "its process ended with %s %d",
             WIFSIGNALED(status) ? "signal" : "exit status",
             WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
    each->phase = RANK_FAILED;
}

/* The worst phase among the first `count` ranks; RANK_RUNNING if the deadline passed. */
static rank_phase await_ranks(team_state *shared, int count)
{
    time_t end = time(NULL) + (shared->spec.deadline_s ?: DEFAULT_DEADLINE_S);

    for (;;) {
        rank_phase worst = RANK_IDLE;
        for (int number = 0; number < count; number++) {
            reap(&shared->ranks[number], !shared->body);
            rank_phase phase = shared->ranks[number].phase;
            worst = phase > worst ? phase : worst;
        }
        if (worst != RANK_RUNNING || time(NULL) > end)
            return worst;

        /* An exit posts nothing. */
        struct timespec soon;
        clock_gettime(CLOCK_REALTIME, &soon);
        soon.tv_nsec += 10000000;
        soon.tv_sec += soon.tv_nsec / 1000000000;
        soon.tv_nsec %= 1000000000;
        sem_timedwait(&shared->changed, &soon);
    }
}

static void report(const team_state *shared, rank_phase outcome)
{
    for (int number = 0; number < shared->spec.ranks; number++) {
        const rank_state *each = &shared->ranks[number];
        if (outcome == RANK_RUNNING && each->phase == RANK_RUNNING)
            print_error("rank %d: still running at the deadline\n", number);
        else if (each->phase == RANK_FAILED)
            print_error("rank %d: %s\n", number, each->message);
        else if (each->phase == RANK_SKIPPED)
            print_message("rank %d: skipped: %s\n", number, each->message);
    }
}

/* Whether the ranks were in time. */
static bool dispatch(team *ranks, rank_body *body)
{
    team_state *shared = ranks->shared;
    int count = shared->spec.ranks;
    bool intact = body;

    shared->body = body;
    for (int number = 0; number < count; number++) {
        shared->ranks[number].phase = RANK_RUNNING;
        sem_post(&shared->ranks[number].start);
    }
    /* Threads exit as one process, which the first rank stands for. */
    bool one_exit = !body && shared->spec.layout != LAYOUT_PROCESSES;
    rank_phase outcome = await_ranks(shared, one_exit ? 1 : count);
    bool was_late = atomic_exchange(&shared->was_late, false);
    report(shared, outcome);
    for (int number = 0; number < count; number++)
        intact = intact && !shared->ranks[number].was_killed;
    if (outcome != RANK_IDLE || !intact)
        tear_down(ranks);
    if (outcome == RANK_SKIPPED)
        skip();
    if (outcome != RANK_IDLE)
        fail();
    return !was_late;
}

void team_run(team *ranks, rank_body *body, const void *argument, size_t bytes)
{
    assert_in_range(bytes, 0, TEAM_ARGUMENT_BYTES);
    for (int tries = 0; tries < TRIES_TO_BE_IN_TIME; tries++) {
        if (!ranks->shared)
            start(ranks);
        if (!ranks->shared)
            return;
        if (bytes)
            memcpy(ranks->shared->argument, argument, bytes);
        if (dispatch(ranks, body))
            return;
    }
    fail_msg("some rank was late in each of %d tries", TRIES_TO_BE_IN_TIME);
}

void team_stop(team *ranks)
{
    if (ranks->shared)
        dispatch(ranks, NULL);
}

void team_run_once(world_spec spec, rank_body *body, const void *argument, size_t bytes)
{
    team ranks = {.spec = spec};

    team_run(&ranks, body, argument, bytes);
    team_stop(&ranks);
}
