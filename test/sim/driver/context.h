/* Each device's primary context, which is also all that is known about the device. */
#ifndef SIM_CONTEXT_H
#define SIM_CONTEXT_H

#include "machine.h"
#include "object.h"

#include <cuda.h>

struct stream;

struct context {
    struct object object; /* registered while the context is alive */
    int device, gpu;
    int references;
    CUresult fault; /* a kernel's, which every later call reports */
    bool peer_enabled[MAX_DEVICES];
    struct stream *streams, *null_stream;
    struct stream *foreign_stream; /* for its kernels in graphs that other contexts launch */
    uint64_t used_bytes;           /* outlives the context, as VMM memory does */
    uint64_t used_room;            /* by resident blocks; see ROOM_PER_SM */
};

struct context *context_current(void);              /* NULL if there is none */
struct context *context_of_device(CUdevice device); /* alive or not; NULL for a bad ordinal */
CUresult context_check(const struct context *context);

/* Prints the reason, and makes `code` the context's lasting error. */
void context_fault(struct context *context, CUresult code, const char *reason);

#endif
