/* Floating-point formats. A double holds every value of every one of them exactly. */
#ifndef SIM_PTX_FORMATS_H
#define SIM_PTX_FORMATS_H

#include "program.h"

typedef union {
    float value;
    uint32_t bits;
} ptx_float;

typedef union {
    double value;
    uint64_t bits;
} ptx_double;

static inline float as_float(uint64_t bits)
{
    return (ptx_float){.bits = (uint32_t)bits}.value;
}

static inline double as_double(uint64_t bits)
{
    return (ptx_double){.bits = bits}.value;
}

static inline uint32_t bits_of_float(float value)
{
    return (ptx_float){.value = value}.bits;
}

static inline uint64_t bits_of_double(double value)
{
    return (ptx_double){.value = value}.bits;
}

/* As a GPU's arithmetic gives it: every NaN is the same one. */
static inline uint32_t float_result(float value)
{
    return __builtin_isnan(value) ? INT32_MAX : bits_of_float(value);
}

static inline unsigned element_bits(ptx_type type)
{
    return 1 + ptx_types[type].exponent_bits + ptx_types[type].fraction_bits;
}

/* The value of the lowest element of `bits`. Honours MOD_FTZ. */
double ptx_widen(ptx_type type, uint64_t bits, uint32_t modifiers);

/* Rounds once to one element of the type. Honours the rounding modes (nearest even without one),
 * MOD_FTZ, MOD_SAT, MOD_SATFINITE and MOD_RELU. */
uint64_t ptx_narrow(ptx_type type, double value, uint32_t modifiers);

/* The <fenv.h> rounding mode that the modifiers ask for. */
int ptx_host_rounding(uint32_t modifiers);

#endif
