#ifndef OH_BASE_CLOCK_H
#define OH_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

/* For measuring. Limits on waits use the clock of deadline.h. */
static inline int64_t oh_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#endif
