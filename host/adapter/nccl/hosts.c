#include "adapter/nccl/hosts.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    uint32_t status;
    char text[ONEHOP_ADDRESS_BYTES]; /* rank 0's address, or a rank's error */
} card;

/* In pinned memory, which every GPU can read and write, so that nothing is left to copy. */
typedef struct {
    card *cards;
    CUdeviceptr on_device;
    CUstream stream;
} exchange;

static onehop_status check(const char *name, int result)
{
    if (!oh_is_error(result))
        return ONEHOP_OK;
    return oh_fail(ONEHOP_ERR_NCCL, "nccl%s failed: %s", name, oh_real.GetErrorString(result));
}

/* The stream means nothing until a non-blocking communicator has enqueued the call. */
static onehop_status wait_for(oh_member *member, CUstream stream)
{
    for (;; usleep(OH_POLL_MICROSECONDS)) {
        int state = OH_NCCL_INVALID_USAGE;

        pthread_mutex_lock(&member->lock);
        if (!member->cancelled)
            oh_real.CommGetAsyncError(member->handle, &state);
        pthread_mutex_unlock(&member->lock);
        OH_TRY(check("AllGather", state));
        CUresult result = state ? CUDA_ERROR_NOT_READY : oh_cu.StreamQuery(stream);
        if (result != CUDA_ERROR_NOT_READY)
            return oh_cuda_check("StreamQuery", result);
    }
}

static onehop_status gather(oh_member *member, int size, const card *mine, exchange *space)
{
    int result = OH_NCCL_INVALID_USAGE;

    OH_TRY(OH_CU(StreamCreate, &space->stream, CU_STREAM_NON_BLOCKING));
    OH_TRY(OH_CU(MemHostAlloc, (void **)&space->cards, size * sizeof(card),
                 CU_MEMHOSTALLOC_DEVICEMAP));
    OH_TRY(OH_CU(MemHostGetDevicePointer, &space->on_device, space->cards, 0));
    space->cards[member->rank] = *mine;

    card *all = (card *)space->on_device;
    pthread_mutex_lock(&member->lock);
    if (!member->cancelled)
        result = oh_real.AllGather(all + member->rank, all, sizeof(card), ONEHOP_U8, member->handle,
                                   space->stream);
    pthread_mutex_unlock(&member->lock);
    OH_TRY(check("AllGather", result));
    return wait_for(member, space->stream);
}

static onehop_status read_cards(const card *cards, int size, char address[ONEHOP_ADDRESS_BYTES])
{
    const int longest = ONEHOP_ADDRESS_BYTES - 1;

    for (int rank = 0; rank < size; rank++)
        if (cards[rank].status)
            return oh_fail(ONEHOP_ERR_SYSTEM, "rank %d: %.*s", rank, longest, cards[rank].text);
    snprintf(address, ONEHOP_ADDRESS_BYTES, "%.*s", longest, cards[0].text);
    return ONEHOP_OK;
}

onehop_status oh_hosts_share_address(oh_member *member, int size, onehop_status status,
                                     char address[ONEHOP_ADDRESS_BYTES])
{
    CUstreamCaptureMode mode;
    exchange space = {0};
    card mine = {status, ""};

    if (!status && member->rank == 0)
        mine.status = onehop_make_address(mine.text);
    if (mine.status)
        snprintf(mine.text, sizeof mine.text, "%s", onehop_last_error());

    OH_TRY(oh_order_open(member->device, &member->order));
    OH_TRY(oh_cuda_enter(member->order->context, &mode));
    status = gather(member, size, &mine, &space);
    if (!status)
        status = read_cards(space.cards, size, address);
    if (space.cards)
        oh_cu.MemFreeHost(space.cards);
    if (space.stream)
        oh_cu.StreamDestroy(space.stream);
    oh_cuda_leave(mode);
    return status;
}
