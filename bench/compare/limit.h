/* What the machine allows two ranks, with no library: one exchange of a cache line, or the time to
 * read once what the other has just written, whichever is longer. */
#ifndef COMPARE_LIMIT_H
#define COMPARE_LIMIT_H

#include <stddef.h>

/* Beyond this, the data leaves the writer's cache, and a reader is no longer the limit. */
#define LIMIT_MOST_BYTES (1 << 20)

/* Both are collective. `bytes` must reach each rank from the other. Returns nanoseconds. */
void prepare_limit(void);
double time_limit(size_t bytes);

#endif
