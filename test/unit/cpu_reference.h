/* One element at a time, in doubles and libm: what the CPU tests expect, and their random data.
 * An element is its bits, zero-extended. */
#ifndef OH_TEST_CPU_REFERENCE_H
#define OH_TEST_CPU_REFERENCE_H

#include <math.h>
#include <string.h>

#include "core/call.h"

typedef struct {
    int mantissa_bits, bias;
    uint64_t largest, infinity; /* codes; e4m3 has no infinity, and gives its largest */
} float_layout;

static inline float_layout layout_of(onehop_dtype dtype)
{
    static const float_layout layouts[OH_DTYPE_COUNT] = {
        [ONEHOP_F16] = {10, 15, 0x7bff, 0x7c00},
        [ONEHOP_F32] = {23, 127, 0x7f7fffff, 0x7f800000},
        [ONEHOP_F64] = {52, 1023, 0x7fefffffffffffff, 0x7ff0000000000000},
        [ONEHOP_BF16] = {7, 127, 0x7f7f, 0x7f80},
        [ONEHOP_F8E4M3] = {3, 7, 0x7e, 0x7e},
        [ONEHOP_F8E5M2] = {2, 15, 0x7b, 0x7c},
    };
    return layouts[dtype];
}

static inline uint64_t sign_bit(onehop_dtype dtype)
{
    return UINT64_C(1) << (8 * oh_dtype_bytes(dtype) - 1);
}

static inline uint64_t element(onehop_dtype dtype, const void *buffer, size_t index)
{
    uint64_t bits = 0;

    memcpy(&bits, (const char *)buffer + index * oh_dtype_bytes(dtype), oh_dtype_bytes(dtype));
    return bits;
}

static inline bool is_nan(onehop_dtype dtype, uint64_t bits)
{
    return dtype >= ONEHOP_F16 && (bits & ~sign_bit(dtype)) > layout_of(dtype).infinity;
}

static inline double value_of(onehop_dtype dtype, uint64_t bits)
{
    const float_layout layout = layout_of(dtype);
    const uint64_t code = bits & ~sign_bit(dtype);
    const int exponent = (int)(code >> layout.mantissa_bits);
    const int binade = exponent ? exponent : 1;
    const uint64_t units = code - ((uint64_t)(binade - 1) << layout.mantissa_bits);
    double value = ldexp((double)units, binade - layout.bias - layout.mantissa_bits);

    if (code > layout.largest)
        value = code > layout.infinity ? NAN : INFINITY;
    return code == bits ? value : -value;
}

static inline uint64_t nearest(onehop_dtype dtype, double value)
{
    const float_layout layout = layout_of(dtype);
    const uint64_t sign = signbit(value) ? sign_bit(dtype) : 0;

    if (!isfinite(value))
        return isnan(value) ? sign_bit(dtype) - 1 : sign | layout.infinity;
    int exponent = value == 0 ? 0 : ilogb(value) + layout.bias;
    int binade = exponent > 1 ? exponent : 1;
    uint64_t units = llrint(ldexp(fabs(value), layout.mantissa_bits + layout.bias - binade));
    uint64_t code = ((uint64_t)(binade - 1) << layout.mantissa_bits) + units;
    if (code > layout.largest)
        code = oh_dtype_bytes(dtype) == 1 ? layout.largest : layout.infinity;
    return sign | code;
}

/* Rounding a double's +, * or / of floats to a float gives the float operation's own result. */
static inline double pairwise(onehop_dtype dtype, onehop_op op, char *const *sources, int ranks,
                              size_t index)
{
    if (ranks == 1)
        return value_of(dtype, element(dtype, sources[0], index));
    const int first = 1 << ilogb(ranks - 1);
    double total = pairwise(dtype, op, sources, first, index);
    double next = pairwise(dtype, op, sources + first, ranks - first, index);
    bool below = next < total || (next == total && signbit(next));

    if (op == ONEHOP_PROD)
        total *= next;
    else if (op == ONEHOP_SUM || op == ONEHOP_AVG || isnan(next) || isnan(total))
        total += next;
    else if (below == (op == ONEHOP_MIN))
        total = next;
    return dtype == ONEHOP_F64 ? total : (float)total;
}

static inline uint64_t reduce_floats(onehop_dtype dtype, onehop_op op, char *const *sources,
                                     int ranks, size_t index)
{
    double total = pairwise(dtype, op, sources, ranks, index);

    if (op == ONEHOP_AVG)
        total = dtype == ONEHOP_F64 ? total / ranks : (float)(total / ranks);
    return nearest(dtype, total);
}

static inline uint64_t reduce_integers(onehop_dtype dtype, onehop_op op, char *const *sources,
                                       int ranks, size_t index)
{
    const bool is_signed = dtype == ONEHOP_I8 || dtype == ONEHOP_I32 || dtype == ONEHOP_I64;
    const uint64_t sign = is_signed ? sign_bit(dtype) : 0;
    const uint64_t mask = 2 * sign_bit(dtype) - 1;
    uint64_t total = element(dtype, sources[0], index);

    for (int rank = 1; rank < ranks; rank++) {
        uint64_t next = element(dtype, sources[rank], index);
        if (op == ONEHOP_PROD)
            total = total * next & mask;
        else if (op == ONEHOP_SUM || op == ONEHOP_AVG)
            total = (total + next) & mask;
        else if (((next ^ sign) < (total ^ sign)) == (op == ONEHOP_MIN))
            total = next;
    }
    if (op != ONEHOP_AVG)
        return total;
    return total & sign ? -((-total & mask) / ranks) & mask : total / ranks;
}

static inline uint64_t reduce_element(onehop_dtype dtype, onehop_op op, char *const *sources,
                                      int ranks, size_t index)
{
    return (dtype >= ONEHOP_F16 ? reduce_floats : reduce_integers)(dtype, op, sources, ranks,
                                                                   index);
}

static uint64_t random_state = 1;

static inline uint64_t random_bits(void)
{
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return random_state ^ random_state >> 32;
}

/* Tame floats are near 1, so that their sums round. Wild ones are any bits, and often zeros,
 * subnormals, the largest, infinities and NaNs. */
static inline void fill(onehop_dtype dtype, char *buffer, size_t count, bool wild)
{
    for (size_t i = 0; i < count; i++) {
        const uint64_t edges[] = {0, 0, 1, 3, layout_of(dtype).largest, layout_of(dtype).infinity,
                                  -1};
        uint64_t bits = random_bits();
        if (dtype >= ONEHOP_F16 && !wild)
            bits = nearest(dtype, ldexp((double)(int64_t)bits, -62));
        else if (random_bits() % 2 && dtype != ONEHOP_U8)
            bits = edges[random_bits() % 7] | (bits & sign_bit(dtype));
        memcpy(buffer + i * oh_dtype_bytes(dtype), &bits, oh_dtype_bytes(dtype));
    }
}

#endif
