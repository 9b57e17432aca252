/* Instantiating and launching captured graphs. */
#include "base.h"
#include "capture.h"
#include "entry.h"
#include "event.h"

#include <stdlib.h>

void graph_destroy(void *pointer)
{
    struct graph *graph = pointer;
    for (int i = 0; i < graph->node_count; i++)
        work_free(&graph->nodes[i].work);
    free(graph->nodes);
    operation_release(graph->last_launch);
    object_remove(&graph->object);
    free(graph);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
                                     unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    const struct graph *graph = object_find(hGraph, GRAPH);
    REQUIRE(phGraphExec && graph, INVALID_VALUE, "a null pointer, or not a live graph");
    REQUIRE(!(flags & ~(unsigned long long)(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
                                            CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)),
            INVALID_VALUE, "these flags are not simulated");
    struct graph *executable = allocate(sizeof *executable);
    executable->nodes = allocate(graph->node_count * sizeof *graph->nodes);
    executable->node_count = graph->node_count;
    for (int i = 0; i < graph->node_count; i++) {
        executable->nodes[i] = graph->nodes[i];
        executable->nodes[i].work = work_copy(graph->nodes[i].work);
    }
    *phGraphExec =
        object_add(&executable->object, GRAPH_EXECUTABLE, context_current(), graph_destroy);
    return CUDA_SUCCESS;
}

/* `earlier` holds the operations of the nodes before this one, and at NO_NODE the graph's start. */
static struct operation *submit_node(const struct node *node, struct operation *const *earlier)
{
    struct operation *operation = operation_create(work_copy(node->work));
    operation_follow_in_stream(operation, earlier[node->in_stream]);
    if (node->joined != NO_NODE)
        operation_follow(operation, earlier[node->joined]);
    struct event *event = object_find(node->work.handle, EVENT);
    if (event && node->work.kind == WORK_WAIT) {
        operation_follow(operation, event->record);
    } else if (event) {
        event->capture = NULL;
        operation_assign(&event->record, operation);
    }
    operation_submit(operation);
    return operation;
}

/* Makes a context's implicit waits cover a kernel of a graph that another context launched. */
static void note_guest(struct operation *kernel)
{
    struct stream *guests = kernel->work.context->guests;
    if (!guests)
        return;
    struct operation *mark = stream_append(guests, (struct work){.kind = WORK_MARK});
    operation_follow(mark, kernel);
    operation_submit(mark);
    operation_assign(&guests->last_kernel, mark);
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
    ENTER(NEEDS_CONTEXT);
    struct graph *graph = object_find(hGraphExec, GRAPH_EXECUTABLE);
    REQUIRE(graph, INVALID_VALUE, "not a live executable graph");
    struct stream *stream;
    TRY(stream_find(hStream, &stream));
    if (stream->capture) {
        stream->capture->invalidated = true;
        return REFUSE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a graph's launch cannot be captured");
    }
    struct operation **storage = allocate((graph->node_count + 1) * sizeof(void *));
    struct operation **operations = storage - NO_NODE;
    struct operation *start = stream_append(stream, (struct work){.kind = WORK_MARK});
    operation_follow(start, graph->last_launch); /* launches of one executable never overlap */
    operation_submit(start);
    operations[NO_NODE] = start;

    struct operation *end = stream_append(stream, (struct work){.kind = WORK_MARK});
    for (int i = 0; i < graph->node_count; i++) {
        operations[i] = submit_node(&graph->nodes[i], operations);
        operation_follow(end, operations[i]);
        const struct work *work = &graph->nodes[i].work;
        if (work->kind == WORK_KERNEL && work->context == stream->context)
            operation_assign(&stream->last_kernel, end);
        else if (work->kind == WORK_KERNEL)
            note_guest(operations[i]);
        operation_release(operations[i]); /* the engine keeps it until it is done */
    }
    operation_submit(end);
    operation_assign(&graph->last_launch, end);
    free(storage);
    return CUDA_SUCCESS;
}

static CUresult destroy(const void *handle, enum kind kind)
{
    struct graph *graph = object_find(handle, kind);
    REQUIRE(graph, INVALID_VALUE, "not a live graph");
    graph_destroy(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    ENTER(NEEDS_INIT);
    return destroy(hGraph, GRAPH);
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    ENTER(NEEDS_INIT);
    return destroy(hGraphExec, GRAPH_EXECUTABLE);
}
