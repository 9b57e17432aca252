/* Instantiating and launching captured graphs. */
#include "base.h"
#include "entry.h"
#include "event.h"
#include "stream.h"

#include <stdlib.h>

enum { UNPLACED = -1 };

static bool can_place(const struct node *node, const int *places)
{
    for (int i = 0; i < node->dependency_count; i++)
        if (!node->dependencies[i].removed && places[node->dependencies[i].from] == UNPLACED)
            return false;
    return true;
}

static int place(struct graph *executable, const struct node *node, const int *places)
{
    int index = graph_add_node(executable, work_copy(node->work));
    for (int i = 0; i < node->dependency_count; i++) {
        struct dependency dependency = node->dependencies[i];
        dependency.from = places[dependency.from];
        if (!dependency.removed)
            node_depend(&executable->nodes[index], dependency);
    }
    return index;
}

/* Leaves out the nodes of a cycle. */
static void copy_in_order(struct graph *executable, const struct graph *graph)
{
    int *places = allocate(graph->node_count * sizeof *places);
    for (int i = 0; i < graph->node_count; i++)
        places[i] = UNPLACED;
    for (int placed = -1; placed < executable->node_count;) {
        placed = executable->node_count;
        for (int i = 0; i < graph->node_count; i++)
            if (places[i] == UNPLACED && can_place(&graph->nodes[i], places))
                places[i] = place(executable, &graph->nodes[i], places);
    }
    free(places);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
                                     unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    struct graph *graph = object_find(hGraph, GRAPH);
    REQUIRE(phGraphExec && graph, INVALID_VALUE, "a null pointer, or not a live graph");
    REQUIRE(!(flags & ~(unsigned long long)(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
                                            CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)),
            INVALID_VALUE, "these flags are not simulated");
    REQUIRE(graph->allocations == graph->frees, NOT_SUPPORTED,
            "an allocation that outlives its graph's launch is not simulated");
    REQUIRE(!graph->allocations || !object_find(graph->executable, GRAPH_EXECUTABLE), NOT_SUPPORTED,
            "a graph that allocates can have only one executable at a time");
    struct graph *executable = allocate(sizeof *executable);
    void *handle =
        object_add(&executable->object, GRAPH_EXECUTABLE, context_current(), graph_destroy);
    copy_in_order(executable, graph);
    graph_share_user_objects(graph, executable);
    if (executable->node_count < graph->node_count) {
        graph_destroy(executable);
        return REFUSE(CUDA_ERROR_INVALID_VALUE, "the graph has a cycle");
    }
    *phGraphExec = graph->executable = handle;
    return CUDA_SUCCESS;
}

/* `earlier` holds the operations of the nodes before this one. */
static struct operation *submit_node(const struct node *node, struct operation *start,
                                     struct operation *const *earlier)
{
    struct operation *operation = operation_create(work_copy(node->work));
    if (!node->dependency_count)
        operation_follow(operation, start);
    for (int i = 0; i < node->dependency_count; i++) {
        const struct dependency *dependency = &node->dependencies[i];
        if (dependency->in_stream)
            operation_follow_in_stream(operation, earlier[dependency->from]);
        else
            operation_follow(operation, earlier[dependency->from]);
    }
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
static void track_foreign_kernel(struct operation *kernel)
{
    struct stream *foreign_stream = kernel->work.context->foreign_stream;
    if (!foreign_stream)
        return;
    struct operation *mark = stream_append(foreign_stream, (struct work){.kind = WORK_MARK});
    operation_follow(mark, kernel);
    operation_submit(mark);
    operation_assign(&foreign_stream->last_kernel, mark);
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
    struct operation **operations = allocate(graph->node_count * sizeof(void *));
    struct operation *start = stream_append(stream, (struct work){.kind = WORK_MARK});
    operation_follow(start, graph->last_launch); /* launches of one executable never overlap */
    operation_submit(start);

    struct operation *end = stream_append(stream, (struct work){.kind = WORK_MARK});
    for (int i = 0; i < graph->node_count; i++) {
        operations[i] = submit_node(&graph->nodes[i], start, operations);
        operation_follow(end, operations[i]);
        const struct work *work = &graph->nodes[i].work;
        if (work->kind == WORK_KERNEL && work->context == stream->context)
            operation_assign(&stream->last_kernel, end);
        else if (work->kind == WORK_KERNEL)
            track_foreign_kernel(operations[i]);
        operation_release(operations[i]); /* the engine keeps it until it is done */
    }
    operation_submit(end);
    operation_assign(&graph->last_launch, end);
    free(operations);
    return CUDA_SUCCESS;
}
