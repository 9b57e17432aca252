#include "context.h"

#include "base.h"
#include "capture.h"
#include "entry.h"
#include "lookup.h"
#include "stream.h"

enum { MAX_DEPTH = 64 };

static struct context contexts[MAX_DEVICES], created[MAX_DEVICES];
static _Thread_local struct context *stack[MAX_DEPTH];
static _Thread_local int depth;

struct context *context_current(void)
{
    return depth ? stack[depth - 1] : NULL;
}

struct context *context_of_device(CUdevice device)
{
    if (device < 0 || device >= machine.device_count)
        return NULL;
    contexts[device].device = device;
    contexts[device].gpu = machine.gpu_of[device];
    return &contexts[device];
}

/* A primary context keeps its handle from one life to the next, so the handle is its address. */
static struct context *find(CUcontext handle)
{
    for (int device = 0; device < machine.device_count; device++)
        if (handle == (CUcontext)&contexts[device])
            return &contexts[device];
        else if (handle == (CUcontext)&created[device])
            return &created[device];
    return NULL;
}

CUresult context_check(const struct context *context)
{
    REQUIRE(context, INVALID_CONTEXT, "no context is current");
    REQUIRE(context->references, CONTEXT_IS_DESTROYED, "the context's last reference is gone");
    return context->fault ? REFUSE(context->fault, "earlier work faulted") : CUDA_SUCCESS;
}

void context_fault(struct context *context, CUresult code, const char *reason)
{
    say("GPU %d: %s: %s", context->gpu, error_name(code), reason);
    context->fault = code;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    ENTER(NEEDS_INIT);
    struct context *context = context_of_device(dev);
    REQUIRE(context, INVALID_DEVICE, "no such device");
    REQUIRE(pctx, INVALID_VALUE, "a null pointer");
    if (!context->references++) {
        object_add(&context->object, CONTEXT, NULL, NULL);
        streams_open(context);
    }
    *pctx = (CUcontext)context;
    return CUDA_SUCCESS;
}

static void empty(struct context *context)
{
    object_destroy_all(context);
    streams_close(context);
    context->fault = CUDA_SUCCESS;
    for (int peer = 0; peer < machine.device_count; peer++)
        context->peer_enabled[peer] = contexts[peer].peer_enabled[context->device] = false;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
    ENTER(NEEDS_INIT);
    struct context *context = context_of_device(dev);
    REQUIRE(context, INVALID_DEVICE, "no such device");
    while (context->references == 1 && streams_are_busy(context))
        streams_wait_for_all(context);
    REQUIRE(context->references, INVALID_CONTEXT, "the context is not retained");
    if (--context->references)
        return CUDA_SUCCESS;
    empty(context);
    object_remove(&context->object);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice dev)
{
    ENTER(NEEDS_INIT);
    struct context *context = context_of_device(dev);
    REQUIRE(context, INVALID_DEVICE, "no such device");
    while (streams_are_busy(context))
        streams_wait_for_all(context);
    empty(context);
    if (context->references)
        streams_open(context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned int *flags, int *active)
{
    ENTER(NEEDS_INIT);
    const struct context *context = context_of_device(dev);
    REQUIRE(context, INVALID_DEVICE, "no such device");
    REQUIRE(flags && active, INVALID_VALUE, "a null pointer");
    *flags = 0;
    *active = context->references > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
    ENTER(NEEDS_INIT);
    REQUIRE(pctx, INVALID_VALUE, "a null pointer");
    *pctx = (CUcontext)context_current();
    return CUDA_SUCCESS;
}

static CUresult push(CUcontext handle, bool replace)
{
    struct context *context = find(handle);
    REQUIRE(context, INVALID_CONTEXT, "not a context");
    depth -= replace && depth;
    REQUIRE(depth < MAX_DEPTH, OUT_OF_MEMORY, "too many contexts pushed and not popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

/* One for each device, which lasts as long as the process. */
CUresult cuCtxCreate(CUcontext *pctx, CUctxCreateParams *ctxCreateParams, unsigned int flags,
                     CUdevice dev)
{
    ENTER(NEEDS_INIT);
    REQUIRE(context_of_device(dev), INVALID_DEVICE, "no such device");
    REQUIRE(pctx, INVALID_VALUE, "a null pointer");
    struct context *context = &created[dev];
    REQUIRE(!ctxCreateParams && !flags && !context->references, NOT_SUPPORTED,
            "only one plain context beside the primary one is simulated");
    *context = (struct context){.device = dev, .gpu = machine.gpu_of[dev], .references = 1};
    object_add(&context->object, CONTEXT, NULL, NULL);
    streams_open(context);
    *pctx = (CUcontext)context;
    return push(*pctx, false);
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    ENTER(NEEDS_INIT);
    if (ctx)
        return push(ctx, true);
    depth -= depth > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
    ENTER(NEEDS_INIT);
    return push(ctx, false);
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
    ENTER(NEEDS_INIT);
    REQUIRE(depth, INVALID_CONTEXT, "no context is current");
    depth--;
    if (pctx)
        *pctx = (CUcontext)stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext ctx)
{
    ENTER(NEEDS_INIT);
    const struct context *context = ctx ? find(ctx) : context_current();
    REQUIRE(context, INVALID_CONTEXT, "no context is current");
    REQUIRE(device, INVALID_VALUE, "a null pointer");
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    return cuCtxGetDevice_v2(device, NULL);
}

CUresult cuCtxSynchronize_v2(CUcontext ctx)
{
    ENTER(NEEDS_INIT);
    struct context *context = ctx ? find(ctx) : context_current();
    TRY(context_check(context));
    REQUIRE(!capture_invalidate_streams(context, false), STREAM_CAPTURE_UNSUPPORTED,
            "a stream of the context is capturing");
    return streams_wait_for_all(context);
}

CUresult cuCtxSynchronize(void)
{
    return cuCtxSynchronize_v2(NULL);
}

static CUresult set_peer_access(CUcontext handle, bool enable)
{
    struct context *context = context_current();
    const struct context *peer = find(handle);
    REQUIRE(peer && peer->references && peer != context, INVALID_CONTEXT, "not a peer's context");
    bool *enabled = &context->peer_enabled[peer->device];
    REQUIRE(enable || *enabled, PEER_ACCESS_NOT_ENABLED, "peer access is off");
    REQUIRE(machine_reaches(context->gpu, peer->gpu), PEER_ACCESS_UNSUPPORTED, "no peer access");
    REQUIRE(!enable || !*enabled, PEER_ACCESS_ALREADY_ENABLED, "peer access is on");
    *enabled = enable;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned int Flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(!Flags, INVALID_VALUE, "the flags must be 0");
    return set_peer_access(peerContext, true);
}

CUresult cuCtxDisablePeerAccess(CUcontext peerContext)
{
    ENTER(NEEDS_CONTEXT);
    return set_peer_access(peerContext, false);
}
