#include "arithmetic.h"

#include <math.h>
#include <string.h>

#define INLINE __attribute__((always_inline)) static inline

enum { FLOAT_FRACTION = 23, FLOAT_BIAS = 127, FLOAT_INFINITY = 0x7f800000 };

/* The 8-bit formats saturate, and e4m3 has no infinity: its top exponent holds numbers. */
struct format {
    int exponent, fraction;
};

#define HALF ((struct format){5, 10})
#define BFLOAT ((struct format){8, 7})
#define E4M3 ((struct format){4, 3})
#define E5M2 ((struct format){5, 2})

union pun {
    uint32_t bits;
    float value;
};

INLINE uint32_t bits_of(float value)
{
    return (union pun){.value = value}.bits;
}

INLINE float float_of(uint32_t bits)
{
    return (union pun){.bits = bits}.value;
}

INLINE uint32_t nan_of(struct format format)
{
    return (1U << (format.exponent + format.fraction)) - 1;
}

INLINE uint32_t largest_of(struct format format)
{
    return nan_of(format) - (format.exponent == 4 ? 1 : 1U << format.fraction);
}

/* What a float's exponent field exceeds the format's by. */
INLINE uint32_t excess_of(struct format format)
{
    return FLOAT_BIAS + 1 - (1U << (format.exponent - 1));
}

INLINE float widen(uint32_t code, struct format format)
{
    uint32_t magnitude = code & nan_of(format);
    uint32_t moved = magnitude << (FLOAT_FRACTION - format.fraction);
    float value = float_of(moved) * float_of((FLOAT_BIAS + excess_of(format)) << FLOAT_FRACTION);
    uint32_t bits = magnitude > largest_of(format) ? moved | FLOAT_INFINITY : bits_of(value);
    return float_of(bits | code >> (format.exponent + format.fraction) << 31);
}

INLINE uint32_t narrow(float value, struct format format)
{
    int dropped = FLOAT_FRACTION - format.fraction;
    uint32_t magnitude = bits_of(value) & INT32_MAX;
    uint32_t excess = excess_of(format) << FLOAT_FRACTION;
    uint32_t normal =
        (magnitude - excess + (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    /* The last place of this float is the format's smallest number, so adding it rounds. */
    uint32_t anchor = excess + ((1U + dropped) << FLOAT_FRACTION);
    uint32_t subnormal = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
    uint32_t code = magnitude < excess + (1U << FLOAT_FRACTION) ? subnormal : normal;
    uint32_t top = largest_of(format) + (nan_of(format) > INT8_MAX);
    code = (code < top ? code : top) | bits_of(value) >> 31 << (format.exponent + format.fraction);
    return magnitude > FLOAT_INFINITY ? nan_of(format) : code;
}

#define SAME(value, format) (value)
#define UNSIGNED(value, format) ((uint64_t)(value)) /* so that overflow wraps */

/* X(type, how it is stored, how it is widened for sums and for comparisons, narrowed, format) */
#define INTEGER_TYPES(X)                                                                           \
    X(ncclInt8, int8_t, UNSIGNED, SAME, SAME, 0)                                                   \
    X(ncclUint8, uint8_t, UNSIGNED, SAME, SAME, 0)                                                 \
    X(ncclInt32, int32_t, UNSIGNED, SAME, SAME, 0)                                                 \
    X(ncclUint32, uint32_t, UNSIGNED, SAME, SAME, 0)                                               \
    X(ncclInt64, int64_t, UNSIGNED, SAME, SAME, 0)                                                 \
    X(ncclUint64, uint64_t, UNSIGNED, SAME, SAME, 0)
#define FLOAT_TYPES(X)                                                                             \
    X(ncclFloat16, uint16_t, widen, widen, narrow, HALF)                                           \
    X(ncclFloat32, float, SAME, SAME, SAME, 0)                                                     \
    X(ncclFloat64, double, SAME, SAME, SAME, 0)                                                    \
    X(ncclBfloat16, uint16_t, widen, widen, narrow, BFLOAT)                                        \
    X(ncclFloat8e4m3, uint8_t, widen, widen, narrow, E4M3)                                         \
    X(ncclFloat8e5m2, uint8_t, widen, widen, narrow, E5M2)
#define ALL_TYPES(X) INTEGER_TYPES(X) FLOAT_TYPES(X)

#define EACH(element, value)                                                                       \
    for (size_t i = 0; i < count; i++)                                                             \
    ((element *)data)[i] = (element)(value)
#define AT(element, array) (((const element *)(array))[i])
#define PICK(element, value, format, beats)                                                        \
    (value(AT(element, other), format) beats value(AT(element, data), format) ||                   \
             isnan((double)value(AT(element, data), format))                                       \
         ? AT(element, other)                                                                      \
         : AT(element, data))

size_t type_bytes(ncclDataType_t type)
{
#define BYTES(name, element, ...) [name] = sizeof(element),
    static const size_t bytes[] = {ALL_TYPES(BYTES)};
    return bytes[type];
}

void combine(ncclDataType_t type, ncclRedOp_t op, void *data, const void *other, size_t count)
{
#define COMBINE(name, element, in, value, out, format)                                             \
    if (type == (name) && op == ncclSum)                                                           \
        EACH(element,                                                                              \
             out(in(AT(element, data), format) + in(AT(element, other), format), format));         \
    if (type == (name) && op == ncclProd)                                                          \
        EACH(element,                                                                              \
             out(in(AT(element, data), format) * in(AT(element, other), format), format));         \
    if (type == (name) && op == ncclMax)                                                           \
        EACH(element, PICK(element, value, format, >));                                            \
    if (type == (name) && op == ncclMin)                                                           \
        EACH(element, PICK(element, value, format, <));
    ALL_TYPES(COMBINE)
}

void scale(ncclDataType_t type, void *data, uint64_t factor_bits, size_t count)
{
#define SCALE(name, element, in, value, out, format)                                               \
    if (type == (name)) {                                                                          \
        element factor;                                                                            \
        memcpy(&factor, &factor_bits, sizeof factor);                                              \
        EACH(element, out(in(AT(element, data), format) * in(factor, format), format));            \
    }
    ALL_TYPES(SCALE)
}

void divide(ncclDataType_t integer_type, void *data, int divisor, size_t count)
{
#define DIVIDE(name, element, ...)                                                                 \
    if (integer_type == (name))                                                                    \
        EACH(element, AT(element, data) / divisor);
    INTEGER_TYPES(DIVIDE)
}

uint64_t reciprocal_bits(ncclDataType_t float_type, int number)
{
    uint64_t bits = 0;
#define RECIPROCAL(name, element, in, value, out, format)                                          \
    if (float_type == (name))                                                                      \
        memcpy(&bits, &(element){(element)out(1.0 / number, format)}, sizeof(element));
    FLOAT_TYPES(RECIPROCAL)
    return bits;
}
