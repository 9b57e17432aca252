#include "bench/run/numbers.h"

#include <math.h>

typedef struct {
    int exponent_bits, mantissa_bits; /* 0 for integers */
    double saturation;                /* 0 for types that overflow to infinity */
} format;

static const format formats[OH_DTYPE_COUNT] = {
    [ONEHOP_F16] = {5, 10, 0}, [ONEHOP_F32] = {8, 23, 0},     [ONEHOP_F64] = {11, 52, 0},
    [ONEHOP_BF16] = {8, 7, 0}, [ONEHOP_F8E4M3] = {4, 3, 448}, [ONEHOP_F8E5M2] = {5, 2, 57344},
};

static uint64_t low_bits(int count)
{
    return count < 64 ? (UINT64_C(1) << count) - 1 : UINT64_MAX;
}

static int bias(format type)
{
    return (int)(low_bits(type.exponent_bits) / 2);
}

double bench_decode(onehop_dtype dtype, uint64_t bits)
{
    format type = formats[dtype];
    int exponent = (int)(bits >> type.mantissa_bits & low_bits(type.exponent_bits));
    uint64_t significand = bits & low_bits(type.mantissa_bits);

    if (exponent)
        significand |= UINT64_C(1) << type.mantissa_bits;
    double magnitude =
        ldexp((double)significand, (exponent ? exponent : 1) - bias(type) - type.mantissa_bits);
    return bits >> (type.exponent_bits + type.mantissa_bits) & 1 ? -magnitude : magnitude;
}

uint64_t bench_encode(onehop_dtype dtype, double value)
{
    format type = formats[dtype];
    uint64_t sign = (uint64_t)(signbit(value) != 0) << (type.exponent_bits + type.mantissa_bits);
    uint64_t infinity = low_bits(type.exponent_bits) << type.mantissa_bits;
    double magnitude = type.saturation ? fmin(fabs(value), type.saturation) : fabs(value);
    int least = 1 - bias(type);
    int exponent = magnitude && ilogb(magnitude) > least ? ilogb(magnitude) : least;

    /* The hidden bit, and any carry out of the rounding, add to the exponent field. */
    uint64_t bits = ((uint64_t)(exponent - least) << type.mantissa_bits) +
                    (uint64_t)nearbyint(ldexp(magnitude, type.mantissa_bits - exponent));
    return sign | (!type.saturation && bits > infinity ? infinity : bits);
}

uint64_t bench_random(onehop_dtype dtype, onehop_op op, int source, size_t index)
{
    format type = formats[dtype];
    uint64_t noise = ((uint64_t)source << 40) + index + 1;

    for (int round = 0; round < 3; round++) {
        noise *= UINT64_C(0x9e3779b97f4a7c15);
        noise ^= noise >> 31;
    }
    if (!type.exponent_bits)
        return (noise | (op == ONEHOP_PROD)) & low_bits(8 * (int)oh_dtype_bytes(dtype));
    uint64_t sign_and_exponent =
        noise >> 63 << type.exponent_bits | (bias(type) - (noise >> 62 & 1));
    return sign_and_exponent << type.mantissa_bits | (noise & low_bits(type.mantissa_bits));
}

/* A whole number, of which the ranks' add up to at most `budget`. */
static uint64_t share_of(uint64_t budget, int rank, int world_size, size_t index)
{
    uint64_t most = (budget + (rank + index) % world_size) / world_size;

    return bench_random(ONEHOP_U32, ONEHOP_SUM, rank, index) % (most + 1);
}

uint64_t bench_exact_random(onehop_dtype dtype, onehop_op op, int rank, int world_size,
                            size_t index)
{
    format type = formats[dtype];
    uint64_t any = bench_random(dtype, op, rank, index);

    if (!type.exponent_bits)
        return op == ONEHOP_AVG ? share_of(INT8_MAX, rank, world_size, index) : any;
    if (op == ONEHOP_SUM || op == ONEHOP_AVG)
        return bench_encode(
            dtype, (double)share_of(UINT64_C(2) << type.mantissa_bits, rank, world_size, index));
    if (op == ONEHOP_PROD && index % world_size != (size_t)rank)
        return bench_encode(dtype, copysign(1, bench_decode(dtype, any)));
    return any;
}

/* NCCL averages floats by multiplying each with 1 / ranks. */
bool bench_can_be_exact(onehop_dtype dtype, onehop_op op, int world_size)
{
    return op != ONEHOP_AVG || !formats[dtype].exponent_bits || !(world_size & (world_size - 1));
}

/* Pairwise: neighbours, then neighbouring pairs, and so on. One operation on two floats, done in
 * double and then rounded to float, gives the float result. */
static uint64_t reduce_floats(onehop_dtype dtype, onehop_op op, const uint64_t *elements, int count)
{
    double values[ONEHOP_MAX_RANKS * ONEHOP_MAX_PARTS];

    values[0] = bench_decode(dtype, elements[0]);
    for (int i = 1; i < count; i++)
        values[i] = bench_decode(dtype, elements[i]);
    for (int apart = 1; apart < count; apart *= 2) {
        for (int i = 0; i + apart < count; i += 2 * apart) {
            double left = values[i];
            double right = values[i + apart];
            if (op == ONEHOP_MAX || op == ONEHOP_MIN)
                left = (right > left) == (op == ONEHOP_MAX) ? right : left;
            else
                left = op == ONEHOP_PROD ? left * right : left + right;
            values[i] = dtype == ONEHOP_F64 ? left : (float)left;
        }
    }
    double total = op == ONEHOP_AVG ? values[0] / count : values[0];
    return bench_encode(dtype, dtype == ONEHOP_F64 ? total : (float)total);
}

static __int128 integer_value(onehop_dtype dtype, uint64_t bits)
{
    int width = 8 * (int)oh_dtype_bytes(dtype);
    bool is_signed = dtype == ONEHOP_I8 || dtype == ONEHOP_I32 || dtype == ONEHOP_I64;
    __int128 value = bits & low_bits(width);

    return is_signed && value >> (width - 1) ? value - ((__int128)1 << width) : value;
}

static uint64_t reduce_integers(onehop_dtype dtype, onehop_op op, const uint64_t *elements,
                                int count)
{
    uint64_t total = elements[0];

    for (int rank = 1; rank < count; rank++) {
        uint64_t value = elements[rank];
        bool greater = integer_value(dtype, value) > integer_value(dtype, total);
        if (op == ONEHOP_MAX || op == ONEHOP_MIN)
            total = greater == (op == ONEHOP_MAX) ? value : total;
        else
            total = op == ONEHOP_PROD ? total * value : total + value;
    }
    if (op == ONEHOP_AVG)
        total = (uint64_t)(integer_value(dtype, total) / count);
    return total & low_bits(8 * (int)oh_dtype_bytes(dtype));
}

uint64_t bench_reduce(onehop_dtype dtype, onehop_op op, const uint64_t *elements, int count)
{
    return formats[dtype].exponent_bits ? reduce_floats(dtype, op, elements, count)
                                        : reduce_integers(dtype, op, elements, count);
}
