#include "launch.h"

#include "test/sim/driver/base.h"

#include <stdlib.h>

struct question {
    CUstream stream;
    cuuint64_t capture;
};

static ncclResult_t ask_for_capture(void *pointer)
{
    struct question *question = pointer;
    CUstreamCaptureStatus status;
    TRY_CUDA(cuStreamGetCaptureInfo(question->stream, &status, &question->capture, NULL, NULL, NULL,
                                    NULL));
    return ncclSuccess;
}

static ncclResult_t add_stream(struct share *share, CUstream stream)
{
    for (int i = 0; i < share->stream_count; i++)
        if (share->streams[i] == stream)
            return ncclSuccess;
    struct question question = {stream, 0};
    TRY(comm_in_context(share->comm, ask_for_capture, &question));
    REQUIRE(!share->stream_count || question.capture == share->capture, InvalidUsage,
            "a communicator's streams in one group must all be in the same capture, or in none");
    share->capture = question.capture;
    share->streams = grow(share->streams, share->stream_count, sizeof(void *));
    share->streams[share->stream_count++] = stream;
    return ncclSuccess;
}

ncclResult_t launch_queue(struct share *share, const struct task *task, CUstream stream)
{
    TRY(add_stream(share, stream));
    share->tasks = grow(share->tasks, share->task_count, sizeof *share->tasks);
    share->tasks[share->task_count++] = *task;
    return ncclSuccess;
}

static bool is_open(const struct channel *channel)
{
    return !channel || (channel->has_sender && channel->has_receiver);
}

bool launch_is_connected(const struct share *share)
{
    for (int i = 0; i < share->task_count; i++) {
        struct route route = task_route(&share->tasks[i], &share->comm->world);
        if (!is_open(route.in) || !is_open(route.out))
            return false;
    }
    return true;
}

ncclResult_t launch_connect(const struct share *share)
{
    struct world *world = &share->comm->world;
    if (!share->task_count)
        return ncclSuccess;
    for (int i = 0; i < share->task_count; i++) {
        struct route route = task_route(&share->tasks[i], world);
        if (route.in)
            route.in->has_receiver = true;
        if (route.out)
            route.out->has_sender = true;
    }
    world_wake_hosts(world);
    for (int i = 0; i < share->task_count; i++) {
        struct route route = task_route(&share->tasks[i], world);
        if (route.in && route.from != world->rank)
            TRY(world_await(world, &route.in->has_sender, &share->comm->stop));
        if (route.out && route.to != world->rank)
            TRY(world_await(world, &route.out->has_receiver, &share->comm->stop));
    }
    return ncclSuccess;
}

ncclResult_t launch_check_siblings(const struct share *one, const struct share *other)
{
    REQUIRE(one->comm->world.id.nonce != other->comm->world.id.nonce || !one->task_count ||
                !other->task_count || !one->capture == !other->capture,
            InvalidUsage, "a group must capture all of a communicator's ranks, or none");
    return ncclSuccess;
}

static ncclResult_t follow(CUstream later, CUstream earlier, CUevent scratch)
{
    TRY_CUDA(cuEventRecord(scratch, earlier));
    TRY_CUDA(cuStreamWaitEvent(later, scratch, 0));
    return ncclSuccess;
}

/* The kernel runs after all its streams and the communicator's last kernel, and they after it. */
static ncclResult_t launch(void *pointer)
{
    const struct share *share = pointer;
    struct ncclComm *comm = share->comm;
    CUstream stream = share->streams[0];
    for (int i = 1; i < share->stream_count; i++)
        TRY(follow(stream, share->streams[i], comm->scratch));
    TRY_CUDA(cuStreamWaitEvent(stream, comm->order, share->capture ? CU_EVENT_WAIT_EXTERNAL : 0));
    TRY(kernel_launch(comm, share->tasks, share->task_count, stream));
    TRY_CUDA(
        cuEventRecordWithFlags(comm->order, stream, share->capture ? CU_EVENT_RECORD_EXTERNAL : 0));
    for (int i = 1; i < share->stream_count; i++)
        TRY(follow(share->streams[i], stream, comm->scratch));
    return ncclSuccess;
}

ncclResult_t launch_share(struct share *share)
{
    if (!share->task_count)
        return ncclSuccess;
    REQUIRE(!share->comm->stop && !share->comm->ended, InternalError,
            "the communicator was ended before its kernel was launched");
    return comm_in_context(share->comm, launch, share);
}

ncclResult_t launch_now(struct ncclComm *comm, const struct task *task, CUstream stream)
{
    struct share share = {.comm = comm};
    ncclResult_t result = launch_queue(&share, task, stream);
    if (result == ncclSuccess)
        result = launch_share(&share);
    free(share.tasks);
    free(share.streams);
    return result;
}
