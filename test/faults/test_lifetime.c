/* What creating and destroying take, give back and leave alone. */
#include <pthread.h>
#include <string.h>

#include "test/faults/scenario.h"

#define MIB ((size_t)1 << 20)

static size_t free_bytes(const rank *self)
{
    size_t available = 0;
    size_t total = 0;

    CHECK_CU(self, MemGetInfo, &available, &total);
    return available;
}

static void weigh_the_communicator(rank *self, const scenario *given)
{
    onehop_config config = rank_config(self);
    size_t before = free_bytes(self);

    config.max_buffer_bytes = 0;
    connect_as_expected(self, given, &config);
    /* The buffer, and the kernels' table. */
    CHECK(self, before - free_bytes(self) > 32 * MIB && before - free_bytes(self) <= 34 * MIB);
    CHECK(self, rank_info(self).buffer_bytes == 32 * MIB);
    check_calls(self);
}

/* Ranks leave one by one, and those that stay push into the buffers of those that have left. */
static void leave_in_turn(rank *self, const scenario *given, int first, int step)
{
    call one = {ALL_REDUCE, 100, ONEHOP_F32};

    connect_and_call(self, given);
    calls_run(self, &one, 1);
    calls_fill(self, &one, 1);
    for (int turn = 0; turn < self->world_size; turn++) {
        if (self->number == (first + turn * step) % self->world_size) {
            if (turn == 1) {
                CHECK_OK(self, call_start(self, &one));
                call_check_failed(self, &one);
                CHECK_STATUS(self, onehop_comm_status(self->comm), ONEHOP_ERR_PEER_LOST);
            }
            rank_leave(self);
        }
        rank_meet(self);
    }
}

static void leave_in_every_order_of_three(rank *self, const scenario *given)
{
    bool defers = given->expected.sharing == ONEHOP_SHARING_IPC || given->expected.multicast;

    device_open(self, self->number);
    device_reserve(self, 0);
    size_t before = free_bytes(self);
    for (int order = 0; order < 6; order++) {
        leave_in_turn(self, given, order % 3, 1 + order / 3);
        CHECK(self, defers || free_bytes(self) == before);
    }
}

static void check_context(const rank *self, CUcontext expected)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    CUcontext current = NULL;

    CHECK_CU(self, CtxGetCurrent, &current);
    CHECK(self, current == expected);
    CHECK_CU(self, ThreadExchangeStreamCaptureMode, &mode);
    CHECK(self, mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

static void live_in_another_context(rank *self, const scenario *given)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    onehop_config config = rank_config(self);
    call one = {ALL_REDUCE, 100, ONEHOP_F32};
    const int other_device = 7;
    CUcontext other = NULL;

    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    CHECK_CU(self, ThreadExchangeStreamCaptureMode, &mode);
    CHECK_CU(self, DevicePrimaryCtxRetain, &other, other_device);
    CHECK_CU(self, CtxPushCurrent, other);
    connect_as_expected(self, given, &config);
    check_context(self, other);
    if (self->comm)
        calls_submit(self, &one, 1);
    check_context(self, other);
    rank_leave(self);
    check_context(self, other);
    CHECK_CU(self, CtxPopCurrent, &other);
    CHECK_CU(self, DevicePrimaryCtxRelease, other_device);
}

typedef struct {
    rank twin;
    const scenario *given;
    onehop_config config;
} twin_job;

static void *create_twin(void *argument)
{
    twin_job *job = argument;

    connect_as_expected(&job->twin, job->given, &job->config);
    return NULL;
}

static void *destroy_twin(void *argument)
{
    rank_leave(&((twin_job *)argument)->twin);
    return NULL;
}

static void on_another_thread(void *(*action)(void *), twin_job *job)
{
    pthread_t thread;

    CHECK(&job->twin, pthread_create(&thread, NULL, action, job) == 0);
    pthread_join(thread, NULL);
}

static void capture_around(rank *self, void *(*action)(void *), twin_job *job)
{
    call calls[] = {{ALL_REDUCE, 100, ONEHOP_F32}, {ALL_GATHER, 100, ONEHOP_F32}};

    calls_place(self, calls, 2);
    calls_fill(self, calls, 2);
    graph_begin(self);
    calls_submit(self, &calls[0], 1);
    on_another_thread(action, job);
    calls_submit(self, &calls[1], 1);
    graph made = graph_end(self);
    graph_instantiate(self, &made);
    graph_launch(self, &made);
    calls_check(self, calls, 2);
    graph_destroy(self, &made);
}

static void create_during_a_capture(rank *self, const scenario *given)
{
    twin_job job = {rank_twin(self, true), given, bare_config(self, self->number)};

    /* A name from rank_config lasts only until the next. */
    job.config.address = strdupa(job.config.address);
    connect_and_call(self, given);
    capture_around(self, create_twin, &job);
    device_open(&job.twin, self->number);
    check_calls(&job.twin);
    rank_disconnect(&job.twin);
    device_close(&job.twin);
}

static void destroy_during_a_capture_elsewhere(rank *self, const scenario *given)
{
    twin_job job = {rank_twin(self, true), given, bare_config(self, self->number + 4)};

    create_twin(&job);
    connect_and_call(self, given);
    capture_around(self, destroy_twin, &job);
}

/* CUDA refuses to wait for a device that has a capture, and spoils the capture. */
static void destroy_during_a_capture_here(rank *self, const scenario *given)
{
    twin_job job = {rank_twin(self, true), given};
    call one = {ALL_REDUCE, 100, ONEHOP_F32};
    CUgraph captured = NULL;

    connect_and_call(self, given);
    connect_and_call(&job.twin, given);
    calls_place(&job.twin, &one, 1);
    calls_fill(&job.twin, &one, 1);
    graph_begin(self);
    calls_submit(&job.twin, &one, 1);
    on_another_thread(destroy_twin, &job);
    if (oh_cu.StreamEndCapture(self->stream, &captured) == CUDA_SUCCESS)
        CHECK_CU(self, GraphDestroy, captured);
    /* calls_check asks a communicator for its health. */
    job.twin.comm = self->comm;
    calls_check(&job.twin, &one, 1);
    device_close(&job.twin);
}

#define ONLY_IPC "ONEHOP_SHARING=ipc"
#define ONLY_HOST "ONEHOP_SHARING=host"

const scenario lifetime_scenarios[] = {
    {"eight ranks take 32 MiB each with multicast", weigh_the_communicator, 8, WITH_MULTICAST(VMM)},
    {"eight ranks take 32 MiB each with cudaIpc", weigh_the_communicator, 8, ONLY_IPC,
     SHARES_BY(IPC), .is_long = true},
    {"ranks may leave in any order with multicast", leave_in_every_order_of_three, 3,
     WITH_MULTICAST(VMM)},
    {"ranks may leave in any order with cudaIpc", leave_in_every_order_of_three, 3, ONLY_IPC,
     SHARES_BY(IPC)},
    {"ranks may leave in any order with plain pointers", leave_in_every_order_of_three, 3, ONLY_IPC,
     SHARES_BY(IPC), .layout = LAYOUT_THREADS},
    {"ranks may leave in any order with host memory", leave_in_every_order_of_three, 3, ONLY_HOST,
     SHARES_BY(HOST)},
    {"the thread's context is left alone", live_in_another_context, 2, ONLY_IPC, SHARES_BY(IPC)},
    {"the thread's context is left alone by a failed creation", live_in_another_context, 2,
     .own = {[1] = "CUDASIM_FAIL=cuModuleLoadData"}, FAILS_WITH(CUDA, "cuModuleLoadData")},
    {"creating spoils no other thread's capture with multicast", create_during_a_capture, 3,
     WITH_MULTICAST(VMM)},
    {"creating spoils no other thread's capture with cudaIpc", create_during_a_capture, 2, ONLY_IPC,
     SHARES_BY(IPC)},
    {"creating spoils no other thread's capture with host memory", create_during_a_capture, 2,
     ONLY_HOST, SHARES_BY(HOST)},
    {"destroying spoils no capture on another device", destroy_during_a_capture_elsewhere, 2,
     ONLY_IPC, SHARES_BY(IPC)},
    {"destroying waits for its calls even if the device has a capture",
     destroy_during_a_capture_here, 2, SHARES_BY(VMM)},
    {0},
};
