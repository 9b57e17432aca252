/* Two plain one-shot all-reduces (bf16, sum) to hold onehop against. Both add in rank order in
 * fp32, keep their epochs on the device, and can be captured into a graph.
 *
 * The device's primary context must be current. Where ranks are in one process, each makes the
 * collective calls from a thread of its own. */
#ifndef BENCH_BASELINES_H
#define BENCH_BASELINES_H

#include "core/comm.h"

#define BENCH_BASELINE_MAX_BYTES ((size_t)16 << 20)

typedef enum {
    BENCH_BASELINE_PULL, /* copy in, barrier, read every peer's buffer, barrier */
    BENCH_BASELINE_FLAGS /* write to every peer, with a 4-byte flag beside each 4 bytes */
} bench_baseline;

typedef struct bench_baselines bench_baselines;

static inline bool bench_baselines_take(size_t bytes)
{
    return bytes && bytes % 16 == 0 && bytes <= BENCH_BASELINE_MAX_BYTES;
}

/* Collective, and fails on all ranks or none. Shares memory the way that `comm` does: about
 * 4 x ranks x max_bytes on each rank. `stream` is used to clear it. */
onehop_status bench_baselines_create(onehop_comm *comm, size_t max_bytes, void *stream,
                                     bench_baselines **baselines);

/* Collective, once the launches have ended. NULL is allowed. */
void bench_baselines_destroy(bench_baselines *baselines);

/* Enqueues one kernel. The buffers are aligned to 16 bytes, and may be the same. */
onehop_status bench_baselines_launch(const bench_baselines *baselines, bench_baseline which,
                                     const void *send, void *recv, size_t count, void *stream);

/* ONEHOP_ERR_TIMEOUT once a kernel has waited for longer than the communicator's timeout. */
onehop_status bench_baselines_status(const bench_baselines *baselines);

#endif
