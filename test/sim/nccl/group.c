#include "group.h"

#include "launch.h"
#include "test/sim/driver/base.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* So that a caller who does not wait for a non-blocking call is always too early. */
enum { NON_BLOCKING_DELAY_US = 2000 };

enum mode { UNDECIDED, BLOCKING, NON_BLOCKING };

struct group {
    struct share *shares;
    int count;
    enum mode mode;
    ncclResult_t error;
};

struct worker {
    struct group *group;
    struct share *share;
    pthread_t thread;
    ncclResult_t result;
};

static _Thread_local struct group open_group;
static _Thread_local int depth;

static enum mode mode_of(const struct ncclComm *comm)
{
    return comm->blocking ? BLOCKING : NON_BLOCKING;
}

static struct share *share_of(struct ncclComm *comm)
{
    struct group *group = &open_group;
    for (int i = 0; i < group->count; i++)
        if (group->shares[i].comm == comm)
            return &group->shares[i];
    group->shares = grow(group->shares, group->count, sizeof *group->shares);
    group->shares[group->count] = (struct share){.comm = comm_retain(comm)};
    return &group->shares[group->count++];
}

ncclResult_t group_add_job(struct ncclComm *comm, struct job job, size_t bytes, bool ending)
{
    REQUIRE(ending || open_group.mode == UNDECIDED || open_group.mode == mode_of(comm),
            InvalidArgument, "a group cannot mix blocking and non-blocking communicators");
    open_group.mode = ending ? BLOCKING : mode_of(comm);
    struct share *share = share_of(comm);
    job.arguments = bytes ? duplicate(job.arguments, bytes) : NULL;
    share->jobs = grow(share->jobs, share->job_count, sizeof *share->jobs);
    share->jobs[share->job_count++] = job;
    return ncclSuccess;
}

ncclResult_t group_add_task(struct ncclComm *comm, const struct task *task, CUstream stream)
{
    open_group.mode = mode_of(comm);
    return launch_queue(share_of(comm), task, stream);
}

/* One failure releases the rest of the group, whose peers may never come now. */
static void work(struct worker *worker)
{
    const struct share *share = worker->share;
    for (int i = 0; i < share->job_count && worker->result == ncclSuccess; i++)
        worker->result = share->jobs[i].run(share->comm, share->jobs[i].arguments);
    if (worker->result == ncclSuccess)
        worker->result = launch_connect(share);
    ncclResult_t none = ncclSuccess;
    if (worker->result == ncclSuccess ||
        !__atomic_compare_exchange_n(&worker->group->error, &none, worker->result, false,
                                     __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        return;
    for (int i = 0; i < worker->group->count; i++)
        if (&worker->group->shares[i] != share)
            worker->group->shares[i].comm->stop = true;
}

static void *work_in_thread(void *worker)
{
    enter_own_thread();
    work(worker);
    return NULL;
}

static void start_thread(pthread_t *thread, void *(*body)(void *), void *argument)
{
    if (pthread_create(thread, NULL, body, argument)) {
        say("NCCL cannot start a thread");
        abort();
    }
}

static void run_on_host(struct group *group)
{
    struct worker *workers = allocate(group->count * sizeof *workers);
    int count = 0;
    for (struct share *share = group->shares; share < group->shares + group->count; share++)
        if (share->job_count || !launch_is_connected(share))
            workers[count++] = (struct worker){.group = group, .share = share};
    if (count == 1)
        work(workers);
    for (int i = 0; count > 1 && i < count; i++)
        start_thread(&workers[i].thread, work_in_thread, &workers[i]);
    for (int i = 0; count > 1 && i < count; i++)
        pthread_join(workers[i].thread, NULL);
    free(workers);
}

static int compare_worlds(const void *left, const void *right)
{
    const struct world *a = &((const struct share *)left)->comm->world;
    const struct world *b = &((const struct share *)right)->comm->world;
    return a->id.nonce == b->id.nonce ? a->rank - b->rank : a->id.nonce < b->id.nonce ? -1 : 1;
}

/* As in NCCL, communicators launch in an order that all ranks share, not in the program's. */
static void run(struct group *group)
{
    run_on_host(group);
    qsort(group->shares, group->count, sizeof *group->shares, compare_worlds);
    for (int i = 1; i < group->count && group->error == ncclSuccess; i++)
        group->error = launch_check_siblings(&group->shares[i - 1], &group->shares[i]);
    for (int i = 0; i < group->count && group->error == ncclSuccess; i++)
        group->error = launch_share(&group->shares[i]);
}

static ncclResult_t finish(struct group *group)
{
    for (struct share *share = group->shares; share < group->shares + group->count; share++) {
        if (!share->comm->blocking || group->mode == NON_BLOCKING)
            share->comm->state = group->error;
        share->comm->groups--;
        comm_release(&share->comm);
        for (int i = 0; i < share->job_count; i++)
            free(share->jobs[i].arguments);
        free(share->jobs);
        free(share->tasks);
        free(share->streams);
    }
    free(group->shares);
    return group->error;
}

static void *run_in_background(void *group)
{
    enter_own_thread();
    usleep(NON_BLOCKING_DELAY_US);
    run(group);
    finish(group);
    free(group);
    return NULL;
}

static ncclResult_t close_group(bool launching)
{
    struct group group = open_group;
    open_group = (struct group){0};
    for (int i = 0; i < group.count; i++)
        group.shares[i].comm->groups++;
    if (!launching || group.error != ncclSuccess || !group.count)
        return finish(&group);
    if (group.mode == BLOCKING) {
        run(&group);
        return finish(&group);
    }
    for (int i = 0; i < group.count; i++)
        group.shares[i].comm->state = ncclInProgress;
    pthread_t thread;
    start_thread(&thread, run_in_background, duplicate(&group, sizeof group));
    pthread_detach(thread);
    return ncclInProgress;
}

void group_start(void)
{
    depth++;
}

bool group_is_open(void)
{
    return depth;
}

ncclResult_t group_note(ncclResult_t result)
{
    if (depth && result != ncclSuccess && result != ncclInProgress)
        open_group.error = result;
    return result;
}

ncclResult_t group_end(ncclResult_t result)
{
    group_note(result);
    return --depth ? result : close_group(true);
}

ncclResult_t group_end_quietly(ncclResult_t result)
{
    result = group_end(result);
    return result == ncclInProgress ? ncclSuccess : result;
}

ncclResult_t group_end_for(struct ncclComm *comm, ncclResult_t result)
{
    if (!comm->blocking && result != ncclSuccess)
        comm->state = result;
    result = group_end_quietly(result);
    if (!comm->blocking && result == ncclSuccess)
        TRY(ncclCommGetAsyncError(comm, &result));
    return result;
}

ncclResult_t ncclGroupStart(void)
{
    ENTER();
    group_start();
    return ncclSuccess;
}
ALIAS(ncclGroupStart);

/* A planned failure still ends the group, as a real one does. */
ncclResult_t ncclGroupEnd(void)
{
    CALL(this_call, __func__, true);
    __attribute__((cleanup(leave))) const ncclResult_t entered = enter(&this_call);
    REQUIRE(depth, InvalidUsage, "ncclGroupEnd: no group is open");
    return group_end(entered);
}
ALIAS(ncclGroupEnd);

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *simInfo)
{
    ENTER();
    REQUIRE(depth, InvalidUsage, "ncclGroupSimulateEnd: no group is open");
    if (--depth)
        return ncclSuccess;
    if (simInfo)
        simInfo->estimatedTime = 0; /* a simulated time means nothing */
    return close_group(!simInfo);
}
ALIAS(ncclGroupSimulateEnd);
