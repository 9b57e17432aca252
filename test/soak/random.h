/* Random choices. Copies of one source that are asked the same give the same answers. */
#ifndef TEST_SOAK_RANDOM_H
#define TEST_SOAK_RANDOM_H

#include "test/support/values.h"

typedef struct {
    uint64_t state;
} random_source;

/* 0 to bound - 1. */
static inline size_t below(random_source *rng, size_t bound)
{
    rng->state = scramble(rng->state);
    return (rng->state >> 8) % bound;
}

static inline bool one_in(random_source *rng, size_t odds)
{
    return below(rng, odds) == 0;
}

#define PICK(rng, array) ((array)[below(rng, sizeof(array) / sizeof *(array))])

#endif
