/* Random choices. Copies of one `dice` that are asked the same give the same answers. */
#ifndef TEST_SOAK_DICE_H
#define TEST_SOAK_DICE_H

#include "test/support/values.h"

typedef struct {
    uint64_t state;
} dice;

/* 0 to bound - 1. */
static inline size_t below(dice *roll, size_t bound)
{
    roll->state = scramble(roll->state);
    return (roll->state >> 8) % bound;
}

static inline bool one_in(dice *roll, size_t odds)
{
    return below(roll, odds) == 0;
}

#define PICK(roll, array) ((array)[below(roll, sizeof(array) / sizeof *(array))])

#endif
