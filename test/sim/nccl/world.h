/* The network of one communicator: a memfd that all its ranks map. It is no GPU's memory, so hosts,
 * peer access and broken links mean nothing to it. */
#ifndef SIM_NCCL_WORLD_H
#define SIM_NCCL_WORLD_H

#include "entry.h"
#include "test/sim/driver/wakeup.h"

enum { MAX_RANKS = 128, RECORD_BYTES = 64, SLICE_BYTES = 128 << 10, SLOTS = 2 };

/* What an ncclUniqueId holds. */
struct world_id {
    uint64_t magic, nonce;
    struct locator memory;
};

/* What both ends of a message must agree on. */
struct label {
    int32_t function, type, op, root;
    uint64_t bytes;
};

/* A queue from one rank to another. */
struct channel {
    atomic_bool has_sender, has_receiver;
    _Atomic uint64_t sent, received;
    struct label labels[SLOTS];
    _Alignas(64) char slots[SLOTS][SLICE_BYTES];
};

/* One rank's view. Its waits end with an error once `*stop` is set. */
struct world {
    struct world_id id;
    int rank, size;
    struct world_header *shared;
    size_t bytes;
    struct wakeup *wakeups[MAX_RANKS];
};

/* An id works until its process ends or forgets it. */
ncclResult_t world_make_id(struct world_id *id);
void world_forget_id(const struct world_id *id); /* does nothing in other processes */

/* Takes `id`, `rank` and `size` from the world, and returns once every rank has come. */
ncclResult_t world_join(struct world *world, const atomic_bool *stop);
void world_leave(struct world *world);

/* An all-gather of up to RECORD_BYTES among the hosts of the ranks that are not `absent` (or NULL).
 */
ncclResult_t world_exchange(struct world *world, const void *own, void *all, size_t bytes,
                            const bool *absent, const atomic_bool *stop);

struct channel *world_ring(const struct world *world, int from); /* to the next rank */
struct channel *world_pair(const struct world *world, int from, int to);

ncclResult_t world_await(struct world *world, const atomic_bool *flag, const atomic_bool *stop);
void world_wake_hosts(struct world *world);
void world_wake_kernel(struct world *world, int rank); /* under the driver's lock */

#endif
