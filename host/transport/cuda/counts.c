/* The kernels' own words in device memory, where they cost a call nothing: their counts, which take
 * in a graph's replays and are copied out on request, and the flag that says that they have failed.
 */
#include "transport/cuda/state.h"

#include <unistd.h>

#include "base/deadline.h"

/* Streams share hardware queues, so a copy can be stuck behind a kernel that waits for a peer.
 * The limit is long enough that a busy host is not taken for that. */
#define PATIENCE_NS INT64_C(3000000000)
#define POLL_PERIOD_US 20

static CUdeviceptr counts_on_device(const oh_cuda *cuda)
{
    return cuda->arguments.states + offsetof(oh_lane_states, calls);
}

onehop_status oh_cuda_zero_counts(oh_cuda *cuda)
{
    OH_TRY(OH_CU(MemsetD32Async, counts_on_device(cuda), 0, sizeof cuda->pinned->calls / 4,
                 cuda->stream));
    return OH_CU(StreamSynchronize, cuda->stream);
}

static CUresult wait_a_while(const oh_cuda *cuda)
{
    int64_t deadline = oh_running_ns() + PATIENCE_NS;
    CUresult result;

    while ((result = oh_cu.StreamQuery(cuda->stream)) == CUDA_ERROR_NOT_READY &&
           oh_running_ns() < deadline)
        usleep(POLL_PERIOD_US);
    return result;
}

static void refresh(oh_cuda *cuda)
{
    CUresult result = oh_cu.MemcpyDtoHAsync(cuda->pinned->calls, counts_on_device(cuda),
                                            sizeof cuda->pinned->calls, cuda->stream);

    if (result == CUDA_SUCCESS)
        result = wait_a_while(cuda);
    for (int path = 0; result == CUDA_SUCCESS && path <= ONEHOP_PATH_TWO_SHOT; path++)
        cuda->calls[path] = cuda->pinned->calls[path];
}

void oh_cuda_read_counts(oh_cuda *cuda, uint64_t *path_calls)
{
    CUstreamCaptureMode mode;

    pthread_mutex_lock(&cuda->stream_lock);
    if (oh_cuda_enter(cuda->context, &mode) == ONEHOP_OK) {
        refresh(cuda);
        oh_cuda_leave(mode);
    }
    for (int path = 0; path <= ONEHOP_PATH_TWO_SHOT; path++)
        path_calls[path] = cuda->calls[path];
    pthread_mutex_unlock(&cuda->stream_lock);
}

/* Only a long wait looks at the mailbox. A graph's replay that finds its peers' data at once would
 * never hear of the failure, and that data may be of a call that this rank could not launch. */
void oh_cuda_seal(oh_cuda *cuda)
{
    CUdeviceptr flag = cuda->arguments.states + offsetof(oh_lane_states, failed);
    CUstreamCaptureMode mode;

    pthread_mutex_lock(&cuda->stream_lock);
    if (!cuda->sealed && oh_cuda_enter(cuda->context, &mode) == ONEHOP_OK) {
        cuda->sealed = oh_cu.MemsetD32Async(flag, OH_FAILED, 1, cuda->stream) == CUDA_SUCCESS;
        wait_a_while(cuda);
        oh_cuda_leave(mode);
    }
    pthread_mutex_unlock(&cuda->stream_lock);
}
