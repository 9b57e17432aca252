#include "test/support/numbers.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an element is a uint64_t's first bytes");

const number_type number_types[TYPE_COUNT] = {
    [ONEHOP_I8] = {"int8", 1, true, 0},        [ONEHOP_U8] = {"uint8", 1, false, 0},
    [ONEHOP_I32] = {"int32", 4, true, 0},      [ONEHOP_U32] = {"uint32", 4, false, 0},
    [ONEHOP_I64] = {"int64", 8, true, 0},      [ONEHOP_U64] = {"uint64", 8, false, 0},
    [ONEHOP_F16] = {"fp16", 2, true, 10},      [ONEHOP_F32] = {"fp32", 4, true, 23},
    [ONEHOP_F64] = {"fp64", 8, true, 52},      [ONEHOP_BF16] = {"bf16", 2, true, 7},
    [ONEHOP_F8E4M3] = {"fp8e4m3", 1, true, 3}, [ONEHOP_F8E5M2] = {"fp8e5m2", 1, true, 2},
};
const char *const op_names[OP_COUNT] = {"sum", "prod", "max", "min", "avg"};

uint64_t all_bits(onehop_dtype dtype)
{
    return UINT64_MAX >> (64 - 8 * number_types[dtype].bytes);
}

uint64_t sign_bit(onehop_dtype dtype)
{
    return all_bits(dtype) / 2 + 1;
}

static int exponent_bias(onehop_dtype dtype)
{
    return (int)(sign_bit(dtype) >> (number_types[dtype].mantissa_bits + 1)) - 1;
}

/* The first code past the finite ones: infinity, or the only NaN of e4m3, which has no infinity. */
static uint64_t first_unbounded(onehop_dtype dtype)
{
    if (dtype == ONEHOP_F8E4M3)
        return 0x7f;
    return sign_bit(dtype) - (UINT64_C(1) << number_types[dtype].mantissa_bits);
}

bool number_is_nan(onehop_dtype dtype, uint64_t bits)
{
    return number_types[dtype].mantissa_bits &&
           (bits & ~sign_bit(dtype)) >= first_unbounded(dtype) + (dtype != ONEHOP_F8E4M3);
}

/* ldexp, which would take most of the suite's time, for an exponent that a double can have. */
static double scaled(double value, int exponent)
{
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double power;

    memcpy(&power, &bits, sizeof power);
    return value * power;
}

double number_value(onehop_dtype dtype, uint64_t bits)
{
    int mantissa_bits = number_types[dtype].mantissa_bits;
    uint64_t leading_one = UINT64_C(1) << mantissa_bits;
    uint64_t magnitude = bits & ~sign_bit(dtype);
    int exponent = (int)(magnitude >> mantissa_bits);
    double value;

    if (number_is_nan(dtype, bits))
        return NAN;
    int64_t significand = (int64_t)((magnitude & (leading_one - 1)) + (exponent ? leading_one : 0));
    if (magnitude == first_unbounded(dtype))
        value = INFINITY;
    else
        value = scaled(scaled((double)significand, -mantissa_bits),
                       (exponent ?: 1) - exponent_bias(dtype));
    return copysign(value, 0.5 - (bits >= sign_bit(dtype)));
}

uint64_t number_round(onehop_dtype dtype, double value)
{
    int mantissa_bits = number_types[dtype].mantissa_bits;
    int lowest = 1 - exponent_bias(dtype);
    uint64_t sign = signbit(value) ? sign_bit(dtype) : 0;
    uint64_t unbounded = first_unbounded(dtype);

    if (isnan(value))
        return sign_bit(dtype) - 1;
    if (isinf(value))
        return sign | (unbounded - (dtype == ONEHOP_F8E4M3));

    /* Codes count in steps of one unit in the last place, so a carry reaches the exponent. */
    int exponent = value == 0 || ilogb(value) < lowest ? lowest : ilogb(value);
    uint64_t steps = (uint64_t)rint(ldexp(fabs(value), mantissa_bits - exponent));
    uint64_t code = ((uint64_t)(exponent - lowest) << mantissa_bits) + steps;
    if (code >= unbounded)
        code = unbounded - (number_types[dtype].bytes == 1);
    return sign | code;
}

bool number_same(onehop_dtype dtype, uint64_t a, uint64_t b)
{
    return a == b || (number_is_nan(dtype, a) && number_is_nan(dtype, b));
}

uint64_t number_distance(onehop_dtype dtype, uint64_t a, uint64_t b)
{
    if (number_is_nan(dtype, a) || number_is_nan(dtype, b))
        return number_same(dtype, a, b) ? 0 : UINT64_MAX;
    if ((a ^ b) & sign_bit(dtype))
        return (a & ~sign_bit(dtype)) + (b & ~sign_bit(dtype));
    return a > b ? a - b : b - a;
}

static uint64_t reduce_integers(onehop_dtype dtype, onehop_op op, const uint64_t *operands,
                                int count)
{
    /* With the sign bit flipped, signed values compare as unsigned ones. */
    uint64_t sign = number_types[dtype].is_signed ? sign_bit(dtype) : 0;
    uint64_t result = operands[0];

    for (int i = 1; i < count; i++) {
        bool above = (operands[i] ^ sign) > (result ^ sign);
        if (op == ONEHOP_MAX || op == ONEHOP_MIN)
            result = above == (op == ONEHOP_MAX) ? operands[i] : result;
        else
            result = op == ONEHOP_PROD ? result * operands[i] : result + operands[i];
        result &= all_bits(dtype);
    }
    if (op != ONEHOP_AVG)
        return result;
    if (result & sign)
        return -((-result & all_bits(dtype)) / count) & all_bits(dtype);
    return result / count;
}

static double fold(onehop_op op, bool wide, double a, double b)
{
    if (isnan(a) || isnan(b))
        return NAN;
    if (op == ONEHOP_MAX || op == ONEHOP_MIN) {
        bool above = b > a || (b == a && signbit(a) && !signbit(b));
        return above == (op == ONEHOP_MAX) ? b : a;
    }
    if (op == ONEHOP_PROD)
        return wide ? a * b : (float)a * (float)b;
    return wide ? a + b : (float)a + (float)b;
}

/* NOLINTNEXTLINE(misc-no-recursion): as in the definition. */
static double pairwise(onehop_dtype dtype, onehop_op op, const uint64_t *operands, int count)
{
    int left = 1;

    if (count == 1)
        return number_value(dtype, operands[0]);
    while (2 * left < count)
        left *= 2;
    return fold(op, dtype == ONEHOP_F64, pairwise(dtype, op, operands, left),
                pairwise(dtype, op, operands + left, count - left));
}

uint64_t number_reduce_to(onehop_dtype result_dtype, onehop_dtype dtype, onehop_op op,
                          const uint64_t *operands, int count)
{
    if (!number_types[dtype].mantissa_bits)
        return reduce_integers(dtype, op, operands, count);

    double result = pairwise(dtype, op, operands, count);
    if (op == ONEHOP_AVG)
        result = dtype == ONEHOP_F64 ? result / count : (float)result / (float)count;
    return number_round(result_dtype, result);
}

uint64_t number_reduce(onehop_dtype dtype, onehop_op op, const uint64_t *operands, int count)
{
    return number_reduce_to(dtype, dtype, op, operands, count);
}

uint64_t number_load(onehop_dtype dtype, const void *array, size_t index)
{
    uint64_t bits = 0;

    memcpy(&bits, (const char *)array + index * number_types[dtype].bytes,
           number_types[dtype].bytes);
    return bits;
}

void number_store(onehop_dtype dtype, void *array, size_t index, uint64_t bits)
{
    memcpy((char *)array + index * number_types[dtype].bytes, &bits, number_types[dtype].bytes);
}
