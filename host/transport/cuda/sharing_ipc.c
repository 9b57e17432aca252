/* cudaIpc handles. A process cannot open its own, so ranks within one share plain pointers. */
#include "transport/cuda/modes.h"

#include <sys/param.h>

static onehop_status allocate(oh_shared *shared, oh_export *handle)
{
    /* A smaller allocation would share its page, and so its handle, with the application's. */
    shared->bytes = roundup(shared->bytes, OH_DEVICE_PAGE_BYTES);
    OH_TRY(OH_CU(MemAlloc, &handle->pointer, shared->bytes));
    shared->buffers[shared->rank] = handle->pointer;
    OH_TRY(OH_CU(CtxGetCurrent, &handle->context));
    return OH_CU(IpcGetMemHandle, &handle->ipc, handle->pointer);
}

static onehop_status open_peer(oh_shared *shared, int peer, bool same_process,
                               const oh_export *handle)
{
    CUcontext context = NULL;

    if (!same_process) {
        OH_TRY(OH_CU(IpcOpenMemHandle, &shared->buffers[peer], handle->ipc,
                     CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
        shared->opened[peer] = true;
        return ONEHOP_OK;
    }
    OH_TRY(OH_CU(CtxGetCurrent, &context));
    /* Peer access stays on afterwards: the application may rely on it too. */
    CUresult result =
        context == handle->context ? CUDA_SUCCESS : oh_cu.CtxEnablePeerAccess(handle->context, 0);
    if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        OH_TRY(oh_cuda_check("CtxEnablePeerAccess", result));
    shared->buffers[peer] = handle->pointer;
    return ONEHOP_OK;
}

static void release(oh_shared *shared, int rank)
{
    if (shared->opened[rank])
        oh_cu.IpcCloseMemHandle(shared->buffers[rank]);
    else if (rank == shared->rank && shared->buffers[rank])
        oh_cu.MemFree(shared->buffers[rank]);
    shared->opened[rank] = false;
    shared->buffers[rank] = 0;
}

const oh_mode oh_mode_ipc = {allocate, open_peer, release};
