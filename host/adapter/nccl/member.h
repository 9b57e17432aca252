/* What the drop-in keeps beside each of the application's communicators. The handle stays NCCL's.
 */
#ifndef OH_ADAPTER_NCCL_MEMBER_H
#define OH_ADAPTER_NCCL_MEMBER_H

#include <pthread.h>

#include "adapter/nccl/request.h"
#include "adapter/nccl/roll.h"
#include "core/call.h"
#include "core/order.h"

typedef enum {
    OH_ON,            /* qualifying calls are ours */
    OH_PLAIN,         /* every call is NCCL's */
    OH_SETUP_REFUSED, /* ONEHOP_FALLBACK=never, and our set-up failed */
    OH_CREATING,      /* NCCL has not yet reported success */
    OH_JOINING        /* it has, and our set-up is running */
} oh_stage;

/* What waits for the end of the outermost group, in this order. */
typedef enum { OH_START, OH_AWAIT, OH_FLUSH, OH_RETIRE, OH_DUTIES } oh_duty;

/* For one collective, type and operation. The library's limits are sizes, so its answer for one
 * count holds for all on that side of it, and need not be asked again. */
typedef struct {
    size_t ours_up_to, declined_from; /* 0 until one is known */
} oh_known;

typedef struct oh_member {
    _Atomic oh_stage stage;
    atomic_bool busy; /* a thread is in a call on it, or in a group that holds one */
    atomic_bool owed; /* NCCL is enqueueing in the background, so oh_order_end is still to come */
    onehop_comm *ours;
    _Atomic uint64_t passed; /* of the three collectives, those that went to NCCL */
    unsigned explained;      /* a bit for each kind of them that has been logged */
    oh_order *order;
    oh_known known[ONEHOP_REDUCE_SCATTER + 1][OH_DTYPE_COUNT][OH_OP_COUNT];

    /* In a thread's open group */
    struct oh_member *next_in_group, *next_with[OH_DUTIES];
    bool grouped, has_passed;
    oh_request *held;
    size_t held_count, held_capacity;
    CUstream launch;

    /* Its life */
    oh_nccl_comm handle;     /* NULL until it is in the table */
    oh_nccl_comm made;       /* where NCCL puts it, in the background for a non-blocking split */
    oh_nccl_comm *wanted_at; /* where the application waits for it, or NULL */
    oh_nccl_comm parent;     /* only to compare */
    oh_digest key;           /* the same on every rank, and a secret */
    unsigned splits;         /* made from it so far */
    oh_digest *shrinks;      /* likewise: whom each left out */
    size_t shrink_count;
    int number, rank; /* for the log; the number counts this process's communicators */
    oh_roll roll;
    int device;
    bool multi_host, strict, keyless, awaited;
    atomic_bool flushing; /* since ncclCommFinalize or ncclCommRevoke */
    atomic_int flushers;  /* threads that will wait for its kernels; an abort must not free it */
    onehop_status status; /* why it is not ours */
    char reason[OH_MESSAGE_BYTES];

    pthread_mutex_t lock; /* for the stage and `owed`, and for calling NCCL during set-up */
    pthread_cond_t changed;
    atomic_bool cancelled; /* set-up must no longer touch the handle */
    atomic_bool working;   /* the set-up thread lives */
    bool retired;
    struct oh_member *next;
} oh_member;

/* member.c: the table. Finding takes no lock, so an entry is reused but never freed. */

typedef struct oh_entry {
    _Atomic oh_nccl_comm handle;
    oh_member *_Atomic member;
    struct oh_entry *next;
} oh_entry;

#define OH_BUCKET_BITS 8
extern oh_entry *_Atomic oh_buckets[1 << OH_BUCKET_BITS];

static inline oh_entry *_Atomic *oh_bucket(oh_nccl_comm handle)
{
    return &oh_buckets[(uintptr_t)handle * UINT64_C(0x9e3779b97f4a7c15) >> (64 - OH_BUCKET_BITS)];
}

static inline oh_member *oh_member_find(oh_nccl_comm handle)
{
    for (oh_entry *entry = *oh_bucket(handle); entry && handle; entry = entry->next)
        if (entry->handle == handle)
            return entry->member;
    return NULL;
}

/* NULL, with the last error set, if there is no memory. */
oh_member *oh_member_new(void);

/* Enters in the table each member whose handle NCCL has made, and hands that to the application. */
void oh_members_publish(void);
/* Gives the handle, or NULL if NCCL has not made it yet. */
oh_nccl_comm oh_member_publish(oh_member *member);

/* Takes it out of the table before NCCL frees the handle, or puts it back if NCCL would not. */
void oh_member_show(oh_member *member, bool shown);

/* Frees it, and ends its children that NCCL never made: now, or once no thread is using them. */
void oh_member_retire(oh_member *member);
void oh_members_reap(void);

/* For programs that never destroy their communicators. Call it once CUDA has started. */
void oh_members_count_at_exit(void);

static inline void oh_member_use(oh_member *member, bool busy)
{
    atomic_store_explicit(&member->busy, busy, memory_order_release);
}

/* Unlike OH_ON, this outlasts a revoke. */
static inline bool oh_member_has_kernels(const oh_member *member)
{
    return !member->working && member->ours;
}

/* setup.c */

#define OH_POLL_MICROSECONDS 500

/* Before NCCL's creation: reads the settings and takes a seat. With no `key`, it cannot meet. */
void oh_setup_announce(oh_member *member, const oh_digest *key, int rank);

/* After it, given its result: starts our set-up on a thread, since one caller may hold many ranks.
 * Awaiting gives the result for the application, and blocks only if NCCL has finished. */
int oh_setup_start(oh_member *member, int result);
int oh_setup_await(oh_member *member, int result);

int oh_member_settle(oh_member *member) __attribute__((cold));

/* Before a call on the communicator. Success leaves it OH_ON or OH_PLAIN, with nothing owed. */
static inline int oh_member_ready(oh_member *member)
{
    return member->stage <= OH_PLAIN && !member->owed ? OH_NCCL_SUCCESS : oh_member_settle(member);
}

/* ending.c */

/* Before NCCL's own abort: stops our set-up and our kernels, and leaves later calls to NCCL. */
void oh_member_cancel(oh_member *member);
int oh_member_flush(oh_member *member, int result);

/* NCCL's state of the communicator. If that is success, pays what is owed. Takes the lock. */
int oh_member_poll(oh_member *member, int *state);

#endif
