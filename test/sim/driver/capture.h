/* Stream capture, and the graphs that it makes. */
#ifndef SIM_CAPTURE_H
#define SIM_CAPTURE_H

#include "stream.h"

#include <pthread.h>

enum { NO_NODE = -1 };

/* It follows nodes that come before it in the array. */
struct node {
    struct work work;
    int in_stream, joined;
};

/* A capture in progress, a CUgraph or a CUgraphExec. */
struct graph {
    struct object object;
    struct node *nodes;
    int node_count;

    struct stream *origin; /* while it is being captured */
    pthread_t thread;
    CUstreamCaptureMode mode;
    bool invalidated;

    struct operation *last_launch;
};

void graph_destroy(void *graph);

/* Appends a node to a capturing stream, also after `joined`. Takes the payload. */
CUresult capture_add(struct stream *stream, struct work work, int joined);

/* For a stream that is going away. A capture that began in it is discarded. */
void capture_leave(struct stream *stream);

/* Invalidates the captures in a context's streams, and returns whether there were any. */
bool capture_invalidate_streams(const struct context *context, bool only_blocking);

/* Fails, and invalidates them, if captures forbid this thread to allocate or synchronise. */
CUresult capture_check_unsafe_call(void);

#endif
