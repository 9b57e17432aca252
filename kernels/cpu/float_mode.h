/* The default floating-point mode, whatever the caller has set: round to nearest even, keep
 * subnormals, trap nothing. Done by hand because <fenv.h> needs libm and has no flush-to-zero. */
#ifndef OH_CPU_FLOAT_MODE_H
#define OH_CPU_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)
typedef uint32_t oh_float_mode;
#define OH_FLOAT_MODE_DEFAULT 0x1f80u
#define OH_FLOAT_MODE_FLAGS 0x3fu /* which exceptions have occurred: no part of the mode */
#define OH_FLOAT_MODE_READ(mode) __asm__ volatile("stmxcsr %0" : "=m"(mode))
#define OH_FLOAT_MODE_WRITE(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory")
#elif defined(__aarch64__)
typedef uint64_t oh_float_mode;
#define OH_FLOAT_MODE_DEFAULT 0u
#define OH_FLOAT_MODE_FLAGS 0u
#define OH_FLOAT_MODE_READ(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define OH_FLOAT_MODE_WRITE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")
#else
#error "onehop builds on x86-64 and AArch64"
#endif

/* Returns the caller's mode, for oh_float_mode_leave. */
static inline oh_float_mode oh_float_mode_enter(void)
{
    const oh_float_mode standard = OH_FLOAT_MODE_DEFAULT;
    oh_float_mode callers;

    OH_FLOAT_MODE_READ(callers);
    if ((callers & ~OH_FLOAT_MODE_FLAGS) != standard)
        OH_FLOAT_MODE_WRITE(standard);
    return callers;
}

static inline void oh_float_mode_leave(oh_float_mode callers)
{
    if ((callers & ~OH_FLOAT_MODE_FLAGS) != OH_FLOAT_MODE_DEFAULT)
        OH_FLOAT_MODE_WRITE(callers);
}

#endif
