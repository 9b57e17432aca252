/* What the baselines' kernels take, for both C and CUDA. */
#ifndef BENCH_BASELINES_ARGUMENTS_H
#define BENCH_BASELINES_ARGUMENTS_H

#include "bench/cuda/wait.h"
#include "onehop.h"

#define BASELINE_THREADS 256
#define BASELINE_MAX_BLOCKS 128

/* The bytes of the message that a thread takes at a time. Either way it moves 16 per peer. */
#define BASELINE_PULL_BYTES 16
#define BASELINE_FLAGS_BYTES 8

/* The start of each rank's buffer. After it come the pull's copy of the input (`capacity` bytes)
 * and the push's slots (2 stages x ranks x 2 * capacity). */
typedef struct {
    uint32_t pull_epochs[BASELINE_MAX_BLOCKS], flags_epochs[BASELINE_MAX_BLOCKS];
    uint32_t arrivals[2][BASELINE_MAX_BLOCKS][ONEHOP_MAX_RANKS];
} baseline_control;

typedef struct {
    uint64_t send, recv;
    uint32_t bytes, capacity;
    uint32_t rank, world_size;
    bench_timeout timeout;
    uint64_t buffers[ONEHOP_MAX_RANKS];
} baseline_arguments;

#endif
