/* How processes find each other's memory, and wake each other.
 *
 * A process whose kernels all spin sleeps on its bell. Whoever stores into its memory rings it. */
#ifndef SIM_BELL_H
#define SIM_BELL_H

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

struct bell {
    _Atomic uint32_t rings, sleeping;
};

bool bell_set_up(void);
struct bell *bell_own(void);
struct locator bell_own_locator(void);

struct bell *bell_open(const struct locator *locator); /* NULL if it is gone, or our own */
void bell_close(struct bell *bell);

void bell_ring(struct bell *bell);

/* Sleeps until the bell has rung since `rings` was read, for at most `nanoseconds` unless that is
 * negative. A bell has one sleeper. */
void bell_wait(struct bell *bell, uint32_t rings, int64_t nanoseconds);

#endif
