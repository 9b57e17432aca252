#include "graph.h"

#include "base.h"
#include "entry.h"
#include "event.h"

#include <stdlib.h>
#include <string.h>

/* A node's handle is its graph's plus a multiple of this, which no count of objects reaches. */
#define NODE_STRIDE ((uintptr_t)1 << 32)

void node_set_add(struct node_set *set, int node)
{
    for (int i = 0; i < set->count; i++)
        if (set->nodes[i] == node)
            return;
    set->nodes = grow(set->nodes, set->count, sizeof *set->nodes);
    set->nodes[set->count++] = node;
}

void node_set_join(struct node_set *set, const struct node_set *other)
{
    for (int i = 0; i < other->count; i++)
        node_set_add(set, other->nodes[i]);
}

void node_set_clear(struct node_set *set)
{
    free(set->nodes);
    *set = (struct node_set){0};
}

int graph_add_node(struct graph *graph, struct work work)
{
    graph->nodes = grow(graph->nodes, graph->node_count, sizeof *graph->nodes);
    graph->nodes[graph->node_count] = (struct node){.work = work};
    return graph->node_count++;
}

void node_depend(struct node *node, struct dependency dependency)
{
    node->dependencies = grow(node->dependencies, node->dependency_count, sizeof dependency);
    node->dependencies[node->dependency_count++] = dependency;
}

CUgraphNode node_handle(const struct graph *graph, int node)
{
    return (CUgraphNode)(graph->object.handle + (node + 1) * NODE_STRIDE);
}

static CUresult find_node(const struct graph *graph, CUgraphNode handle, int *node)
{
    uintptr_t index = ((uintptr_t)handle - graph->object.handle) / NODE_STRIDE - 1;
    REQUIRE(index < (uintptr_t)graph->node_count && node_handle(graph, (int)index) == handle,
            INVALID_VALUE, "not a node of this graph");
    *node = (int)index;
    return CUDA_SUCCESS;
}

void graph_destroy(void *pointer)
{
    struct graph *graph = pointer;
    for (int i = 0; i < graph->node_count; i++) {
        work_free(&graph->nodes[i].work);
        free(graph->nodes[i].dependencies);
    }
    free(graph->nodes);
    graph_release_user_objects(graph);
    operation_release(graph->last_launch);
    object_remove(&graph->object);
    free(graph);
}

static CUresult change_edge(struct graph *graph, CUgraphNode from_handle, CUgraphNode to_handle,
                            bool adding)
{
    int from;
    int to;
    TRY(find_node(graph, from_handle, &from));
    TRY(find_node(graph, to_handle, &to));
    struct node *node = &graph->nodes[to];
    struct dependency *found = NULL;
    for (int i = 0; i < node->dependency_count; i++)
        if (node->dependencies[i].from == from && !node->dependencies[i].removed)
            found = &node->dependencies[i];
    REQUIRE(!adding || (!found && from != to), INVALID_VALUE, "the edge exists, or is a loop");
    REQUIRE(adding || found, INVALID_VALUE, "there is no such edge");
    if (adding)
        node_depend(node, (struct dependency){.from = from});
    else if (found->captured)
        found->removed = true;
    else
        *found = node->dependencies[--node->dependency_count];
    return CUDA_SUCCESS;
}

static CUresult change_edges(CUgraph handle, const CUgraphNode *from, const CUgraphNode *to,
                             const CUgraphEdgeData *data, size_t count, bool adding)
{
    struct graph *graph = object_find(handle, GRAPH);
    REQUIRE(graph && (!count || (from && to)), INVALID_VALUE,
            "a null pointer, or not a live graph");
    REQUIRE(adding || !count || !graph->allocations, INVALID_VALUE,
            "a graph that allocates cannot lose edges");
    for (size_t i = 0; i < count; i++) {
        REQUIRE(!data || !memcmp(&data[i], &(CUgraphEdgeData){0}, sizeof *data), NOT_SUPPORTED,
                "an edge's data is not simulated");
        TRY(change_edge(graph, from[i], to[i], adding));
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph hGraph, const CUgraphNode *from, const CUgraphNode *to,
                                const CUgraphEdgeData *edgeData, size_t numDependencies)
{
    ENTER(NEEDS_INIT);
    return change_edges(hGraph, from, to, edgeData, numDependencies, true);
}

CUresult cuGraphRemoveDependencies(CUgraph hGraph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edgeData, size_t numDependencies)
{
    ENTER(NEEDS_INIT);
    return change_edges(hGraph, from, to, edgeData, numDependencies, false);
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *phGraphNode, CUgraph hGraph,
                                   const CUgraphNode *dependencies, size_t numDependencies,
                                   CUevent event)
{
    ENTER(NEEDS_INIT);
    struct graph *graph = object_find(hGraph, GRAPH);
    const struct event *recorded = object_find(event, EVENT);
    REQUIRE(phGraphNode && graph && recorded && (dependencies || !numDependencies), INVALID_VALUE,
            "a null pointer, or not a live graph or event");
    struct work work = {.kind = WORK_RECORD, .context = recorded->object.context, .handle = event};
    *phGraphNode = node_handle(graph, graph_add_node(graph, work));
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < numDependencies && result == CUDA_SUCCESS; i++)
        result = change_edge(graph, dependencies[i], *phGraphNode, true);
    if (result != CUDA_SUCCESS)
        free(graph->nodes[--graph->node_count].dependencies);
    return result;
}

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode *nodes, size_t *numNodes)
{
    ENTER(NEEDS_INIT);
    const struct graph *graph = object_find(hGraph, GRAPH);
    REQUIRE(graph && numNodes, INVALID_VALUE, "a null pointer, or not a live graph");
    size_t count = graph->node_count;
    for (size_t i = 0; nodes && i < *numNodes; i++)
        nodes[i] = i < count ? node_handle(graph, (int)i) : NULL;
    if (!nodes || *numNodes > count)
        *numNodes = count;
    return CUDA_SUCCESS;
}

static CUresult destroy(const void *handle, enum kind kind)
{
    struct graph *graph = object_find(handle, kind);
    REQUIRE(graph, INVALID_VALUE, "not a live graph");
    REQUIRE(!graph->origin, ILLEGAL_STATE, "the graph is still being captured");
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
