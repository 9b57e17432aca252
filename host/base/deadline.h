/* Moments on the monotonic clock, in nanoseconds, and waiting until one. */
#ifndef OH_BASE_DEADLINE_H
#define OH_BASE_DEADLINE_H

#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "base/clock.h"

#define OH_NEVER INT64_MAX

/* A negative timeout is forever. */
static inline int64_t oh_deadline(int64_t timeout_ms)
{
    return timeout_ms < 0 || timeout_ms > INT64_MAX / 2000000 ? OH_NEVER
                                                              : oh_now_ns() + timeout_ms * 1000000;
}

static inline int64_t oh_earlier(int64_t left, int64_t right)
{
    return left < right ? left : right;
}

static inline struct timespec oh_timespec(int64_t nanoseconds)
{
    return (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
}

/* poll() that goes on after a signal, or while the kernel is short of memory. It looks once even if
 * the deadline has passed. */
static inline int oh_poll(struct pollfd *watched, int count, int64_t deadline)
{
    for (int failures = 0;;) {
        int64_t left = deadline - oh_now_ns();
        struct timespec limit = oh_timespec(left > 0 ? left : 0);
        int ready = ppoll(watched, count, deadline == OH_NEVER ? NULL : &limit, NULL);
        if (ready >= 0 || (errno != EINTR && errno != ENOMEM))
            return ready;
        if (errno == ENOMEM && left <= 0 && failures++)
            return ready;
        if (errno == ENOMEM)
            usleep(1000);
    }
}

/* Sleeps between attempts, longer each time. *pause_ns starts at 0. */
static inline void oh_back_off(int64_t *pause_ns, int64_t deadline)
{
    *pause_ns = oh_earlier(*pause_ns + *pause_ns / 4 + 50000, 50000000);
    oh_poll(NULL, 0, oh_earlier(oh_now_ns() + *pause_ns, deadline));
}

#endif
