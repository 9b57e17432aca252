/* Calls that work on one buffer in turn, with nothing but the communicator to order them. A sum in
 * place multiplies it by the world size. One process per rank. */
#include <pthread.h>
#include <sched.h>

#include "test/dropin/app.h"

#define COUNT 64

typedef struct {
    const team *world;
    call sum;
} chain;

static chain chain_start(const team *world)
{
    chain self = {world, {.kind = ALL_REDUCE, .count = COUNT, .in_place = true}};

    call_fill(&self.sum, world->ranks, 1);
    return self;
}

static void add_by_all_reduce(const chain *self, CUstream stream)
{
    ZERO(settle(self->world, call_issue(&self->sum, self->world->ranks, stream)));
}

/* An operation that the application has made is always NCCL's. */
static void add_by_nccl(const chain *self, CUstream stream)
{
    ncclComm_t comm = self->world->ranks[0].comm;
    void *data = on_device(self->sum.recv);
    ncclRedOp_t op;

    ZERO(ncclRedOpCreatePreMulSum(&op, &(float){1}, ncclFloat, ncclScalarHostImmediate, comm));
    ZERO(settle(self->world, ncclAllReduce(data, data, COUNT, ncclFloat, op, comm, stream)));
    ZERO(ncclRedOpDestroy(op, comm));
}

static void add_in_mixed_group(const chain *self, CUstream stream)
{
    const rank *own = self->world->ranks;
    void *other = on_device(floats(1));

    ZERO(ncclGroupStart());
    ZERO(call_issue(&self->sum, own, stream));
    ZERO(ncclReduce(other, other, 1, ncclFloat, ncclSum, 0, own->comm, stream));
    ZERO(settle(self->world, ncclGroupEnd()));
}

/* For a world size that is a power of two, where nothing rounds. */
static void chain_check(const chain *self, int steps)
{
    float factor = 1;

    while (--steps)
        factor *= (float)world_size;
    for (int i = 0; i < COUNT; i++)
        CHECK(self->sum.recv[i] == factor * sum_of_values(world_size, self->sum.salt, i));
}

void streams(team *world)
{
    const rank *own = world->ranks;
    /* A non-blocking communicator launches from a thread of its own. */
    CUstream fixed[4] = {own->stream, new_stream(own), NULL,
                         is_blocking() ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY};
    chain self = chain_start(world);
    int steps = 0;

    add_by_nccl(&self, own->stream);
    for (steps++; steps < 13; steps++)
        (steps % 3 ? add_by_all_reduce : add_by_nccl)(&self, fixed[steps % 4]);
    /* A new stream may get the handle of one that was destroyed with work still in it. */
    for (; steps < 19; steps++) {
        CUstream brief = new_stream(own);
        (steps % 3 ? add_by_all_reduce : add_in_mixed_group)(&self, brief);
        ZERO(cuStreamDestroy(brief));
    }
    /* The null stream is that of the communicator's device. */
    int devices;
    ZERO(cuDeviceGetCount(&devices));
    CUcontext other = context_of((own->device + 1) % devices);
    CUcontext current;
    ZERO(cuCtxSetCurrent(other));
    add_by_all_reduce(&self, NULL);
    add_by_all_reduce(&self, own->stream);
    ZERO(cuCtxGetCurrent(&current));
    CHECK(current == other);
    ZERO(cuCtxSetCurrent(own->context));
    team_wait(world);
    chain_check(&self, steps + 2);
}

static void *keep_asking(void *comm)
{
    for (ncclResult_t state;; sched_yield()) {
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
        ZERO(ncclCommGetAsyncError(comm, &state));
        pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
        pthread_testcancel();
    }
    return NULL;
}

/* A watchdog may be the first to hear that a non-blocking call has been enqueued. */
void watched_streams(team *world)
{
    pthread_t watchdog;

    ZERO(pthread_create(&watchdog, NULL, keep_asking, world->ranks[0].comm));
    streams(world);
    ZERO(pthread_cancel(watchdog));
    ZERO(pthread_join(watchdog, NULL));
}

static void follow(CUstream later, CUstream earlier)
{
    CUevent event;

    ZERO(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    ZERO(cuEventRecord(event, earlier));
    ZERO(cuStreamWaitEvent(later, event, 0));
    ZERO(cuEventDestroy(event));
}

CUgraphExec end_capture(CUstream stream)
{
    CUgraphExec executable;
    CUgraph graph;

    ZERO(cuStreamEndCapture(stream, &graph));
    ZERO(cuGraphInstantiate(&executable, graph, 0));
    ZERO(cuGraphDestroy(graph));
    return executable;
}

/* Five steps, on two branches that the program itself does not order. */
static CUgraphExec capture_branches(const chain *self, CUstream first, CUstream second)
{
    ZERO(cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_GLOBAL));
    follow(second, first);
    add_by_all_reduce(self, first);
    add_by_all_reduce(self, second);
    add_by_nccl(self, first);
    add_in_mixed_group(self, second);
    add_by_all_reduce(self, first);
    follow(first, second);
    return end_capture(first);
}

void graphs(team *world)
{
    const rank *own = world->ranks;
    CUstream others[] = {new_stream(own), new_stream(own), new_stream(own)};
    chain self = chain_start(world);

    add_by_nccl(&self, own->stream);
    add_by_all_reduce(&self, own->stream);
    CUgraphExec five = capture_branches(&self, others[0], others[1]);
    ZERO(cuStreamBeginCapture(others[0], CU_STREAM_CAPTURE_MODE_GLOBAL));
    add_by_all_reduce(&self, others[0]);
    CUgraphExec one = end_capture(others[0]);

    for (int replay = 0; replay < 3; replay++) {
        ZERO(cuGraphLaunch(five, others[replay]));
        ZERO(cuGraphLaunch(one, others[(replay + 1) % 3]));
        add_by_all_reduce(&self, own->stream);
    }
    team_wait(world);
    chain_check(&self, 2 + 3 * 7);
    ZERO(cuGraphExecDestroy(five));
    ZERO(cuGraphExecDestroy(one));
}

/* Replays on the stream of the capture need no help to stay in order. */
void one_graph(team *world)
{
    CUstream stream = world->ranks[0].stream;
    chain self = chain_start(world);

    ZERO(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    add_by_all_reduce(&self, stream);
    CUgraphExec executable = end_capture(stream);
    for (int replay = 0; replay < 3; replay++)
        ZERO(cuGraphLaunch(executable, stream));
    team_wait(world);
    chain_check(&self, 3);
    ZERO(cuGraphExecDestroy(executable));
}

/* As when Python's collector ends a communicator. */
void end_in_capture(team *world)
{
    const rank *own = world->ranks;
    team second;

    team_make(&second);
    team_exercise(&second);
    team_exercise(world);
    chain self = chain_start(world);
    ZERO(cuStreamBeginCapture(own->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    add_by_all_reduce(&self, own->stream);
    team_end(&second);
    CUgraphExec executable = end_capture(own->stream);
    ZERO(cuGraphLaunch(executable, own->stream));
    team_wait(world);
    chain_check(&self, 1);
    ZERO(cuGraphExecDestroy(executable));
}
