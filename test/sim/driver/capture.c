#include "capture.h"

#include "base.h"
#include "entry.h"

#include <stdlib.h>

static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static int capture_count;

CUresult capture_add(struct stream *stream, struct work work)
{
    struct graph *graph = stream->capture;
    if (graph->invalidated) {
        work_free(&work);
        return REFUSE(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier call broke the capture");
    }
    work.context = stream->context;
    int index = graph_add_node(graph, work);
    struct node_set *frontier = &stream->frontier;
    graph->nodes[index].captured = true;
    for (int i = 0; i < frontier->count; i++)
        node_depend(&graph->nodes[index], (struct dependency){.from = frontier->nodes[i],
                                                              .in_stream = frontier->count == 1,
                                                              .captured = true});
    node_set_clear(frontier);
    node_set_add(frontier, index);
    return CUDA_SUCCESS;
}

static void detach(struct stream *stream)
{
    stream->capture = NULL;
    node_set_clear(&stream->frontier);
}

static void stop(struct graph *graph)
{
    for (int device = 0; device < machine.device_count; device++)
        for (struct stream *each = context_of_device(device)->streams; each; each = each->next)
            if (each->capture == graph)
                detach(each);
    graph->origin = NULL;
    capture_count--;
}

void capture_leave(struct stream *stream)
{
    struct graph *graph = stream->capture;
    if (graph && graph->origin == stream) {
        stop(graph);
        graph_destroy(graph);
    }
    detach(stream);
}

bool capture_invalidate_streams(const struct context *context, bool only_blocking)
{
    bool found = false;
    for (struct stream *stream = context->streams; capture_count && stream; stream = stream->next)
        if (stream->capture && (stream->blocking || !only_blocking))
            found = stream->capture->invalidated = true;
    return found;
}

static bool forbids_this_thread(const struct graph *graph)
{
    if (!graph->origin || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (pthread_equal(graph->thread, pthread_self()))
        return graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return graph->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == graph->mode;
}

CUresult capture_check_unsafe_call(void)
{
    if (!capture_count)
        return CUDA_SUCCESS;
    bool forbidden = false;
    for (struct graph *graph = object_first(GRAPH); graph; graph = object_next(graph))
        if (forbids_this_thread(graph))
            forbidden = graph->invalidated = true;
    REQUIRE(!forbidden, STREAM_CAPTURE_UNSUPPORTED, "a stream capture forbids this call");
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    ENTER(NEEDS_INIT);
    REQUIRE(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE, "not a mode");
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE, "not a mode");
    REQUIRE(!is_null_stream(hStream), STREAM_CAPTURE_UNSUPPORTED, "the NULL stream cannot capture");
    struct stream *stream;
    TRY(stream_find(hStream, &stream));
    REQUIRE(!stream->capture, ILLEGAL_STATE, "the stream is capturing already");
    struct graph *graph = allocate(sizeof *graph);
    *graph = (struct graph){.origin = stream, .thread = pthread_self(), .mode = mode};
    object_add(&graph->object, GRAPH, NULL, NULL);
    stream->capture = graph;
    capture_count++;
    return CUDA_SUCCESS;
}

/* Whether all that was captured comes before the origin's end. Edits to the graph do not count. */
static bool is_joined(const struct graph *graph)
{
    bool *reached = allocate(graph->node_count);
    bool joined = true;
    for (int i = 0; i < graph->origin->frontier.count; i++)
        reached[graph->origin->frontier.nodes[i]] = true;
    for (int i = graph->node_count - 1; i >= 0; i--) {
        const struct node *node = &graph->nodes[i];
        joined &= reached[i] || !node->captured;
        for (int j = 0; j < node->dependency_count; j++)
            reached[node->dependencies[j].from] |= node->dependencies[j].captured;
    }
    free(reached);
    return joined;
}

static CUresult check_ending(const struct graph *graph, bool same_thread)
{
    REQUIRE(same_thread || graph->mode == CU_STREAM_CAPTURE_MODE_RELAXED,
            STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    REQUIRE(!graph->invalidated, STREAM_CAPTURE_INVALIDATED, "an earlier call broke the capture");
    REQUIRE(is_joined(graph), STREAM_CAPTURE_UNJOINED, "a fork was not joined");
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(phGraph, INVALID_VALUE, "a null pointer");
    *phGraph = NULL;
    struct stream *stream;
    TRY(stream_find(hStream, &stream));
    struct graph *graph = stream->capture;
    REQUIRE(graph, ILLEGAL_STATE, "the stream is not capturing");
    graph->invalidated |= graph->origin != stream;
    REQUIRE(graph->origin == stream, STREAM_CAPTURE_UNMATCHED, "another stream began the capture");
    CUresult result = check_ending(graph, pthread_equal(graph->thread, pthread_self()));
    stop(graph);
    if (result == CUDA_SUCCESS)
        *phGraph = (CUgraph)graph->object.handle;
    else
        graph_destroy(graph);
    return result;
}

static CUresult describe(CUstream handle, CUstreamCaptureStatus *status, struct stream **active)
{
    REQUIRE(status, INVALID_VALUE, "a null pointer");
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    struct stream *stream;
    if (is_null_stream(handle)) { /* unlike a use of it, asking invalidates nothing */
        for (stream = context_current()->streams; stream; stream = stream->next)
            REQUIRE(!stream->capture || !stream->blocking, STREAM_CAPTURE_IMPLICIT,
                    "a blocking stream is capturing");
        return CUDA_SUCCESS;
    }
    TRY(stream_find(handle, &stream));
    if (stream->capture)
        *status = stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                               : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (active && *status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
        *active = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
    ENTER(NEEDS_CONTEXT);
    return describe(hStream, captureStatus, NULL);
}

CUresult cuStreamGetCaptureInfo(CUstream hStream, CUstreamCaptureStatus *captureStatus_out,
                                cuuint64_t *id_out, CUgraph *graph_out,
                                const CUgraphNode **dependencies_out,
                                const CUgraphEdgeData **edgeData_out, size_t *numDependencies_out)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(dependencies_out || !edgeData_out, INVALID_VALUE, "edge data comes only with nodes");
    struct stream *stream = NULL;
    TRY(describe(hStream, captureStatus_out, &stream));
    if (!stream)
        return CUDA_SUCCESS;
    size_t count = stream->frontier.count;
    free(stream->answer);
    CUgraphNode *nodes = stream->answer =
        allocate(count * (sizeof(void *) + sizeof(CUgraphEdgeData)));
    for (size_t i = 0; i < count; i++)
        nodes[i] = node_handle(stream->capture, stream->frontier.nodes[i]);
    if (id_out)
        *id_out = stream->capture->object.handle;
    if (graph_out)
        *graph_out = (CUgraph)stream->capture->object.handle;
    if (dependencies_out)
        *dependencies_out = nodes;
    if (edgeData_out)
        *edgeData_out = (const CUgraphEdgeData *)(nodes + count);
    if (numDependencies_out)
        *numDependencies_out = count;
    return CUDA_SUCCESS;
}
