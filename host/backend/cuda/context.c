#include "backend/cuda/state.h"

onehop_status oh_cuda_enter(CUcontext context, CUstreamCaptureMode *mode)
{
    OH_TRY(OH_CU(CtxPushCurrent, context));
    *mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    oh_cu.ThreadExchangeStreamCaptureMode(mode);
    return ONEHOP_OK;
}

void oh_cuda_leave(CUstreamCaptureMode mode)
{
    CUcontext ours;

    oh_cu.ThreadExchangeStreamCaptureMode(&mode);
    oh_cu.CtxPopCurrent(&ours);
}
