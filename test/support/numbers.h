/* The tests' own arithmetic: plain scalar code from the definition of a reduction, which shares
 * nothing with the library. An element is its bits, in the low end of a uint64_t. */
#ifndef TEST_SUPPORT_NUMBERS_H
#define TEST_SUPPORT_NUMBERS_H

#include <stdbool.h>

#include "onehop.h"

enum { TYPE_COUNT = ONEHOP_F8E5M2 + 1, OP_COUNT = ONEHOP_AVG + 1 };

typedef struct {
    const char *name;
    int bytes;
    bool is_signed;
    int mantissa_bits; /* 0 for an integer */
} number_type;

extern const number_type number_types[TYPE_COUNT];
extern const char *const op_names[OP_COUNT];

uint64_t all_bits(onehop_dtype dtype);
uint64_t sign_bit(onehop_dtype dtype);

/* For floating-point types. number_round rounds to nearest even, and saturates as fp8 does. */
double number_value(onehop_dtype dtype, uint64_t bits);
uint64_t number_round(onehop_dtype dtype, double value);

bool number_is_nan(onehop_dtype dtype, uint64_t bits);
/* The same bits, or both NaN. */
bool number_same(onehop_dtype dtype, uint64_t a, uint64_t b);
/* How many representable values lie between two floats: 0 for two NaNs, and a huge count for one.
 */
uint64_t number_distance(onehop_dtype dtype, uint64_t a, uint64_t b);

/* The defined result for one element of each of `count` ranks. */
uint64_t number_reduce(onehop_dtype dtype, onehop_op op, const uint64_t *operands, int count);
/* The same for partial sums, whose result may have another type. */
uint64_t number_reduce_to(onehop_dtype result_dtype, onehop_dtype dtype, onehop_op op,
                          const uint64_t *operands, int count);

/* Element `index` of an array at any alignment. */
uint64_t number_load(onehop_dtype dtype, const void *array, size_t index);
void number_store(onehop_dtype dtype, void *array, size_t index, uint64_t bits);

#endif
