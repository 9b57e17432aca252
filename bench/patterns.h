/* One period of a rank's inputs and of the results that they must give; see tensor.h. */
#ifndef BENCH_PATTERNS_H
#define BENCH_PATTERNS_H

#include "core/call.h"

#define BENCH_EPSILON 1e-6f

enum {
    BENCH_INPUT,
    BENCH_OUTPUT,
    BENCH_RESIDUAL_IN, /* this and the next two are for RMSNorm only */
    BENCH_RESIDUAL_OUT,
    BENCH_WEIGHT,
    /* In their place, the plain collectives have values that any order reduces to the same bits. */
    BENCH_EXACT_INPUT = BENCH_RESIDUAL_IN,
    BENCH_EXACT_OUTPUT
};

typedef struct {
    unsigned char *data; /* pattern p starts at p * period */
    size_t bytes;        /* of them all */
    size_t period, step; /* period / step is prime, so that no stride of a kernel hides in it */
} bench_patterns;

/* The shape's count is not used. The caller frees `data`. */
onehop_status bench_make_patterns(const oh_shape *shape, int rank, int world_size,
                                  bench_patterns *patterns);

#endif
