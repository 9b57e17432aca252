/* Small helpers of the stand-in driver. It is a test tool, so it aborts when the host fails it. */
#ifndef SIM_BASE_H
#define SIM_BASE_H

#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MILLISECOND INT64_C(1000000)

/* Prints one line on stderr, marked as the simulator's. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

__attribute__((returns_nonnull)) void *allocate(size_t bytes); /* zeroed */
__attribute__((returns_nonnull)) void *duplicate(const void *data, size_t bytes);

/* Makes room for element `count` of an array that only this function has sized. */
__attribute__((returns_nonnull)) void *grow(void *array, size_t count, size_t element_bytes);

int64_t now(void); /* monotonic nanoseconds */

/* Advances `state` and returns a well-mixed number. */
static inline uint64_t next_random(uint64_t *state)
{
    uint64_t value = *state += 0x9e3779b97f4a7c15U;
    value = (value ^ (value >> 32)) * 0xd6e8feb86659fd93U;
    return value ^ (value >> 32);
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

#endif
