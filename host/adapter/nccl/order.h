/* NCCL runs a communicator's calls in order, whatever their streams, and graphs among them. Neither
 * it nor onehop sees the other's calls, so both kinds are enqueued between a begin and an end. */
#ifndef OH_ADAPTER_NCCL_ORDER_H
#define OH_ADAPTER_NCCL_ORDER_H

#include <stdbool.h>

#include "driver/context.h"

#define OH_OPEN_CAPTURES 4 /* of one communicator at once */
#define OH_TAIL_NODES 8

/* The calls made eagerly, or those of one capture. */
typedef struct {
    CUevent event; /* links streams; in a capture it ends as the latest call */
    CUstream side;

    cuuint64_t capture;
    CUgraph graph;
    CUstream stream;                 /* of the latest call */
    CUgraphNode record;              /* records `latest` when the graph runs */
    CUgraphNode tail[OH_TAIL_NODES]; /* what `record` follows */
    size_t tail_count;
} oh_track;

typedef struct {
    CUcontext context;
    CUevent latest;               /* the end of the latest call that was launched, or graph */
    unsigned long long stream_id; /* a destroyed stream's handle may return, but not its id */
    bool mixing;                  /* graphs and eager calls need ordering */
    bool captured;

    CUstream *streams; /* of the calls in hand; the first leads */
    size_t stream_count, stream_capacity;
    oh_track *track; /* between a begin that worked and its end */
    bool forked;

    CUdevice device;
    unsigned next_capture;
    oh_track eager, captures[OH_OPEN_CAPTURES];
} oh_order;

/* `order` starts as zeros, and is closed even if this fails. */
onehop_status oh_order_open(oh_order *order, int device);
void oh_order_close(oh_order *order);

/* Names a stream of the calls to come. */
onehop_status oh_order_add(oh_order *order, CUstream stream);

/* Makes all those streams wait for each other, and for earlier calls. *launch is where onehop's
 * kernels go: with `fork`, a stream that NCCL's calls neither wait for nor hold up. */
onehop_status oh_order_begin(oh_order *order, bool fork, CUstream *launch);

/* Makes the streams, and later calls, wait for what was enqueued. Follows every begin. */
onehop_status oh_order_end(oh_order *order);

/* From any thread. Graphs are seen only with `mixing`, so without it a communicator that has been
 * captured may be neither idle nor running. Draining gives whether it is now idle. */
bool oh_order_is_idle(const oh_order *order);
bool oh_order_is_running(const oh_order *order);
bool oh_order_drain(const oh_order *order);

#endif
