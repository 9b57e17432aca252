/* Every kind of wait must warn, time out, name the right rank, and see ranks in different calls.
 * Each body runs on all the back ends that it can touch. */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/comm.h"
#include "driver/nccl.h"
#include "team/state.h"
#include "test/faults/scenario.h"
#include "transport/shm/shm.h"

#define SMALL 8
#define LARGE 5000 /* for NCCL, with SMALL_LIMITS */

/* One rank's side of a call that goes the scenario's way. */
typedef struct {
    rank *self;
    const scenario *given;
    call call;
    bool is_barrier;
    graph graph;
    oh_nccl_table nccl;
    oh_nccl_comm external;
} job;

static void connect_to_nccl(job *work)
{
    const rank *self = work->self;
    union {
        oh_nccl_id id;
        uint64_t words[sizeof(oh_nccl_id) / 8];
    } shared = {.words = {0}};

    CHECK_OK(self, oh_nccl_open("", &work->nccl));
    CHECK(self, self->number || !work->nccl.GetUniqueId(&shared.id));
    for (int i = 0; i < LENGTH(shared.words); i++)
        shared.words[i] = rank_share(self, 0, shared.words[i]);
    CHECK(self,
          !work->nccl.CommInitRank(&work->external, self->world_size, shared.id, self->number));
}

static onehop_status launch(const job *work, const call *one)
{
    const rank *self = work->self;
    const onehop_status status = call_start(self, one);

    if (status != ONEHOP_ERR_UNSUPPORTED || !work->external)
        return status;
    CHECK_OK(self, onehop_external_start(self->comm, self->stream));
    CHECK(self, !work->nccl.AllReduce(call_buffer(one, INPUT), call_buffer(one, OUTPUT), one->count,
                                      one->dtype, one->op, work->external, self->stream));
    return onehop_external_end(self->comm);
}

/* Collective: readies another call. */
static void choose(job *work, size_t count)
{
    rank *self = work->self;
    call largest = {ALL_REDUCE, LARGE, ONEHOP_I32};

    calls_place(self, &largest, 1);
    work->call = (call){ALL_REDUCE, count, ONEHOP_I32, .seed = rank_next_seed(self)};
    call_place(self, &work->call, largest.memory);
    call_fill(self, &work->call);
    if (!work->given->in_graph)
        return;
    if (work->graph.captured)
        graph_destroy(self, &work->graph);
    graph_begin(self);
    CHECK_OK(self, launch(work, &work->call));
    work->graph = graph_end(self);
    graph_instantiate(self, &work->graph);
}

static onehop_status start(const job *work)
{
    if (work->is_barrier)
        return onehop_barrier(work->self->comm);
    if (!work->given->in_graph)
        return launch(work, &work->call);
    graph_launch(work->self, &work->graph);
    return ONEHOP_OK;
}

static void run(const job *work)
{
    CHECK_OK(work->self, start(work));
    if (!work->is_barrier)
        calls_check(work->self, &work->call, 1);
}

/* A first call has been made, so NCCL has connected. */
static job prepare_from(rank *self, const scenario *given, onehop_config config)
{
    const size_t count = given->way == BY_NCCL || given->way == EXTERNALLY ? LARGE : SMALL;
    job work = {self, given, .is_barrier = given->way == IN_BARRIER};

    config.timeout_ms = ONEHOP_FOREVER;
    config.fallback = given->way == EXTERNALLY ? ONEHOP_FALLBACK_DECLINE : ONEHOP_FALLBACK_NCCL;
    CHECK_OK(self, rank_try_connect(self, &config));
    if (given->way == EXTERNALLY)
        connect_to_nccl(&work);
    choose(&work, count);
    run(&work);
    choose(&work, count);
    rank_meet(self);
    return work;
}

static job prepare(rank *self, const scenario *given)
{
    return prepare_from(self, given, rank_config(self));
}

static void end(job *work)
{
    rank_meet(work->self);
    if (work->graph.captured && work->external) {
        graph_destroy(work->self, &work->graph);
        work->graph.captured = NULL;
    }
    if (work->external)
        work->nccl.CommAbort(work->external);
    if (work->graph.captured)
        graph_destroy(work->self, &work->graph);
}

static void await_log(const char *words)
{
    while (!log_says(words))
        sleep_ms(10);
}

static void check_failure(const rank *self, onehop_status status, int culprit, const char *says,
                          const char *says_too)
{
    while (onehop_comm_status(self->comm) == ONEHOP_OK)
        sleep_ms(5);
    CHECK_STATUS(self, onehop_comm_status(self->comm), status, says, says_too);
    if (rank_info(self).failed_rank != culprit)
        rank_fail(self, "rank %d is named, not %d: %s", rank_info(self).failed_rank, culprit,
                  onehop_last_error());
}

/* The lowest int32 is what a failed call must leave. */
static void check_spoiled(const job *work)
{
    int32_t *output = call_read(work->self, &work->call, OUTPUT);

    for (size_t i = 0; i < work->call.count; i++)
        CHECK(work->self, output[i] == INT32_MIN);
    free(output);
}

/* Late and stopped ranks */

static void warn_of_each_late_rank(rank *self, const scenario *given)
{
    job work = prepare(self, given);
    char words[80];

    for (int late = 2; late > 0; late--) {
        snprintf(words, sizeof words, "rank 0: a call has waited over 0.3 s for rank %d, and",
                 late);
        if (self->number == late)
            await_log(words);
        run(&work);
        choose(&work, work.call.count);
    }
    end(&work);
}

/* On a GPU the call is already waiting, and its graph was captured with no timeout. */
static void start_with_timeout(const job *work, int timeout_ms)
{
    const bool blocks = !work->self->cuda || work->is_barrier;

    if (!blocks)
        CHECK_OK(work->self, start(work));
    CHECK_OK(work->self, onehop_comm_set_timeout(work->self->comm, timeout_ms));
    if (blocks)
        CHECK(work->self, start(work) != ONEHOP_OK);
}

static void time_out_a_late_rank(rank *self, const scenario *given)
{
    job work = prepare(self, given);

    if (self->number == 0)
        (void)start(&work);
    if (self->number == 1)
        start_with_timeout(&work, 1000);
    check_failure(self, ONEHOP_ERR_TIMEOUT, 2, "within 1 s", "rank 2 is in no call");
    if (self->number != 2 && self->cuda && given->way < EXTERNALLY)
        check_spoiled(&work);
    end(&work);
}

static void stop(const rank *self, int peer)
{
    char path[64];
    char state = 0;

    CHECK(self, kill(rank_process(self, peer), SIGSTOP) == 0);
    snprintf(path, sizeof path, "/proc/%d/stat", rank_process(self, peer));
    for (; state != 'T'; sleep_ms(1)) {
        FILE *file = fopen(path, "r");
        CHECK(self, file && fscanf(file, "%*d %*s %c", &state) == 1);
        fclose(file);
    }
}

/* Rank 1 is late too, as it would be if it needed rank 2 for something else. */
static void name_a_stopped_rank(rank *self, const scenario *given)
{
    job work = prepare(self, given);

    if (self->number == 0) {
        stop(self, 2);
        start_with_timeout(&work, 2000);
        device_wait(self);
        CHECK(self, kill(rank_process(self, 2), SIGCONT) == 0);
    }
    rank_meet(self);
    check_failure(self, ONEHOP_ERR_TIMEOUT, 2, "rank 2 does not answer", "");
    end(&work);
}

static void stop_a_waiting_rank(rank *self, const scenario *given)
{
    job work = prepare(self, given);

    if (self->number == 0) {
        CHECK_OK(self, onehop_comm_set_timeout(self->comm, 2000));
    } else {
        await_log("rank 0: a call has waited over");
        stop(self, 0);
        sleep_ms(2100);
        CHECK(self, kill(rank_process(self, 0), SIGCONT) == 0);
        sleep_ms(100);
    }
    run(&work);
    end(&work);
}

/* Graphs that are replayed back to back look like this too: a call that all have made, and that
 * outlasts the timeout. */
static void pause_a_peer_of_a_busy_rank(rank *self, const scenario *given)
{
    job work = prepare(self, given);

    CHECK_OK(self, onehop_comm_set_timeout(self->comm, self->number ? ONEHOP_FOREVER : 2500));
    CHECK_STATUS(self, call_start(self, &work.call), ONEHOP_ERR_UNSUPPORTED);
    CHECK_OK(self, onehop_external_start(self->comm, self->stream));
    rank_meet(self);
    if (self->number == 0) {
        sleep_ms(2500);
        stop(self, 1);
        sleep_ms(1500);
        CHECK(self, kill(rank_process(self, 1), SIGCONT) == 0);
    }
    rank_meet(self);
    CHECK_OK(self, onehop_external_end(self->comm));
    CHECK_OK(self, onehop_comm_status(self->comm));
    end(&work);
}

static int interrupt(void *is_wanted)
{
    return *(bool *)is_wanted;
}

static void interrupt_a_wait(rank *self, const scenario *given)
{
    onehop_config config = rank_config(self);
    static bool is_wanted;

    config.wait_hook = interrupt;
    config.wait_context = &is_wanted;
    job work = prepare_from(self, given, config);
    is_wanted = true;
    if (self->number == 1) {
        check_failure(self, ONEHOP_ERR_ABORTED, 0, "rank 0 was interrupted", "");
        return;
    }
    onehop_status status = start(&work);
    if (!status) {
        status = onehop_comm_destroy(self->comm);
        self->comm = NULL;
    }
    CHECK_STATUS(self, status, ONEHOP_ERR_ABORTED, "rank 0 was interrupted");
}

/* Different calls */

/* Rank 0 is the odd one, since it would win any tie. */
static void differ_in_count(rank *self, const scenario *given, size_t odd, size_t usual)
{
    job work = prepare(self, given);
    char sides[2][64];

    choose(&work, self->number ? usual : odd);
    CHECK_OK(self, start(&work));
    snprintf(sides[0], sizeof *sides, "rank 0 called all-reduce (count %zu,", odd);
    snprintf(sides[1], sizeof *sides, "rank 1 called all-reduce (count %zu,", usual);
    check_failure(self, ONEHOP_ERR_MISMATCH, 0, sides[0], sides[1]);
    if (call_route(self, &work.call) != ONEHOP_PATH_DECLINED)
        check_spoiled(&work);
    end(&work);
}

static void differ_within_nccl(rank *self, const scenario *given)
{
    differ_in_count(self, given, LARGE - 4, LARGE);
}

static void differ_across_the_limit(rank *self, const scenario *given)
{
    differ_in_count(self, given, SMALL, LARGE);
}

/* NCCL takes some pairs of different calls, so this is only a warning until the timeout. */
static void differ_externally(rank *self, const scenario *given)
{
    job work = prepare(self, given);
    const char *both = "rank 0 called all-reduce (count 4996, int32, sum) but rank 1 called "
                       "all-reduce (count 5000, int32, sum)";

    choose(&work, self->number ? LARGE : LARGE - 4);
    CHECK_OK(self, start(&work));
    await_log(both);
    CHECK_OK(self, onehop_comm_status(self->comm));
    rank_meet(self);
    CHECK_OK(self, onehop_comm_set_timeout(self->comm, 1));
    check_failure(self, ONEHOP_ERR_MISMATCH, 0, both, "");
    /* The external call is still stuck. */
    CHECK_OK(self, onehop_comm_abort(self->comm));
    CHECK(self, onehop_comm_is_busy(self->comm));
    end(&work);
}

static void meet_a_barrier(rank *self, const scenario *given)
{
    job work = prepare(self, given);

    work.is_barrier = self->number == 0;
    (void)start(&work);
    check_failure(self, ONEHOP_ERR_MISMATCH, 0, "rank 0 called barrier",
                  "rank 1 called all-reduce");
    end(&work);
}

static void refuse(const rank *self)
{
    CHECK_STATUS(
        self,
        onehop_all_reduce(NULL, NULL, LARGE, ONEHOP_I32, ONEHOP_SUM, self->comm, self->stream),
        ONEHOP_ERR_ARGUMENT);
}

/* Rank 0 goes on to its next call, which has the shape of the one that its peers are in. */
static void refuse_on_all_and_then_on_one(rank *self, const scenario *given)
{
    job work = prepare(self, given);

    refuse(self);
    refuse(self);
    run(&work);
    if (self->number == 0)
        refuse(self);
    CHECK_OK(self, start(&work));
    check_failure(self, ONEHOP_ERR_MISMATCH, 0, "rank 0 had a call refused", "count 5000");
    check_spoiled(&work);
    end(&work);
}

/* The odd rank and one other meet first, when neither can tell which of them is odd. */
static void name_the_odd_rank(rank *self, const scenario *given)
{
    for (int odd = 0; odd < self->world_size; odd += 3) {
        job work = prepare(self, given);

        choose(&work, SMALL + (self->number == odd));
        if (self->number != odd && self->number != 1)
            sleep_ms(150);
        (void)start(&work);
        check_failure(self, ONEHOP_ERR_MISMATCH, odd, "count 8", "count 9");
    }
}

/* Departures */

static void leave(rank *self)
{
    rank_leave(self);
    fputs("a rank has left\n", stderr);
}

/* NCCL's broadcast goes down a chain, so the root ends before rank 1 has come, and rank 2 waits. */
static void outlast_the_root(rank *self, const scenario *given)
{
    call one = {BROADCAST, LARGE, ONEHOP_U8};

    prepare(self, given);
    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    if (self->number == 1) {
        await_log("a rank has left");
        sleep_ms(1200);
    }
    CHECK_OK(self, call_start(self, &one));
    calls_check(self, &one, 1);
    if (self->number == 0 && given->call) {
        fputs("a rank has left\n", stderr);
        rank_kill(self, 0);
    }
    leave(self);
    /* Nothing collective can follow a death. */
    if (given->call)
        rank_kill(self, self->number);
}

static PFN_cuLaunchKernelEx_v11060 real_launch;

static CUresult launch_and_linger(const CUlaunchConfig *config, CUfunction kernel,
                                  void **parameters, void **extra)
{
    const CUresult result = real_launch(config, kernel, parameters, extra);

    oh_cu.LaunchKernelEx = real_launch;
    await_log("a rank has left");
    sleep_ms(1500);
    return result;
}

/* Rank 1 is in the call and keeps answering, as if NCCL were slow. The root makes no destroy. */
static void outlast_a_root_that_exits(rank *self, const scenario *given)
{
    call one = {BROADCAST, LARGE, ONEHOP_U8};

    prepare(self, given);
    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    real_launch = oh_cu.LaunchKernelEx;
    if (self->number == 1)
        oh_cu.LaunchKernelEx = launch_and_linger;
    CHECK_OK(self, call_start(self, &one));
    calls_check(self, &one, 1);
    if (self->number == 0) {
        fputs("a rank has left\n", stderr);
        if (given->call)
            rank_kill(self, 0);
        rank_exit(self);
    }
    leave(self);
    rank_kill(self, self->number);
}

static char *guarded_page;

static void pause_the_hub(int number)
{
    (void)number;
    await_log("a rank has left");
    sleep_ms(1200);
    mprotect(guarded_page, 1, PROT_READ | PROT_WRITE);
}

/* The hub is paused by a fault between its answers to ranks 1 and 2. */
static void outlast_a_rank_that_the_hub_has_answered(rank *self, const scenario *given)
{
    call one = {ALL_REDUCE, LARGE, ONEHOP_I32};
    cpu_set_t one_cpu;

    CPU_ZERO(&one_cpu);
    CPU_SET(rank_share(self, 0, sched_getcpu()), &one_cpu);
    CHECK(self, sched_setaffinity(0, sizeof one_cpu, &one_cpu) == 0);
    const job work = prepare(self, given);
    const oh_shm *shm = self->comm->state;
    CHECK(self, shm->placement.hubs == 1);
    /* At an even epoch, each answer goes to the page of the rank that it is for. */
    if (shm->epoch % 2)
        run(&work);
    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    if (self->number == 0) {
        guarded_page = shm->memory + 2 * shm->region_bytes;
        sigaction(SIGSEGV, &(struct sigaction){.sa_handler = pause_the_hub}, NULL);
        CHECK(self, mprotect(guarded_page, 1, PROT_READ) == 0);
    }
    CHECK_OK(self, call_start(self, &one));
    CHECK(self, self->number == 1 || log_says("a rank has left"));
    calls_check(self, &one, 1);
    leave(self);
}

/* Failed calls */

static void hold_the_stream(rank *self, const scenario *given)
{
    onehop_config config = rank_config(self);

    config.hold_on_failure = 1;
    const job work = prepare_from(self, given, config);
    if (self->number == 2) {
        leave(self);
        return;
    }
    CHECK_OK(self, start(&work));
    check_failure(self, ONEHOP_ERR_PEER_LOST, 2, "rank 2 destroyed", "");
    for (int i = 0; i < 10; i++, sleep_ms(50))
        CHECK(self, oh_cu.StreamQuery(self->stream) == CUDA_ERROR_NOT_READY);
    if (self->number == 0)
        CHECK_OK(self, onehop_comm_abort(self->comm));
    else
        leave(self);
    check_spoiled(&work);
}

/* A stopped process's GPU runs on, but the simulator's would stop with it. So one rank stops only
 * the library's threads, by taking their lock. The other ranks abort NCCL meanwhile, and the one
 * before it in the ring sends on what it has. */
static void abort_beside_a_stopped_host(rank *self, const scenario *given)
{
    call one = {REDUCE_SCATTER, LARGE, ONEHOP_F32, .values = VALUES_SMALL};

    prepare(self, given);
    calls_run(self, &one, 1);
    calls_fill(self, &one, 1);
    pthread_mutex_t *lock = &self->comm->world.team->lock;
    if (self->number != 0)
        CHECK_OK(self, call_start(self, &one));
    if (self->number == 2)
        pthread_mutex_lock(lock);
    rank_meet(self);
    if (self->number == 0)
        CHECK_OK(self, onehop_comm_abort(self->comm));
    if (self->number == 1)
        device_wait(self);
    rank_meet(self);
    if (self->number == 2) {
        sleep_ms(500);
        pthread_mutex_unlock(lock);
    }
    device_wait(self);
    if (self->number != 0)
        call_check_failed(self, &one);
    check_failure(self, ONEHOP_ERR_ABORTED, 0, "rank 0 aborted", "");
}

/* Nobody asks for the status. Rank 1 hears of the failure too, but none of its calls is spoiled. */
static void destroy_with_an_unread_failure(rank *self, const scenario *given)
{
    const job work = prepare(self, given);

    if (self->number == 0)
        CHECK_OK(self, start(&work));
    if (self->number == 1)
        await_log("rank 1: rank 2 destroyed");
    CHECK_STATUS(self, onehop_comm_destroy(self->comm),
                 self->number ? ONEHOP_OK : ONEHOP_ERR_PEER_LOST);
    self->comm = NULL;
}

#define SETTINGS SMALL_LIMITS "ONEHOP_WARN_AFTER=300ms "
#define CPU(name, ...)                                                                             \
    {                                                                                              \
        name " on the CPU", __VA_ARGS__, SETTINGS, .on_cpu = true                                  \
    }
#define BARRIER(name, ...)                                                                         \
    {                                                                                              \
        name " in a barrier", __VA_ARGS__, SETTINGS, .on_cpu = true, .way = IN_BARRIER             \
    }
#define KERNEL(name, ...)                                                                          \
    {                                                                                              \
        name " in a kernel", __VA_ARGS__, SETTINGS                                                 \
    }
#define KERNEL_GRAPH(name, ...)                                                                    \
    {                                                                                              \
        name " in a graph's kernel", __VA_ARGS__, SETTINGS, .in_graph = true                       \
    }
#define NCCL(name, ...)                                                                            \
    {                                                                                              \
        name " in NCCL", __VA_ARGS__, SETTINGS, .way = BY_NCCL                                     \
    }
#define NCCL_GRAPH(name, ...)                                                                      \
    {                                                                                              \
        name " in a graph's call of NCCL", __VA_ARGS__, SETTINGS, .way = BY_NCCL, .in_graph = true \
    }
#define NCCL_ALONE(name, ...)                                                                      \
    {                                                                                              \
        name " with no kernels", __VA_ARGS__, TWO_SERVERS, .hosts = 2, .way = BY_NCCL              \
    }
#define EXTERNAL(name, ...)                                                                        \
    {                                                                                              \
        name " in an external call", __VA_ARGS__, SETTINGS, .way = EXTERNALLY                      \
    }

const scenario wait_scenarios[] = {
    CPU("each long wait warns and names the rank", warn_of_each_late_rank, 3),
    BARRIER("each long wait warns and names the rank", warn_of_each_late_rank, 3),
    KERNEL("each long wait warns and names the rank", warn_of_each_late_rank, 3),
    NCCL_GRAPH("each long wait warns and names the rank", warn_of_each_late_rank, 3),
    EXTERNAL("each long wait warns and names the rank", warn_of_each_late_rank, 3),

    CPU("a new timeout holds, and names the late rank", time_out_a_late_rank, 3),
    BARRIER("a new timeout holds, and names the late rank", time_out_a_late_rank, 3),
    KERNEL_GRAPH("a new timeout holds, and names the late rank", time_out_a_late_rank, 3),
    NCCL_GRAPH("a new timeout holds, and names the late rank", time_out_a_late_rank, 3),
    EXTERNAL("a new timeout holds, and names the late rank", time_out_a_late_rank, 3),

    CPU("a stopped rank is named before a late one", name_a_stopped_rank, 3),
    KERNEL("a stopped rank is named before a late one", name_a_stopped_rank, 3),
    NCCL("a stopped rank is named before a late one", name_a_stopped_rank, 3),

    CPU("stopped time does not count", stop_a_waiting_rank, 2),
    BARRIER("stopped time does not count", stop_a_waiting_rank, 2),
    KERNEL("stopped time does not count", stop_a_waiting_rank, 2),
    NCCL("stopped time does not count", stop_a_waiting_rank, 2),
    EXTERNAL("time counts only while a peer is to blame", pause_a_peer_of_a_busy_rank, 2),

    CPU("the wait hook ends a wait", interrupt_a_wait, 2),
    BARRIER("the wait hook ends a wait", interrupt_a_wait, 2),
    KERNEL("the wait hook ends a wait", interrupt_a_wait, 2),

    NCCL("calls on two sides of the limit are a mismatch", differ_across_the_limit, 3),
    NCCL_GRAPH("calls on two sides of the limit are a mismatch", differ_across_the_limit, 3),
    EXTERNAL("calls on two sides of the limit are a mismatch", differ_across_the_limit, 3),

    CPU("a barrier against an all-reduce is a mismatch", meet_a_barrier, 3),
    KERNEL("a barrier against an all-reduce is a mismatch", meet_a_barrier, 3),
    NCCL("a barrier against an all-reduce is a mismatch", meet_a_barrier, 3),

    NCCL("different counts are a mismatch", differ_within_nccl, 3),
    NCCL_GRAPH("different counts are a mismatch", differ_within_nccl, 3),
    EXTERNAL("different counts are shown", differ_externally, 3),
    NCCL("a call refused on one rank is a mismatch", refuse_on_all_and_then_on_one, 3),
    NCCL_ALONE("a call refused on one rank is a mismatch", refuse_on_all_and_then_on_one, 2),
    CPU("the odd rank is named on all", name_the_odd_rank, 4),
    KERNEL("the odd rank is named on all", name_the_odd_rank, 4),

    NCCL("a rank that has finished may leave", outlast_the_root, 3),
    NCCL("a rank that has finished may exit with no destroy", outlast_a_root_that_exits, 2),
    {"a rank that has finished may be killed while NCCL is slow", outlast_a_root_that_exits, 2,
     SETTINGS, .way = BY_NCCL, .call = "kill"},
    {"a rank that has finished may be killed on another host", outlast_a_root_that_exits, 2,
     TWO_SERVERS, .hosts = 2, .way = BY_NCCL, .call = "kill"},
    {"a rank that has finished may be killed in NCCL", outlast_the_root, 3, SETTINGS,
     .way = BY_NCCL, .call = "kill"},
    CPU("a rank that has finished may leave", outlast_a_rank_that_the_hub_has_answered, 3),

    KERNEL("a failed call holds its stream if asked", hold_the_stream, 3),
    NCCL("a failed call holds its stream if asked", hold_the_stream, 3),
    NCCL("a stopped host gets no wrong sum from an abort", abort_beside_a_stopped_host, 3),
    KERNEL("destroy reports a spoiled call and no other", destroy_with_an_unread_failure, 3),
    NCCL("destroy reports a spoiled call and no other", destroy_with_an_unread_failure, 3),
    {0},
};
