#ifndef SIM_STREAM_H
#define SIM_STREAM_H

#include "graph.h"

#include <sys/types.h>

struct stream {
    struct object object; /* registered from cuStreamCreate to cuStreamDestroy */
    struct context *context;
    struct stream *next; /* in the context, where it stays until its work is done */
    uint64_t id;
    bool blocking, destroyed;
    pid_t thread; /* whose CU_STREAM_PER_THREAD it is, or 0 */
    struct operation *last, *last_kernel;
    struct graph *capture;
    struct node_set frontier; /* what its next captured node will depend on */
    void *answer;             /* the arrays that cuStreamGetCaptureInfo last gave out */
};

void streams_open(struct context *context);
void streams_close(struct context *context);

static inline bool is_null_stream(CUstream handle)
{
    return !handle || handle == CU_STREAM_LEGACY;
}

/* Also refuses the NULL stream while a blocking stream captures. */
CUresult stream_find(CUstream handle, struct stream **stream);

/* Submits or captures the work, and takes its payload. */
CUresult stream_enqueue(struct stream *stream, struct work work);

/* A new operation, not yet submitted, behind all that the stream orders it after. It becomes the
 * stream's `last`, which holds the only reference. */
struct operation *stream_append(struct stream *stream, struct work work);

/* These wait for what has been submitted so far, and return the context's fault. */
CUresult stream_wait(struct stream *stream);
CUresult streams_wait_for_all(struct context *context);
CUresult streams_wait_for_kernels(struct context *context);
bool streams_are_busy(const struct context *context);

#endif
