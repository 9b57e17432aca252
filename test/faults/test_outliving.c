/* What can still reach a communicator after its memory has gone: a thread, a graph, a child, or
 * a peer. */
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "test/faults/scenario.h"

/* The threads that watch the device look every 25 ms. */
#define SEVERAL_LOOKS_MS 150

/* Whatever the application makes afterwards may get the communicator's old handles and addresses.
 */
static void reset_the_device(rank *self, const scenario *given)
{
    const PFN_cuDevicePrimaryCtxReset_v11000 reset =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuDevicePrimaryCtxReset_v2");
    onehop_info info = ONEHOP_INFO_INIT;
    CUdeviceptr later = 0;

    connect_with_fallback(self, given);
    check_calls(self);
    onehop_comm *comm = self->comm;
    self->comm = NULL;
    device_close(self);
    rank_meet(self);
    CHECK(self, reset && reset(self->number) == CUDA_SUCCESS);
    sleep_ms(SEVERAL_LOOKS_MS);
    device_open(self, self->number);
    CHECK_CU(self, MemAlloc, &later, 2 << 20);
    CHECK_OK(self, onehop_comm_status(comm));
    CHECK_OK(self, onehop_comm_info(comm, &info));
    CHECK(self, !onehop_comm_is_busy(comm));
    rank_meet(self);
    CHECK_OK(self, onehop_comm_destroy(comm));
    CHECK_CU(self, MemFree, later);
    connect_with_fallback(self, given);
    check_calls(self);
}

static void replay_after(rank *self, const scenario *given, bool aborts)
{
    call calls[] = {{ALL_REDUCE, 100, ONEHOP_F32}, {ALL_REDUCE, 2000, ONEHOP_F32}};

    connect_with_fallback(self, given);
    calls_run(self, calls, 2);
    calls_fill(self, calls, 2);
    graph made = calls_capture(self, calls, 2);
    graph_launch(self, &made);
    calls_check(self, calls, 2);
    rank_meet(self);
    if (aborts)
        CHECK_OK(self, onehop_comm_abort(self->comm));
    CHECK_OK(self, onehop_comm_destroy(self->comm));
    self->comm = NULL;
    rank_meet(self);
    graph_launch(self, &made);
    call_check_failed(self, &calls[0]);
    call_check_failed(self, &calls[1]);
    graph_destroy(self, &made);
}

static void replay_after_destroy(rank *self, const scenario *given)
{
    replay_after(self, given, false);
}

static void replay_after_abort(rank *self, const scenario *given)
{
    replay_after(self, given, true);
}

static bool is_refused_in_child(onehop_comm *comm)
{
    onehop_info info = ONEHOP_INFO_INIT;
    float data[2] = {1, 2};
    const onehop_status statuses[] = {
        onehop_all_reduce(data, data, 2, ONEHOP_F32, ONEHOP_SUM, comm, NULL),
        onehop_all_reduce(NULL, NULL, 2, ONEHOP_F32, ONEHOP_SUM, comm, NULL),
        onehop_broadcast(data, data, 2, ONEHOP_F32, 0, comm, NULL),
        onehop_barrier(comm),
        onehop_external_start(comm, NULL),
        onehop_external_end(comm),
        onehop_comm_status(comm),
        onehop_comm_info(comm, &info),
        onehop_comm_set_timeout(comm, 1),
        onehop_comm_suspend(comm),
        onehop_comm_resume(comm, NULL),
        onehop_comm_abort(comm),
        onehop_comm_destroy(comm),
    };
    bool refused = strstr(onehop_last_error(), "forked") && !onehop_comm_is_busy(comm);

    for (int i = 0; i < LENGTH(statuses); i++)
        refused &= statuses[i] == ONEHOP_ERR_ARGUMENT;
    onehop_group_start();
    refused &= onehop_all_gather(data, data, 0, ONEHOP_F32, comm, NULL) == ONEHOP_ERR_ARGUMENT;
    onehop_group_end();
    return refused;
}

static void call_from_a_child(rank *self)
{
    int status = -1;

    check_calls(self);
    const pid_t child = fork();
    if (!child)
        _exit(!is_refused_in_child(self->comm));
    CHECK(self, waitpid(child, &status, 0) == child && status == 0);
    check_calls(self);
}

static void fork_a_gpu_rank(rank *self, const scenario *given)
{
    connect_with_fallback(self, given);
    call_from_a_child(self);
}

static void fork_a_cpu_rank(rank *self, const scenario *given)
{
    rank twin = rank_twin(self, false);

    (void)given;
    rank_connect(&twin);
    call_from_a_child(&twin);
    rank_disconnect(&twin);
    device_close(&twin);
}

static atomic_bool is_partitioned;

ssize_t __real_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags);

ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags)
{
    if (!is_partitioned)
        return __real_recvmsg(fd, message, flags);
    errno = ETIMEDOUT;
    return -1;
}

/* The network fails for rank 0, which keeps its buffer. Rank 1 sees a closed socket, and does not.
 */
static void destroy_after_a_partition(rank *self, const scenario *given)
{
    connect_and_call(self, given);
    rank_meet(self);
    is_partitioned = self->number == 0;
    rank_meet(self);
    CHECK(self, onehop_barrier(self->comm) || onehop_barrier(self->comm));
    CHECK_OK(self, onehop_comm_destroy(self->comm));
    CHECK(self, driver_holds("mappings") == (self->number == 0));
    rank_meet(self);
    rank_kill(self, self->number);
}

#define NEVER "ONEHOP_FALLBACK=never "

const scenario outliving_scenarios[] = {
    {"a device may be reset with multicast", reset_the_device, 3, NEVER, WITH_MULTICAST(VMM)},
    {"a device may be reset with cudaIpc", reset_the_device, 2, NEVER "ONEHOP_SHARING=ipc",
     SHARES_BY(IPC)},
    {"a device may be reset with host memory", reset_the_device, 2, NEVER "ONEHOP_SHARING=host",
     SHARES_BY(HOST)},
    {"a device may be reset with NCCL as the fallback", reset_the_device, 2, SMALL_LIMITS,
     SHARES_BY(VMM)},
    {"a replay after destroy is harmless with multicast", replay_after_destroy, 3, NEVER,
     WITH_MULTICAST(VMM)},
    {"a replay after destroy is harmless with NCCL as the fallback", replay_after_destroy, 2,
     SMALL_LIMITS, SHARES_BY(VMM)},
    {"a replay after abort is harmless with cudaIpc", replay_after_abort, 2,
     NEVER "ONEHOP_SHARING=ipc", SHARES_BY(IPC)},
    {"a replay after abort is harmless with NCCL as the fallback", replay_after_abort, 2,
     SMALL_LIMITS, SHARES_BY(VMM)},
    {"a forked child is refused its parent's GPU communicator", fork_a_gpu_rank, 2, SHARES_BY(VMM)},
    {"a forked child is refused its parent's CPU communicator", fork_a_cpu_rank, 2},
    {"a buffer outlives a peer that the network has cut off", destroy_after_a_partition, 2,
     "CUDASIM_MACHINE=nvl16", SHARES_BY(FABRIC), .hosts = 2},
    {0},
};
