#include "stream.h"

#include "base.h"
#include "capture.h"
#include "entry.h"

#include <stdlib.h>
#include <unistd.h>

static void forget_destroyed(struct context *context)
{
    for (struct stream **link = &context->streams, *stream; (stream = *link);) {
        if (!stream->destroyed || is_pending(stream->last)) {
            link = &stream->next;
            continue;
        }
        *link = stream->next;
        operation_release(stream->last);
        operation_release(stream->last_kernel);
        free(stream->answer);
        free(stream);
    }
}

static struct stream *create(struct context *context, bool blocking)
{
    static uint64_t last_id;
    forget_destroyed(context);
    struct stream *stream = allocate(sizeof *stream);
    *stream = (struct stream){
        .context = context, .next = context->streams, .id = ++last_id, .blocking = blocking};
    return context->streams = stream;
}

static void destroy(void *pointer)
{
    struct stream *stream = pointer;
    capture_leave(stream);
    stream->destroyed = true;
    object_remove(&stream->object);
}

void streams_open(struct context *context)
{
    context->null_stream = create(context, true);
    context->foreign_stream = create(context, false);
}

void streams_close(struct context *context)
{
    for (struct stream *stream = context->streams; stream; stream = stream->next) {
        capture_leave(stream);
        stream->destroyed = true;
    }
    forget_destroyed(context);
    context->null_stream = context->foreign_stream = NULL;
}

static struct stream *per_thread_stream(struct context *context)
{
    pid_t thread = gettid();
    struct stream *stream = context->streams;
    while (stream && stream->thread != thread)
        stream = stream->next;
    if (!stream)
        stream = create(context, true);
    stream->thread = thread;
    return stream;
}

CUresult stream_find(CUstream handle, struct stream **stream)
{
    struct context *context = context_current();
    if (is_null_stream(handle)) {
        REQUIRE(!capture_invalidate_streams(context, true), STREAM_CAPTURE_IMPLICIT,
                "the NULL stream was used while a blocking stream captures");
        *stream = context->null_stream;
    } else if (handle == CU_STREAM_PER_THREAD) {
        *stream = per_thread_stream(context);
    } else {
        *stream = object_find(handle, STREAM);
        REQUIRE(*stream, INVALID_HANDLE, "not a live stream");
    }
    return context_check((*stream)->context);
}

struct operation *stream_append(struct stream *stream, struct work work)
{
    const struct context *context = stream->context;
    work.context = stream->context;
    struct operation *operation = operation_create(work);
    operation_follow_in_stream(operation, stream->last);
    if (stream == context->null_stream) {
        for (struct stream *other = context->streams; other; other = other->next)
            if (other->blocking && other != stream)
                operation_follow(operation, other->last);
    } else if (stream->blocking) {
        operation_follow(operation, context->null_stream->last);
    }
    if (work.kind == WORK_KERNEL)
        operation_assign(&stream->last_kernel, operation);
    operation_release(stream->last);
    return stream->last = operation;
}

CUresult stream_enqueue(struct stream *stream, struct work work)
{
    if (stream->capture)
        return capture_add(stream, work);
    operation_submit(stream_append(stream, work));
    return CUDA_SUCCESS;
}

/* The operation whose end means that the stream is idle, or NULL. */
static struct operation *end_of(struct stream *stream)
{
    bool behind_others = false;
    if (stream == stream->context->null_stream)
        for (struct stream *other = stream->context->streams; other; other = other->next)
            behind_others |=
                other->blocking && is_pending(other->last) && !is_pending(stream->last);
    if (behind_others)
        operation_submit(stream_append(stream, (struct work){.kind = WORK_MARK}));
    return stream->last;
}

CUresult stream_wait(struct stream *stream)
{
    struct context *context = stream->context;
    if (stream == context->null_stream)
        operation_submit(stream_append(stream, (struct work){.kind = WORK_MARK}));
    engine_wait(stream->last);
    return context->fault;
}

static CUresult wait_for_streams(struct context *context, bool only_kernels)
{
    struct operation *end = NULL;
    for (const struct stream *stream = context->streams; stream; stream = stream->next) {
        struct operation *last = only_kernels ? stream->last_kernel : stream->last;
        if (!is_pending(last))
            continue;
        if (!end)
            end = operation_create((struct work){.kind = WORK_MARK, .context = context});
        operation_follow(end, last);
    }
    if (end)
        operation_submit(end);
    engine_wait(end);
    operation_release(end);
    return context->fault;
}

CUresult streams_wait_for_all(struct context *context)
{
    return wait_for_streams(context, false);
}

CUresult streams_wait_for_kernels(struct context *context)
{
    return wait_for_streams(context, true);
}

bool streams_are_busy(const struct context *context)
{
    for (const struct stream *stream = context->streams; stream; stream = stream->next)
        if (is_pending(stream->last))
            return true;
    return false;
}

static CUresult create_for_user(CUstream *handle, unsigned flags)
{
    REQUIRE(handle && flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE,
            "a null pointer or bad flags");
    struct stream *stream = create(context_current(), flags != CU_STREAM_NON_BLOCKING);
    *handle = object_add(&stream->object, STREAM, stream->context, destroy);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned int Flags)
{
    ENTER(NEEDS_CONTEXT);
    return create_for_user(phStream, Flags);
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned int flags, int priority)
{
    ENTER(NEEDS_CONTEXT);
    (void)priority; /* only a hint */
    return create_for_user(phStream, flags);
}

CUresult cuStreamDestroy(CUstream hStream)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *stream = object_find(hStream, STREAM);
    REQUIRE(stream, INVALID_HANDLE, "not a live stream");
    destroy(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *pctx)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(pctx, INVALID_VALUE, "a null pointer");
    struct stream *stream;
    TRY(stream_find(hStream, &stream));
    *pctx = (CUcontext)stream->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream hStream, unsigned long long *streamId)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(streamId, INVALID_VALUE, "a null pointer");
    struct stream *stream = context_current()->null_stream;
    if (!is_null_stream(hStream))
        TRY(stream_find(hStream, &stream));
    *streamId = stream->id;
    return CUDA_SUCCESS;
}

/* No stream here belongs to a green context. */
CUresult cuStreamGetGreenCtx(CUstream hStream, CUgreenCtx *phCtx)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(phCtx, INVALID_VALUE, "a null pointer");
    struct stream *stream;
    if (!is_null_stream(hStream))
        TRY(stream_find(hStream, &stream));
    *phCtx = NULL;
    return CUDA_SUCCESS;
}

static CUresult find_not_capturing(CUstream handle, struct stream **stream)
{
    TRY(stream_find(handle, stream));
    if (!(*stream)->capture)
        return CUDA_SUCCESS;
    (*stream)->capture->invalidated = true;
    return REFUSE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    struct stream *stream;
    TRY(find_not_capturing(hStream, &stream));
    return stream_wait(stream);
}

CUresult cuStreamQuery(CUstream hStream)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    struct stream *stream;
    TRY(find_not_capturing(hStream, &stream));
    return engine_poll(end_of(stream)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}
