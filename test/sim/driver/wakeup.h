/* How processes find each other's memory, and wake each other.
 *
 * A process whose kernels all spin sleeps on a futex. Whoever stores into its memory wakes it. */
#ifndef SIM_WAKEUP_H
#define SIM_WAKEUP_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Names a memfd for as long as its process keeps the descriptor open. */
struct locator {
    int32_t process, descriptor;
    uint64_t inode;
};

struct locator locator_of(int descriptor);
int locator_open(const struct locator *locator); /* a new descriptor, or -1 if it is gone */

struct wakeup {
    _Atomic uint32_t count, sleeping;
};

bool wakeup_set_up(void);
struct wakeup *wakeup_own(void);
struct locator wakeup_own_locator(void);

struct wakeup *wakeup_open(const struct locator *locator); /* NULL if it is gone, or our own */
void wakeup_close(struct wakeup *wakeup);

void wakeup_send(struct wakeup *wakeup);

/* Sleeps until a wake-up has been sent since `count` was read, for at most `nanoseconds` unless
 * that is negative. Only one thread may sleep on each. */
void wakeup_wait(struct wakeup *wakeup, uint32_t count, int64_t nanoseconds);

#endif
