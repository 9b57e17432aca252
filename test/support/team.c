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

#include "test/support/board.h"
#include "test/support/device.h"

#define DEFAULT_DEADLINE_S 300
#define TRIES_TO_BE_IN_TIME 5

/* In the ranks' processes */

static void *serve(void *argument)
{
    rank *self = argument;
    board *shared = self->board;
    seat *mine = &shared->seats[self->number];

    for (;;) {
        while (sem_wait(&mine->start))
            continue;
        if (!shared->body)
            break;
        shared->body(self, shared->argument);
        mine->state = SEAT_IDLE;
        sem_post(&shared->news);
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

static _Noreturn void host_ranks(board *shared, int first, int count)
{
    const world_spec *spec = &shared->spec;
    rank ranks[ONEHOP_MAX_RANKS] = {0};
    pthread_t threads[ONEHOP_MAX_RANKS];

    prepare_process(spec, first);
    for (int i = 0; i < count; i++) {
        ranks[i] = (rank){first + i, spec->ranks, spec->cuda, spec->layout, .board = shared};
        if (i > 0)
            CHECK(&ranks[i], pthread_create(&threads[i], NULL, serve, &ranks[i]) == 0);
    }
    serve(&ranks[0]);
    for (int i = 1; i < count; i++)
        pthread_join(threads[i], NULL);
    exit(0);
}

/* In the test's process */

static board *make_board(const world_spec *spec)
{
    board *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t between_processes;

    assert_ptr_not_equal(shared, MAP_FAILED);
    shared->spec = *spec;
    assert_int_equal(getrandom(&shared->identity, sizeof(uint64_t), 0), sizeof(uint64_t));
    sem_init(&shared->news, true, 0);
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &between_processes, spec->ranks);
    for (int number = 0; number < spec->ranks; number++)
        sem_init(&shared->seats[number].start, true, 0);
    return shared;
}

static void tear_down(team *ranks)
{
    seat *seats = ranks->board->seats;

    for (int number = 0; number < ONEHOP_MAX_RANKS; number++)
        if (seats[number].process > 0)
            kill(seats[number].process, SIGKILL);
    for (int number = 0; number < ONEHOP_MAX_RANKS; number++)
        if (seats[number].process > 0)
            waitpid(seats[number].process, NULL, 0);
    munmap(ranks->board, sizeof *ranks->board);
    ranks->board = NULL;
}

static void start(team *ranks)
{
    const world_spec *spec = &ranks->spec;
    int per_process = spec->layout == LAYOUT_PROCESSES ? 1 : spec->ranks;

    ranks->board = make_board(spec);
    fflush(NULL);
    for (int first = 0; first < spec->ranks; first += per_process) {
        pid_t process = fork();
        if (process == 0)
            host_ranks(ranks->board, first, per_process);
        if (process < 0) {
            tear_down(ranks);
            fail_msg("no process could be started for rank %d", first);
            return;
        }
        ranks->board->seats[first].process = process;
    }
}

/* Turns the end of a seat's process into the seat's state. */
static void reap(seat *place, bool exit_expected)
{
    int status;

    if (!place->process || waitpid(place->process, &status, WNOHANG) <= 0)
        return;
    place->process = 0;
    if (place->state == SEAT_FAILED || place->state == SEAT_SKIPPED)
        return;
    if (place->doomed || (exit_expected && status == 0)) {
        place->state = SEAT_IDLE;
        return;
    }
    snprintf(place->message, sizeof place->message, "its process ended with %s %d",
             WIFSIGNALED(status) ? "signal" : "exit status",
             WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
    place->state = SEAT_FAILED;
}

/* The gravest state among the first `count` seats; SEAT_RUNNING if the deadline passed. */
static seat_state await_seats(board *shared, int count)
{
    time_t end = time(NULL) + (shared->spec.deadline_s ?: DEFAULT_DEADLINE_S);

    for (;;) {
        seat_state gravest = SEAT_IDLE;
        for (int number = 0; number < count; number++) {
            reap(&shared->seats[number], !shared->body);
            seat_state state = shared->seats[number].state;
            gravest = state > gravest ? state : gravest;
        }
        if (gravest != SEAT_RUNNING || time(NULL) > end)
            return gravest;

        /* An exit posts no news. */
        struct timespec soon;
        clock_gettime(CLOCK_REALTIME, &soon);
        soon.tv_nsec += 10000000;
        soon.tv_sec += soon.tv_nsec / 1000000000;
        soon.tv_nsec %= 1000000000;
        sem_timedwait(&shared->news, &soon);
    }
}

static void report(const board *shared, seat_state outcome)
{
    for (int number = 0; number < shared->spec.ranks; number++) {
        const seat *place = &shared->seats[number];
        if (outcome == SEAT_RUNNING && place->state == SEAT_RUNNING)
            print_error("rank %d: still running at the deadline\n", number);
        else if (place->state == SEAT_FAILED)
            print_error("rank %d: %s\n", number, place->message);
        else if (place->state == SEAT_SKIPPED)
            print_message("rank %d: skipped: %s\n", number, place->message);
    }
}

/* Whether the ranks were in time. */
static bool dispatch(team *ranks, rank_body *body)
{
    board *shared = ranks->board;
    int count = shared->spec.ranks;
    bool intact = body;

    shared->body = body;
    for (int number = 0; number < count; number++) {
        shared->seats[number].state = SEAT_RUNNING;
        sem_post(&shared->seats[number].start);
    }
    /* Threads exit as one process, which the first seat stands for. */
    bool one_exit = !body && shared->spec.layout != LAYOUT_PROCESSES;
    seat_state outcome = await_seats(shared, one_exit ? 1 : count);
    bool was_late = atomic_exchange(&shared->was_late, false);
    report(shared, outcome);
    for (int number = 0; number < count; number++)
        intact = intact && !shared->seats[number].doomed;
    if (outcome != SEAT_IDLE || !intact)
        tear_down(ranks);
    if (outcome == SEAT_SKIPPED)
        skip();
    if (outcome != SEAT_IDLE)
        fail();
    return !was_late;
}

void team_run(team *ranks, rank_body *body, const void *argument, size_t bytes)
{
    assert_in_range(bytes, 0, TEAM_ARGUMENT_BYTES);
    for (int tries = 0; tries < TRIES_TO_BE_IN_TIME; tries++) {
        if (!ranks->board)
            start(ranks);
        if (!ranks->board)
            return;
        if (bytes)
            memcpy(ranks->board->argument, argument, bytes);
        if (dispatch(ranks, body))
            return;
    }
    fail_msg("some rank was late in each of %d tries", TRIES_TO_BE_IN_TIME);
}

void team_stop(team *ranks)
{
    if (ranks->board)
        dispatch(ranks, NULL);
}

void team_run_once(world_spec spec, rank_body *body, const void *argument, size_t bytes)
{
    team ranks = {.spec = spec};

    team_run(&ranks, body, argument, bytes);
    team_stop(&ranks);
}
