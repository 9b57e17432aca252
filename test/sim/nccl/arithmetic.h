/* NCCL's arithmetic on arrays. Every result is rounded to the array's type. */
#ifndef SIM_NCCL_ARITHMETIC_H
#define SIM_NCCL_ARITHMETIC_H

#include <nccl.h>
#include <stdbool.h>
#include <stdint.h>

static inline bool is_integer(ncclDataType_t type)
{
    return type <= ncclUint64;
}

size_t type_bytes(ncclDataType_t type);

/* `op` is one of the first four. As in NCCL, a minimum or maximum ignores a NaN. */
void combine(ncclDataType_t type, ncclRedOp_t op, void *data, const void *other, size_t count);
void scale(ncclDataType_t type, void *data, uint64_t factor_bits, size_t count);
void divide(ncclDataType_t integer_type, void *data, int divisor, size_t count);
uint64_t reciprocal_bits(ncclDataType_t float_type, int number);

#endif
