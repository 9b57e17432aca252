/* The inside of a communicator, for core/ and for the programs. */
#ifndef OH_CORE_COMM_H
#define OH_CORE_COMM_H

#include <pthread.h>

#include "core/order.h"
#include "transport/transport.h"

typedef struct oh_held_call oh_held_call;
typedef struct oh_externals oh_externals;

struct onehop_comm {
    const oh_transport *transport; /* NULL where the GPUs cannot share memory */
    void *state;                   /* NULL then too, and on the CPU while suspended */
    const oh_transport *fallback;  /* NULL unless calls go to NCCL */
    void *fallback_state;
    oh_health *health; /* the team's, oh_suspended, or in a forked child one that has failed */
    oh_order *order;   /* NULL on the CPU */
    /* For paths.c. Written by one thread, read by any. */
    _Atomic uint64_t made[OH_CALL_CLASSES][OH_PATHS];
    _Atomic uint64_t external;
    bool has_just_declined;  /* so the external call that follows is counted already */
    oh_shape declined;       /* that call */
    oh_externals *externals; /* NULL until there is one */
    atomic_bool has_told_failure;
    /* For group.c: this communicator's part of one thread's open group. */
    struct {
        oh_held_call *calls;
        size_t count, capacity;
        size_t launched_at; /* the number of its latest launch among the thread's, or 0 */
        onehop_comm *next;
        uint64_t key; /* the same on all its ranks; a group launches in the order of these */
        int blocks;   /* the most that one of the calls takes, or 0 until that is asked */
        bool is_member, has_external;
        void *launch_stream;
    } group;
    oh_world world;
    /* The functions for any thread hold this for reading, and touch no team and no back end while
     * the health is oh_suspended. It is held for writing only to change between the two. */
    pthread_rwlock_t lock;
    /* What outlasts a team. */
    struct {
        char address[ONEHOP_ADDRESS_BYTES + 1]; /* so that one that is too long stays so */
        _Atomic int64_t timeout_ms;
        int64_t join_timeout_ms; /* or 0 */
        int (*wait_hook)(void *context);
        void *wait_context;
        bool holds_on_failure;
        bool has_joined, has_captured_nccl;
        bool is_changing;       /* a suspend or resume is under way */
        bool has_replayed;      /* a graph, while suspended */
        atomic_bool is_aborted; /* since a resume began */
        onehop_info info;       /* as of the last suspend */
    } kept;
    bool is_inherited;       /* by a forked child */
    char name[64];           /* for the log, or "" */
    onehop_comm *next_alive; /* for process.c */
};

/* comm.c. The health of every suspended communicator. */
extern oh_health oh_suspended;

static inline bool oh_is_suspended(const onehop_comm *comm)
{
    return comm->health == &oh_suspended;
}

/* fallback.c. Collective: creates or resumes the transport, and what takes the calls that it will
 * not. */
onehop_status oh_comm_connect(onehop_comm *comm, const oh_transport *transport);

/* external.c, for a GPU's communicator. `shape` is that of the call that was declined, or NULL. The
 * other two take NULL. */
void oh_externals_start(onehop_comm *comm, const oh_shape *shape);
void oh_externals_end(oh_externals *externals);
void oh_externals_close(oh_externals *externals);

/* process.c */
void oh_process_add(onehop_comm *comm);
void oh_process_remove(onehop_comm *comm);

static inline onehop_status oh_check_comm(const onehop_comm *comm)
{
    if (!comm)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the communicator is null");
    if (comm->is_inherited)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the communicator belongs to the process that this one was forked from");
    return ONEHOP_OK;
}

/* paths.c */
void oh_log_first_use(const onehop_comm *comm, const oh_call *call) __attribute__((cold));
/* Adds to the info's `calls` and `path_calls`. */
void oh_count_calls(onehop_comm *comm, onehop_info *info);
void oh_log_counts(onehop_comm *comm);

/* Gives the count as it was. Only the calling thread writes it, so this needs no locked add. */
static inline uint64_t oh_count_one(_Atomic uint64_t *count)
{
    const uint64_t before = atomic_load_explicit(count, memory_order_relaxed);

    atomic_store_explicit(count, before + 1, memory_order_relaxed);
    return before;
}

#endif
