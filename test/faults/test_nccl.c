/* NCCL waits for good, so every failure around a call of its own must abort it. */
#include <signal.h>
#include <stdio.h>

#include "core/comm.h"
#include "test/faults/scenario.h"
#include "test/faults/tamper.h"
#include "test/support/survivors.h"
#include "transport/nccl/state.h"

#define NCCL_SYSTEM_ERROR 2

static void prepare(rank *self, const scenario *given, call *large)
{
    onehop_config config = rank_config(self);

    config.fallback = ONEHOP_FALLBACK_NCCL;
    config.timeout_ms = ONEHOP_FOREVER;
    connect_as_expected(self, given, &config);
    *large = (call){ALL_REDUCE, 4096, ONEHOP_BF16, .values = VALUES_SMALL};
    calls_run(self, large, 1);
    calls_fill(self, large, 1);
}

static void check_failure(const rank *self, const call *one, onehop_status status, const char *says)
{
    device_wait(self);
    CHECK_STATUS(self, onehop_comm_status(self->comm), status, says);
    call_check_failed(self, one);
    CHECK_STATUS(self, call_start(self, one), status, says);
}

static void lose_a_rank(rank *self, const scenario *given)
{
    call large;

    prepare(self, given, &large);
    onehop_config next = rank_config(self);
    next.fallback = ONEHOP_FALLBACK_NCCL;
    if (self->number != 0)
        CHECK_OK(self, call_start(self, &large));
    rank_meet(self);
    if (self->number == 0)
        rank_kill(self, 0);
    device_wait(self);
    check_death_was_prompt(self);
    check_failure(self, &large, ONEHOP_ERR_PEER_LOST, "rank 0 died");
    CHECK(self, rank_info(self).failed_rank == 0);
    go_on_without(self, 0, next, large);
    CHECK(self, IN_NCCL(cudasim_nccl_live)("communicators") == 0);
    /* Nothing collective can follow a death. */
    rank_kill(self, self->number);
}

static void fail_a_replay(rank *self, const scenario *given)
{
    call large;

    prepare(self, given, &large);
    call calls[] = {large,
                    {ALL_GATHER, 4099, ONEHOP_F8E4M3, .misalign = 1},
                    {REDUCE_SCATTER, 1100, ONEHOP_F64, .in_place = true},
                    {ALL_REDUCE, 8, ONEHOP_F16}};
    calls_place(self, calls, LENGTH(calls));
    calls_fill(self, calls, LENGTH(calls));
    graph replayed = calls_capture(self, calls, LENGTH(calls));
    if (self->number != 1)
        graph_launch(self, &replayed);
    rank_meet(self);
    if (self->number == 1)
        CHECK_OK(self, onehop_comm_abort(self->comm));
    for (int i = 0; self->number != 1 && i < LENGTH(calls); i++)
        check_failure(self, &calls[i], ONEHOP_ERR_ABORTED, "rank 1 aborted");

    calls_fill(self, calls, LENGTH(calls));
    graph_launch(self, &replayed);
    for (int i = 0; i < LENGTH(calls); i++)
        check_failure(self, &calls[i], ONEHOP_ERR_ABORTED, "rank 1 aborted");
    graph_destroy(self, &replayed);
}

static void abort_while_stopping(const rank *self, int peer)
{
    CHECK(self, kill(rank_process(self, peer), SIGSTOP) == 0);
    CHECK_OK(self, onehop_comm_abort(self->comm));
    sleep_ms(400);
    CHECK(self, kill(rank_process(self, peer), SIGCONT) == 0);
}

/* An aborted kernel of NCCL's sends on what it has. The next rank in the ring, which hears of the
 * failure later, must not take that for its result. */
static void abort_in_a_ring(rank *self, const scenario *given)
{
    for (int round = 0; round < 3; round++) {
        call large = {REDUCE_SCATTER, 4096, ONEHOP_BF16, .values = VALUES_SMALL};

        connect_with_fallback(self, given);
        calls_run(self, &large, 1);
        calls_fill(self, &large, 1);
        if (self->number != round)
            CHECK_OK(self, call_start(self, &large));
        rank_meet(self);
        if (self->number == round)
            abort_while_stopping(self, (round + 2) % 3);
        else
            check_failure(self, &large, ONEHOP_ERR_ABORTED, "aborted");
    }
}

/* NCCL then launches from a thread of its own, after the call has returned. */
static void call_without_blocking(rank *self, const scenario *given)
{
    call large[] = {{ALL_REDUCE, 4096, ONEHOP_BF16, .values = VALUES_SMALL},
                    {ALL_REDUCE, 4096, ONEHOP_F32, .values = VALUES_SMALL, .misalign = 1}};

    connect_with_fallback(self, given);
    calls_run(self, large, LENGTH(large));
    CHECK(self, rank_info(self).path_calls[ONEHOP_PATH_NCCL] == LENGTH(large));
}

/* ncclCommDestroy would return the error, and leave the communicator alive. */
static void destroy_after_an_unseen_error(rank *self, const scenario *given)
{
    connect_with_fallback(self, given);
    IN_NCCL(cudasim_nccl_raise)(NCCL_SYSTEM_ERROR);
    CHECK_OK(self, onehop_comm_destroy(self->comm));
    self->comm = NULL;
    CHECK(self, IN_NCCL(cudasim_nccl_live)("communicators") == 0);
}

/* NCCL itself is well, and would give the sum of inputs that the lost call should have made. */
static void replay_after_a_lost_launch(rank *self, const scenario *given)
{
    call calls[] = {{0}, {ALL_REDUCE, 8, ONEHOP_F32}};

    prepare(self, given, &calls[0]);
    calls_place(self, calls, LENGTH(calls));
    calls_fill(self, calls, LENGTH(calls));
    graph replayed = calls_capture(self, calls, 1);
    refuse_next_launch();
    CHECK_STATUS(self, call_start(self, &calls[1]), ONEHOP_ERR_CUDA);
    allow_launches();
    graph_launch(self, &replayed);
    call_check_failed(self, &calls[0]);
    graph_destroy(self, &replayed);
}

static void leave_after_the_last_call(rank *self, const scenario *given)
{
    call large;

    prepare(self, given, &large);
    if (self->number == 1) {
        CHECK_OK(self, onehop_comm_destroy(self->comm));
        self->comm = NULL;
        return;
    }
    sleep_ms(800);
    CHECK_OK(self, onehop_comm_status(self->comm));
    CHECK_OK(self, call_start(self, &large));
    check_failure(self, &large, ONEHOP_ERR_PEER_LOST, "rank 1 destroyed");
}

/* No rank is left on its host to say how far it had come. */
static void call_after_a_lone_death(rank *self, const scenario *given)
{
    call large;

    prepare(self, given, &large);
    rank_meet(self);
    if (self->number == 0)
        rank_kill(self, 0);
    while (!((const oh_nccl *)self->comm->fallback_state)->is_cut_off[0])
        sleep_ms(10);
    CHECK_OK(self, onehop_comm_status(self->comm));
    CHECK_OK(self, call_start(self, &large));
    check_failure(self, &large, ONEHOP_ERR_PEER_LOST, "rank 0 died");
    rank_kill(self, self->number);
}

static void break_the_network(rank *self, const scenario *given)
{
    call large;

    prepare(self, given, &large);
    if (self->number == 0)
        CHECK_OK(self, call_start(self, &large));
    rank_meet(self);
    if (self->number == 1)
        IN_NCCL(cudasim_nccl_raise)(NCCL_SYSTEM_ERROR);
    else
        check_failure(self, &large, ONEHOP_ERR_NCCL, "rank 1 handed to NCCL failed");
}

static void refuse_a_call(rank *self, const scenario *given)
{
    call large;

    prepare(self, given, &large);
    if (self->number == 0)
        CHECK_OK(self, call_start(self, &large));
    rank_meet(self);
    if (self->number == 1)
        CHECK_STATUS(self, call_start(self, &large), ONEHOP_ERR_NCCL, given->call);
    check_failure(self, &large, ONEHOP_ERR_NCCL, "rank 1");
}

/* Rank 0 is then inside NCCL, which connects at the first call. */
static void abort_the_first_call(rank *self, const scenario *given)
{
    call large = {ALL_REDUCE, 4096, ONEHOP_BF16};

    connect_with_fallback(self, given);
    calls_place(self, &large, 1);
    calls_fill(self, &large, 1);
    if (self->number == 1) {
        sleep_ms(100);
        CHECK_OK(self, onehop_comm_abort(self->comm));
        return;
    }
    (void)call_start(self, &large);
    device_wait(self);
    CHECK_STATUS(self, onehop_comm_status(self->comm), ONEHOP_ERR_ABORTED, "rank 1 aborted");
}

static void outlive_the_communicator(rank *self, const scenario *given)
{
    call large;

    prepare(self, given, &large);
    graph_begin(self);
    calls_submit(self, &large, 1);
    graph kept = graph_end(self);
    rank_disconnect(self);
    graph_destroy(self, &kept);
    for (int tries = 0;
         tries < 500 && driver_holds("contexts") && IN_NCCL(cudasim_nccl_live)("communicators");
         tries++)
        sleep_ms(10);
}

/* The others' threads stay inside NCCL, waiting for rank 1, so the leak check cannot follow. */
static void refuse_to_join(rank *self, const scenario *given)
{
    connect_with_fallback(self, given);
    check_calls(self);
    rank_disconnect(self);
    rank_kill(self, self->number);
}

#define ON_ONE_HOST SMALL_LIMITS, SHARES_BY(VMM)
#define ON_TWO_HOSTS TWO_SERVERS, SHARES_BY(NONE), .hosts = 2

const scenario nccl_scenarios[] = {
    {"a death ends NCCL's call within a second, and the rest go on", lose_a_rank, 3, SMALL_LIMITS,
     WITH_MULTICAST(VMM)},
    {"a death on another host ends NCCL's call within a second, and the rest go on", lose_a_rank, 4,
     ON_TWO_HOSTS},
    {"a death alone on another host fails the next call of NCCL's", call_after_a_lone_death, 2,
     ON_TWO_HOSTS},
    {"an abort leaves NaN in this and every later replay of NCCL's call", fail_a_replay, 2,
     ON_ONE_HOST},
    {"one rank's abort of NCCL gives no other a wrong sum", abort_in_a_ring, 3, SMALL_LIMITS,
     WITH_MULTICAST(VMM)},
    {"NCCL may be set not to block", call_without_blocking, 2, "NCCL_COMM_BLOCKING=0 " ON_ONE_HOST},
    {"NCCL may be set not to block one thread's ranks", call_without_blocking, 2,
     "NCCL_COMM_BLOCKING=0 " ON_ONE_HOST, .layout = LAYOUT_ONE_THREAD},
    {"NCCL is ended even if its error comes just before", destroy_after_an_unseen_error, 2,
     ON_ONE_HOST},
    {"a refused launch leaves NaN in a replay of NCCL's call", replay_after_a_lost_launch, 2,
     ON_ONE_HOST},
    {"a rank that has left fails only a call that needs it", leave_after_the_last_call, 2,
     ON_TWO_HOSTS},
    {"NCCL's asynchronous error reaches every rank", break_the_network, 2, ON_ONE_HOST},
    {"a call that NCCL refuses on one rank fails all", refuse_a_call, 2, ON_ONE_HOST,
     .own = {[1] = "CUDASIM_FAIL=ncclAllReduce@2"}, .call = "ncclAllReduce failed"},
    {"so does a group that it will not start", refuse_a_call, 2, ON_ONE_HOST,
     .own = {[1] = "CUDASIM_FAIL=ncclGroupStart@2"}, .call = "ncclGroupStart failed"},
    {"so does a group that it will not end", refuse_a_call, 2, ON_ONE_HOST,
     .own = {[1] = "CUDASIM_FAIL=ncclGroupEnd@2"}, .call = "ncclGroupEnd failed"},
    {"an abort releases a host that is inside NCCL", abort_the_first_call, 2, ON_ONE_HOST},
    {"a graph with NCCL's call may outlive the communicator", outlive_the_communicator, 2,
     ON_ONE_HOST, .is_long = true},
    {"NCCL refusing one rank leaves all on the kernels",
     refuse_to_join,
     2,
     SMALL_LIMITS,
     {[1] = "CUDASIM_FAIL=ncclCommInitRank"},
     SHARES_BY(VMM, "rank 1: ncclCommInitRank failed")},
    {0},
};
