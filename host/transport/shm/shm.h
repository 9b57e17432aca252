/* The CPU back end's state, and what its files call in each other.
 *
 * Each pair of ranks has two slots, and each of the two holds one at a time. In an exchange, a rank
 * hands every peer the slot that it holds for it, and takes the peer's. So a rank only ever touches
 * what it holds, and it writes into the cache lines that it has just read.
 *
 * A pair has such slots in two sizes, and an exchange moves only those that its call uses. So a
 * barrier or a short call leaves each rank the long slots that it has cached. */
#ifndef OH_SHM_H
#define OH_SHM_H

#include "kernels/cpu/kernels.h"
#include "transport/transport.h"

#define OH_SHM_LINE_BYTES 64
#define OH_SHM_INLINE_BYTES 48
/* A fusion's sums wait here: at least one row. */
#define OH_SHM_SCRATCH_BYTES (sizeof(float) * ONEHOP_MAX_HIDDEN_SIZE)

/* The cache line that hands a slot over. Lines are two apart, since CPUs fetch them in pairs. */
typedef struct {
    _Alignas(2 * OH_SHM_LINE_BYTES) _Atomic uint32_t epoch; /* of the last exchange; stored last */
    uint32_t kind;                                          /* with `count`, the call's signature */
    uint64_t count;
    char data[OH_SHM_INLINE_BYTES]; /* data that fits here takes the slot's place */
} oh_shm_header;

/* How a rank waits. It seldom changes, so the peers read it from their own caches. */
typedef struct {
    /* 1 + the rank whose header this one may be asleep on, or 0. */
    _Alignas(2 * OH_SHM_LINE_BYTES) _Atomic uint32_t awaited;
    _Atomic int cpu; /* where it was last seen */
    /* For how many calls it has sent the hubs its part. Only a long wait reads this. */
    _Alignas(OH_SHM_LINE_BYTES) _Atomic uint32_t hub_calls;
    atomic_bool has_warned; /* in rank 0's: some rank has, of the placement */
} oh_shm_waiter;

/* The headers that a rank holds between two exchanges, by peer. */
typedef struct {
    oh_shm_header *headers[ONEHOP_MAX_RANKS];
    char *inlined[ONEHOP_MAX_RANKS]; /* each one's data; this rank's entry points at its input */
} oh_shm_headers;

typedef enum { OH_SHM_SHORT_SLOTS, OH_SHM_LONG_SLOTS, OH_SHM_NO_SLOTS } oh_shm_slot_size;

/* What follows from the CPUs that the ranks may use when they join. */
typedef struct {
    int hubs;         /* where ranks outnumber CPUs, one for each CPU: the lowest ranks. Else 0 */
    int most_threads; /* this rank's share of CPUs that other ranks may use too */
    bool has_pools;   /* some rank may use more than one thread */
} oh_shm_placement;

typedef struct {
    int rank, world_size;
    uint32_t epoch;                  /* of the last exchange; its parity picks from `held` */
    uint32_t refusals;               /* calls refused since then */
    oh_signature call;               /* of the one that is running */
    oh_shm_slot_size slot_size;      /* that it uses */
    bool turns[OH_SHM_NO_SLOTS + 1]; /* by size, the parity of its exchanges; picks from `slots` */
    const oh_cpu_kernels *kernels;
    size_t short_slot_bytes;
    size_t slot_bytes;      /* as much of a long slot as one thread uses */
    size_t wide_slot_bytes; /* all of it: more only if some rank has a pool */
    size_t round_bytes;     /* as much as the running call uses */
    int threads;            /* of the running call */
    oh_shm_placement placement;
    size_t one_shot_bytes;              /* the largest all-reduce that is one-shot */
    unsigned spins;                     /* before a wait takes its slow path */
    unsigned yield_ban, next_yield_ban; /* in waits: see wait.c */
    uint64_t shared_waits;
    const oh_world *world;
    char *memory; /* every rank's region, in rank order */
    size_t region_bytes;
    oh_shm_waiter *waiters[ONEHOP_MAX_RANKS];
    oh_shm_headers held[2];
    char *slots[OH_SHM_NO_SLOTS][2][ONEHOP_MAX_RANKS];
    _Alignas(OH_SHM_LINE_BYTES) char scratch[OH_SHM_SCRATCH_BYTES];
    char spare[OH_SHM_SCRATCH_BYTES]; /* for terms during a sum, and the sink's after it */
} oh_shm;

/* memory.c */

/* Sets the sizes of slots and regions, the same on every rank. */
onehop_status oh_shm_lay_out(oh_shm *shm);
/* Collective. Sets memory, waiters, held and slots. oh_shm_unmap follows, even after a failure. */
onehop_status oh_shm_map(oh_shm *shm);
void oh_shm_unmap(oh_shm *shm);

/* wait.c */

/* The slow part of a wait for `peer`'s side of the current exchange, in which this rank hears from
 * the peers below `senders`. Fails the communicator. */
onehop_status oh_shm_wait(oh_shm *shm, int peer, int senders);
/* Wakes the peer that sleeps on a header which this rank has just sent. */
void oh_shm_wake(oh_shm *shm, oh_shm_header *header);

/* placement.c */

/* Collective. */
onehop_status oh_shm_find_placement(const oh_world *world, oh_shm_placement *placement);
/* Puts the CPU that this rank is on in its waiter, and returns it. */
int oh_shm_tell_cpu(oh_shm *shm);
/* For a wait whose peer needs this rank's CPU. After many, it warns if the binding is to blame. */
void oh_shm_count_shared_wait(oh_shm *shm);

/* small.c */

onehop_status oh_shm_run(void *state, const oh_call *call);

/* collectives.c */

/* The calls whose data does not fit in the headers. `bytes` is oh_shape_bytes. */
onehop_status oh_shm_run_long(oh_shm *shm, const oh_call *call, size_t bytes);
bool oh_shm_is_two_shot(const oh_shm *shm, const oh_shape *shape);

/* threads.c */

/* oh_shm_run_long with as many threads as the pools have. */
onehop_status oh_shm_run_on_pool(oh_shm *shm, const oh_call *call, size_t bytes);
/* The kernels' loops, on the running call's threads. A relay with no input is a copy. */
void oh_shm_relay_on_pool(const oh_shm *shm, char *output, char *slot, const char *input,
                          char *input_copy, size_t bytes, bool stream);
void oh_shm_fold_on_pool(const oh_shm *shm, void (*loop)(const oh_fold *), const oh_fold *fold);

static inline oh_shm_headers *oh_shm_held(oh_shm *shm)
{
    return &shm->held[shm->epoch & 1];
}

/* Those that this rank holds for the running call, by peer. Its own entry is for its input. */
static inline char **oh_shm_slots(oh_shm *shm)
{
    return shm->slots[shm->slot_size][shm->turns[shm->slot_size]];
}

static inline bool oh_shm_shows(const oh_shm_header *header, uint32_t epoch)
{
    return atomic_load_explicit(&header->epoch, memory_order_acquire) == epoch;
}

static inline bool oh_shm_arrived(oh_shm *shm, int peer)
{
    return oh_shm_shows(oh_shm_held(shm)->headers[peer], shm->epoch);
}

#endif
