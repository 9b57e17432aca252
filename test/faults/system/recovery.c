/* Suspend and resume, with a fault at each step, and many times over. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/comm.h"
#include "test/faults/system/hooks.h"
#include "test/faults/system/setting.h"
#include "test/sim/cudasim.h"

#define ARENA_BYTES (64 << 10)
#define VICTIM 1
#define LAST_ROUND UINT64_MAX
#define MOST_TRIES 20

/* One rank, with one graph for its whole life. No barrier of the harness's is used, since the
 * victim may be a child that the harness does not know. */
typedef struct {
    rank *self;
    onehop_config config;
    call calls[2];
    void *executable;
    uint64_t *word; /* in its device's memory */
    char point[80]; /* for messages */
} life;

static void open_life(life *one)
{
    rank *self = one->self;

    one->calls[0] = (call){ALL_GATHER, 9, ONEHOP_U32, .values = VALUES_RESERVED};
    one->calls[1] = (call){ALL_REDUCE, 200, ONEHOP_F32};
    if (!self->cuda)
        self->arena = aligned_alloc(256, ARENA_BYTES);
#ifdef OH_WITH_CUDA
    else
        CHECK_CU(self, MemAlloc, (CUdeviceptr *)&self->arena, ARENA_BYTES);
#endif
    char *next = self->arena;
    for (int i = 0; i < LENGTH(one->calls); i++)
        next += call_place(self, &one->calls[i], next);
    one->word = (uint64_t *)next;
}

#ifdef OH_WITH_CUDA
static void capture(life *one)
{
    const rank *self = one->self;
    CUgraph captured;

    CHECK_CU(self, StreamBeginCapture, self->stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    for (int i = 0; i < LENGTH(one->calls); i++)
        CHECK_OK(self, call_start(self, &one->calls[i]));
    CHECK_CU(self, StreamEndCapture, self->stream, &captured);
    CHECK_CU(self, GraphInstantiateWithFlags, (CUgraphExec *)&one->executable, captured, 0);
    CHECK_CU(self, GraphDestroy, captured);
}

static void destroy_graph(life *one)
{
    if (one->executable)
        CHECK_CU(one->self, GraphExecDestroy, one->executable);
}
#else
#define capture(one) ((void)0)
#define destroy_graph(one) ((void)0)
#endif

static void start_calls(life *one, uint64_t seed)
{
    for (int i = 0; i < LENGTH(one->calls); i++) {
        one->calls[i].seed = scramble(seed) + i;
        call_fill(one->self, &one->calls[i]);
    }
    if (one->self->cuda && !one->executable)
        capture(one);
    if (one->self->cuda)
        graph_launch(one->self, &(graph){.executable = one->executable});
    for (int i = 0; !one->self->cuda && i < LENGTH(one->calls); i++)
        CHECK_OK(one->self, call_start(one->self, &one->calls[i]));
}

/* The victim says which round it is. Once that has arrived, all must be right. */
static onehop_status play_round(life *one, uint64_t *round)
{
    const rank *self = one->self;

    device_write(self, one->word, round, sizeof *round);
    onehop_broadcast(one->word, one->word, 1, ONEHOP_U64, VICTIM, self->comm, self->stream);
    device_wait(self);
    OH_TRY(onehop_comm_status(self->comm));
    OH_TRY(onehop_barrier(self->comm));
    device_read(self, round, one->word, sizeof *round);
    start_calls(one, *round);
    calls_check(self, one->calls, LENGTH(one->calls));
    return onehop_barrier(self->comm);
}

static void check_cause(const life *one, onehop_status status)
{
    const bool is_own = one->self->number == VICTIM && status < ONEHOP_ERR_TIMEOUT;

    if (status == ONEHOP_ERR_TIMEOUT ||
        (status && !is_own && !strstr(onehop_last_error(), rank_name(VICTIM))))
        rank_fail(one->self, "after %s: %s: %s", one->point, onehop_status_string(status),
                  onehop_last_error());
}

/* After a resume that has failed, a replay is still harmless. */
static void check_is_suspended(life *one)
{
    CHECK_STATUS(one->self, onehop_comm_status(one->self->comm), ONEHOP_ERR_SUSPENDED);
    if (!one->executable)
        return;
    start_calls(one, 0);
    for (int i = 0; i < LENGTH(one->calls); i++)
        call_check_failed(one->self, &one->calls[i]);
}

/* As a user's program would: joins, and tries again until a round has gone well. */
static uint64_t join_and_play(life *one, uint64_t round)
{
    rank *self = one->self;
    oh_saved_error last = {ONEHOP_OK};

    for (int tries = 0; tries < MOST_TRIES; tries++) {
        if (self->comm)
            CHECK_OK(self, onehop_comm_suspend(self->comm));
        onehop_status status = self->comm ? onehop_comm_resume(self->comm, NULL)
                                          : onehop_comm_create(&one->config, &self->comm);
        check_cause(one, status);
        last = oh_save_error(status);
        if (status && self->comm)
            check_is_suspended(one);
        if (!status)
            check_cause(one, status = play_round(one, &round));
        if (!status)
            return round;
    }
    rank_fail(self, "after %s, no new try works: %s", one->point, last.message);
}

/* Faults. Even steps are calls to the system, and odd ones calls to the driver. */

static long plan_fault(const rank *self, long step, bool kills)
{
    if (step % 2 == 0)
        return hooks_fail_any(step / 2, kills);
    __typeof__(cudasim_fail_call) *fail_call =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cudasim_fail_call");
    CHECK(self, fail_call);
    return fail_call(step / 2, kills);
}

/* Such a call cannot be made up for: what it would have freed stays, or the context stays current.
 */
static bool has_failed_to_undo(long step)
{
    static const char *const words[] = {"Free",   "Release",    "Destroy", "Unload", "Unmap",
                                        "Unbind", "Unregister", "Close",   "CtxPop", "Exchange"};
    __typeof__(cudasim_failed_call) *failed_call =
        step % 2 ? dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cudasim_failed_call") : NULL;

    for (int i = 0; failed_call && i < LENGTH(words); i++)
        if (strstr(failed_call(), words[i]))
            return true;
    return false;
}

/* Gives whether suspend and resume have that many steps. */
static bool cycle_with_fault(life *one, long step, bool kills)
{
    rank *self = one->self;
    uint64_t round = 2 * step + 1;

    snprintf(one->point, sizeof one->point, "call %ld to the %s", step / 2,
             step % 2 ? "driver" : "system");
    plan_fault(self, step, kills);
    onehop_status status = onehop_comm_suspend(self->comm) ?: onehop_comm_resume(self->comm, NULL);
    const oh_saved_error error = oh_save_error(status);
    const bool is_reached = !plan_fault(self, step % 2, false);
    check_cause(one, oh_restore_error(&error));
    CHECK(self, is_reached || !status);
    if (!status) /* The fault may have struck the watching thread, which has yet to report it. */
        oh_team_catch_up(self->comm->world.team);
    if (status || play_round(one, &round))
        join_and_play(one, round);
    return is_reached;
}

/* The quick sweeps take every step only on the CPU within a host. */
static long next_step(const trial *given, long step, bool is_reached)
{
    const bool takes_all = given->is_long || (!given->on.cuda && given->on.address == AT_A_NAME);

    if (is_reached)
        return step + 2 * (takes_all ? 1 : step % 2 ? 11 : given->on.cuda ? 71 : 7);
    return step % 2 == 0 && given->on.cuda ? 3 : 0;
}

/* A process of the victim's. It goes on until a fault kills it, or leaves it unfit for another. */
static _Noreturn void be_the_victim(life *one, const trial *given, bool kills)
{
    _Atomic long *step = &given->score->step;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    device_open(one->self, one->config.device);
    open_life(one);
    join_and_play(one, 2 * *step);
    while (*step) {
        const long now = *step;
        *step = next_step(given, now, true);
        given->score->faults++;
        if (!cycle_with_fault(one, now, kills)) {
            given->score->faults--;
            *step = next_step(given, now, false);
        } else if (has_failed_to_undo(now)) {
            raise(SIGKILL);
        }
    }
    join_and_play(one, LAST_ROUND);
    _exit(onehop_comm_destroy(one->self->comm));
}

/* This process never starts CUDA, so that its children can. */
static void replace_the_victim(life *one, const trial *given, bool kills)
{
    int status = SIGKILL;

    given->score->step = 2;
    while (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) {
        const pid_t child = fork();
        if (!child)
            be_the_victim(one, given, kills);
        CHECK(one->self, waitpid(child, &status, 0) == child);
    }
    if (status)
        rank_fail(one->self, "its process ended with status %#x before step %ld", status,
                  given->score->step);
    CHECK(one->self, given->score->faults > 1);
    printf("%d %s\n", given->score->faults, kills ? "deaths" : "calls failed");
}

static void sweep(rank *self, const trial *given, bool kills)
{
    const bool is_victim = self->number == VICTIM;

    self->cuda = given->on.cuda && !is_victim;
    life one = {self, setting_enter(self, &given->on), .point = "a fault on the victim"};
    if (is_victim) {
        self->cuda = given->on.cuda;
        if (self->cuda)
            one.config.device = given->on.hosts > 1 ? 0 : VICTIM;
        replace_the_victim(&one, given, kills);
        self->cuda = false;
        return;
    }
    open_life(&one);
    while (join_and_play(&one, 0) != LAST_ROUND)
        continue;
    destroy_graph(&one);
    CHECK_OK(self, onehop_comm_destroy(self->comm));
    self->comm = NULL;
    settled_holdings(self);
}

void die_at_each_step_of_a_resume(rank *self, const void *argument)
{
    sweep(self, argument, true);
}

void fail_each_step_of_a_resume(rank *self, const void *argument)
{
    sweep(self, argument, false);
}

/* Every fourth follows an abort. */
static void cycle(rank *self, const trial *given, void *context, int number)
{
    life *one = context;

    (void)given;
    CHECK_OK(self, onehop_comm_resume(self->comm, NULL));
    start_calls(one, number);
    calls_check(self, one->calls, LENGTH(one->calls));
    rank_meet(self);
    if (number % 4 == 3 && self->number == number / 4 % self->world_size)
        CHECK_OK(self, onehop_comm_abort(self->comm));
    CHECK_OK(self, onehop_comm_suspend(self->comm));
}

void suspend_and_resume_many_times(rank *self, const void *argument)
{
    const trial *given = argument;
    life one = {self, setting_enter(self, &given->on)};

    open_life(&one);
    CHECK_OK(self, rank_try_connect(self, &one.config));
    CHECK_OK(self, onehop_comm_suspend(self->comm));
    check_nothing_grows(self, given, cycle, &one, given->is_long || !self->cuda ? 1000 : 8);
    destroy_graph(&one);
}
