/* Physical device memory: a memfd, which other processes can map too.
 *
 * A page gets its contents (garbage, or a memset's pattern) only when it is first touched, so
 * memory that is never used costs nothing. */
#ifndef SIM_MEMORY_H
#define SIM_MEMORY_H

#include "wakeup.h"

#include <cuda.h>
#include <pthread.h>
#include <sys/queue.h>

enum { GRANULARITY = 2 << 20, NO_GPU = -1 };

struct context;
struct team;

/* At the start of the memfd, so shared by every process that maps it. */
struct memory_header {
    uint64_t magic;
    uint64_t bytes;
    int gpu; /* NO_GPU for a multicast object, whose contents are its table of bindings */
    int host;
    unsigned handle_types;
    struct locator wakeup; /* of the process that made it */
    atomic_bool revoked;   /* its owner has called cuMemFree */
    pthread_mutex_t lock;  /* for filling pages */
};

/* One process's view. It has one for each memfd, however often that is imported. */
struct memory {
    int references;
    struct locator locator;
    uint64_t physical;
    struct memory_header *header;
    _Atomic uint64_t *filled; /* a bit for each page */
    uint64_t *patterns;       /* for each page not yet filled */
    char *data;
    struct context *charged; /* NULL if imported */
    struct wakeup *wakeup;
    struct team *team; /* of a multicast object */
    bool must_wake;
    LIST_ENTRY(memory) link;
    SLIST_ENTRY(memory) wake_link;
};

/* Each of these gives one reference. A NULL `device` makes a multicast object. */
CUresult memory_create(struct context *device, uint64_t bytes, unsigned handle_types,
                       struct memory **result);
struct memory *memory_import(int descriptor); /* leaves it open; NULL unless it is ours */
struct memory *memory_open(const struct locator *locator); /* NULL if it is gone */

struct memory *memory_retain(struct memory *memory);
void memory_release(struct memory *memory);

/* Fills the page at `offset`, and narrows [*start, *end) to filled pages around it. */
void memory_reach(struct memory *memory, uint64_t offset, uint64_t *start, uint64_t *end);

/* Fills a range's pages and returns its address. `overwrite` promises to write all of it. */
char *memory_touch(struct memory *memory, uint64_t offset, uint64_t bytes, bool overwrite);

/* Byte i of the memory gets byte i % 4 of the pattern. */
void memory_set(struct memory *memory, uint64_t offset, uint64_t bytes, uint32_t pattern);
void fill_pattern(char *address, uint64_t bytes, uint32_t pattern);

/* Notes that the memory may be stored to; then wakes the owners of all that was noted. */
void memory_note_store(struct memory *memory);
void memory_wake_owners(void);

#endif
