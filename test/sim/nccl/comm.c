#include "comm.h"

#include "test/sim/cudasim.h"
#include "test/sim/driver/base.h"

#include <pthread.h>
#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ncclComm) comms;

struct ncclComm *comm_create(CUdevice device, bool blocking)
{
    struct ncclComm *comm = allocate(sizeof *comm);
    comm->references = 1;
    comm->device = device;
    comm->blocking = blocking;
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&comms, comm, link);
    pthread_mutex_unlock(&lock);
    live[COMMUNICATORS]++;
    return comm;
}

struct ncclComm *comm_retain(struct ncclComm *comm)
{
    comm->references++;
    return comm;
}

void comm_release(struct ncclComm *const *comm)
{
    if (!*comm || --(*comm)->references)
        return;
    world_leave(&(*comm)->world);
    free(*comm);
}

struct ncclComm *comm_find(ncclComm_t handle)
{
    struct ncclComm *found = NULL;
    pthread_mutex_lock(&lock);
    for (struct ncclComm *each = LIST_FIRST(&comms); each; each = LIST_NEXT(each, link)) {
        if (each == handle && !each->ended)
            found = comm_retain(each);
    }
    pthread_mutex_unlock(&lock);
    if (!found)
        warn("%p is not a live communicator", (void *)handle);
    return found;
}

static bool are_siblings(const struct ncclComm *one, const struct ncclComm *other)
{
    return one == other ||
           (one->made && other->made && one->world.id.nonce == other->world.id.nonce);
}

int comm_end(struct ncclComm *comm, struct ncclComm *ended[MAX_RANKS])
{
    int count = 0;
    pthread_mutex_lock(&lock);
    bool last = !atomic_exchange(&comm->ended, true);
    live[COMMUNICATORS] -= last;
    for (struct ncclComm *each = LIST_FIRST(&comms); each; each = LIST_NEXT(each, link)) {
        if (!are_siblings(comm, each))
            continue;
        ended[count++] = each;
        last &= each->ended;
    }
    for (int i = 0; last && i < count; i++)
        LIST_REMOVE(ended[i], link);
    pthread_mutex_unlock(&lock);
    return last ? count : 0;
}

ncclResult_t comm_check_ready(struct ncclComm *comm)
{
    ncclResult_t state;
    TRY(ncclCommGetAsyncError(comm, &state));
    REQUIRE(state != ncclInProgress, InvalidArgument,
            "the communicator was used before its last call had finished");
    TRY(state);
    REQUIRE(comm->made, InvalidArgument, "the communicator's creation has not succeeded");
    return ncclSuccess;
}

ncclResult_t comm_in_context(struct ncclComm *comm, ncclResult_t (*step)(void *), void *argument)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    TRY_CUDA(cuCtxPushCurrent(comm->context));
    cuThreadExchangeStreamCaptureMode(&mode);
    ncclResult_t result = step(argument);
    cuThreadExchangeStreamCaptureMode(&mode);
    cuCtxPopCurrent(NULL);
    return result;
}

ncclResult_t current_device(CUdevice *device)
{
    CUcontext context;
    TRY_CUDA(cuInit(0));
    TRY_CUDA(cuCtxGetCurrent(&context));
    *device = 0;
    if (context)
        TRY_CUDA(cuCtxGetDevice(device));
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    ENTER();
    HOLD(comm);
    REQUIRE(asyncError, InvalidArgument, "the error's pointer is NULL");
    ncclResult_t state = comm->state;
    *asyncError = state == ncclSuccess ? comm->failure : state;
    return ncclSuccess;
}
ALIAS(ncclCommGetAsyncError);

void cudasim_nccl_raise(int error)
{
    warn("cudasim_nccl_raise has broken the network");
    pthread_mutex_lock(&lock);
    for (struct ncclComm *each = LIST_FIRST(&comms); each; each = LIST_NEXT(each, link)) {
        each->failure = error;
    }
    pthread_mutex_unlock(&lock);
}

static ncclResult_t answer(struct ncclComm *comm, int *to, const int *from)
{
    REQUIRE(to, InvalidArgument, "the answer's pointer is NULL");
    TRY(comm_check_ready(comm));
    *to = *from;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    ENTER();
    HOLD(comm);
    return answer(comm, count, &comm->world.size);
}
ALIAS(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    ENTER();
    HOLD(comm);
    return answer(comm, rank, &comm->world.rank);
}
ALIAS(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    ENTER();
    HOLD(comm);
    return answer(comm, device, &comm->device);
}
ALIAS(ncclCommCuDevice);
