#include "event.h"

#include "base.h"
#include "capture.h"
#include "entry.h"

#include <stdlib.h>

static void destroy(void *pointer)
{
    struct event *event = pointer;
    operation_release(event->record);
    node_set_clear(&event->nodes);
    object_remove(&event->object);
    free(event);
}

static CUresult find(CUevent handle, struct event **event)
{
    *event = object_find(handle, EVENT);
    REQUIRE(*event, INVALID_HANDLE, "not a live event");
    return CUDA_SUCCESS;
}

/* The capture in progress that holds the event's latest record, or NULL. */
static struct graph *capture_of(const struct event *event)
{
    struct graph *graph = object_find(event->capture, GRAPH);
    return graph && graph->origin ? graph : NULL;
}

static CUresult find_not_captured(CUevent handle, struct event **event)
{
    TRY(find(handle, event));
    struct graph *graph = capture_of(*event);
    if (graph)
        graph->invalidated = true;
    REQUIRE(!(*event)->capture, CAPTURED_EVENT, "the event was last recorded in a capture");
    return (*event)->object.context->fault;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned int Flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(phEvent && !(Flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)),
            INVALID_VALUE, "a null pointer, or flags that are not simulated");
    struct event *event = allocate(sizeof *event);
    event->timed = !(Flags & CU_EVENT_DISABLE_TIMING);
    *phEvent = object_add(&event->object, EVENT, context_current(), destroy);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
    ENTER(NEEDS_CONTEXT);
    struct event *event;
    TRY(find(hEvent, &event));
    destroy(event);
    return CUDA_SUCCESS;
}

static CUresult record(CUevent event_handle, CUstream stream_handle, bool external)
{
    struct event *event;
    struct stream *stream;
    TRY(find(event_handle, &event));
    TRY(stream_find(stream_handle, &stream));
    REQUIRE(event->object.context == stream->context, INVALID_HANDLE,
            "the event and the stream are of different contexts");
    if (external) {
        REQUIRE(stream->capture, ILLEGAL_STATE, "an external record needs a capture");
        return stream_enqueue(stream, (struct work){.kind = WORK_RECORD, .handle = event_handle});
    }
    if (stream->capture) {
        REQUIRE(!stream->capture->invalidated, STREAM_CAPTURE_INVALIDATED, "the capture is broken");
        event->capture = (void *)stream->capture->object.handle;
        node_set_clear(&event->nodes);
        node_set_join(&event->nodes, &stream->frontier);
        return CUDA_SUCCESS;
    }
    TRY(stream_enqueue(stream, (struct work){.kind = WORK_MARK}));
    event->capture = NULL;
    operation_assign(&event->record, stream->last);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    ENTER(NEEDS_CONTEXT);
    return record(hEvent, hStream, false);
}

CUresult cuEventRecordWithFlags(CUevent hEvent, CUstream hStream, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags <= CU_EVENT_RECORD_EXTERNAL, INVALID_VALUE, "unknown flags");
    return record(hEvent, hStream, flags == CU_EVENT_RECORD_EXTERNAL);
}

static CUresult wait_in_capture(struct stream *stream, const struct event *event)
{
    struct graph *graph = capture_of(event);
    REQUIRE(graph, CAPTURED_EVENT, "the event was last recorded in a capture that has ended");
    if (stream == stream->context->null_stream) {
        graph->invalidated = true;
        return REFUSE(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the NULL stream cannot join a capture");
    }
    if (stream->capture && stream->capture != graph) {
        stream->capture->invalidated = graph->invalidated = true;
        return REFUSE(CUDA_ERROR_STREAM_CAPTURE_MERGE, "the event is of another capture");
    }
    REQUIRE(!stream->capture || !graph->invalidated, STREAM_CAPTURE_INVALIDATED,
            "the capture is broken");
    stream->capture = graph;
    node_set_join(&stream->frontier, &event->nodes);
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned int Flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(Flags <= CU_EVENT_WAIT_EXTERNAL, INVALID_VALUE, "unknown flags");
    struct event *event;
    struct stream *stream;
    TRY(find(hEvent, &event));
    TRY(stream_find(hStream, &stream));
    if (Flags == CU_EVENT_WAIT_EXTERNAL) {
        REQUIRE(stream->capture, ILLEGAL_STATE, "an external wait needs a capture");
        return stream_enqueue(stream, (struct work){.kind = WORK_WAIT, .handle = hEvent});
    }
    if (event->capture)
        return wait_in_capture(stream, event);
    if (!event->record)
        return CUDA_SUCCESS;
    if (stream->capture) {
        stream->capture->invalidated = true;
        return REFUSE(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "the event is from outside the capture");
    }
    struct operation *wait = stream_append(stream, (struct work){.kind = WORK_MARK});
    operation_follow(wait, event->record);
    operation_submit(wait);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    struct event *event;
    TRY(find_not_captured(hEvent, &event));
    return engine_poll(event->record) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent hEvent)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    struct event *event;
    TRY(find_not_captured(hEvent, &event));
    const struct context *context = event->object.context;
    engine_wait(event->record);
    return context->fault;
}

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd)
{
    ENTER(NEEDS_CONTEXT);
    struct event *start;
    struct event *end;
    REQUIRE(pMilliseconds, INVALID_VALUE, "a null pointer");
    TRY(find_not_captured(hStart, &start));
    TRY(find_not_captured(hEnd, &end));
    REQUIRE(start->timed && end->timed && start->record && end->record &&
                start->object.context == end->object.context,
            INVALID_HANDLE, "both events must be timed, recorded and of one context");
    if (!start->record->done || !end->record->done)
        return CUDA_ERROR_NOT_READY;
    *pMilliseconds = (float)(end->record->time - start->record->time) / MILLISECOND;
    return CUDA_SUCCESS;
}
