/* Graphs, and their nodes and edges. */
#ifndef SIM_GRAPH_H
#define SIM_GRAPH_H

#include "engine.h"

#include <pthread.h>

struct stream;

/* Nodes by their index in a graph. */
struct node_set {
    int *nodes;
    int count;
};

struct dependency {
    int from;
    bool in_stream; /* dependent launch applies */
    bool captured;
    bool removed; /* it still shows that a fork was joined */
};

struct node {
    struct work work;
    bool captured;
    struct dependency *dependencies;
    int dependency_count;
};

/* A capture in progress, a CUgraph or a CUgraphExec. */
struct graph {
    struct object object;
    struct node *nodes; /* in an executable, each comes after all that it depends on */
    int node_count;

    void **user_objects; /* a handle for each reference that it holds */
    size_t user_object_count;

    int allocations, frees; /* nodes */
    void *executable;       /* the handle of the latest made from it */

    struct stream *origin; /* while it is being captured */
    pthread_t thread;
    CUstreamCaptureMode mode;
    bool invalidated;

    struct operation *last_launch;
};

void node_set_add(struct node_set *set, int node);
void node_set_join(struct node_set *set, const struct node_set *other);
void node_set_clear(struct node_set *set);

int graph_add_node(struct graph *graph, struct work work); /* takes the payload */
void node_depend(struct node *node, struct dependency dependency);
CUgraphNode node_handle(const struct graph *graph, int node);
void graph_destroy(void *graph);

/* In user_object.c. The release comes once the graph's last launch is done. */
void graph_share_user_objects(const struct graph *graph, struct graph *executable);
void graph_release_user_objects(struct graph *graph);

#endif
