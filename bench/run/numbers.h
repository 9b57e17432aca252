/* The twelve types in plain arithmetic. It shares no code with the library that it checks. */
#ifndef BENCH_RUN_NUMBERS_H
#define BENCH_RUN_NUMBERS_H

#include "core/call.h"

/* An element is held in the low bytes of a uint64_t. */

/* For floating-point types and finite values. Encoding rounds to nearest even; it saturates fp8. */
double bench_decode(onehop_dtype dtype, uint64_t bits);
uint64_t bench_encode(onehop_dtype dtype, double value);

/* A value that depends only on the arguments. Floats are 0.5 to 2 in magnitude, with a full
 * mantissa; integers for a product are odd, so that it keeps its low bits. */
uint64_t bench_random(onehop_dtype dtype, onehop_op op, int source, size_t index);

/* The same, but such that a reduction over the ranks rounds nowhere, whatever its order and however
 * narrow its accumulator; that holds if bench_can_be_exact. */
uint64_t bench_exact_random(onehop_dtype dtype, onehop_op op, int rank, int world_size,
                            size_t index);
bool bench_can_be_exact(onehop_dtype dtype, onehop_op op, int world_size);

/* The reduction that onehop promises, of one element from each rank or partial sum. */
uint64_t bench_reduce(onehop_dtype dtype, onehop_op op, const uint64_t *elements, int count);

#endif
