/* What the drop-in keeps beside each of the application's communicators. The handle stays NCCL's.
 */
#ifndef OH_ADAPTER_NCCL_COMM_H
#define OH_ADAPTER_NCCL_COMM_H

#include <pthread.h>

#include "adapter/nccl/peers.h"
#include "adapter/nccl/rules.h"

#define OH_POLL_MICROSECONDS 200

typedef enum {
    OH_ON,            /* onehop is offered its calls */
    OH_PLAIN,         /* every call is NCCL's */
    OH_SET_UP_FAILED, /* and ONEHOP_FALLBACK=never forbids plain NCCL */
    OH_SUSPENDED,
    OH_CREATING, /* NCCL has not yet reported success, of a creation or of a change */
    OH_JOINING   /* it has, and onehop's side is running */
} oh_state;

typedef enum { OH_SUSPENDING, OH_RESUMING } oh_change;

/* What a call leaves for the end of the outermost group, in this order. NCCL's own end comes after
 * the first. */
typedef enum {
    OH_STOP_HOLDING,
    OH_END_CALLS,
    OH_START,
    OH_SUSPEND,
    OH_RESUME,
    OH_AWAIT,
    OH_FLUSH,
    OH_FORGET,
    OH_TASKS
} oh_task;

typedef struct oh_comm {
    /* table.c. A record is reused but never freed, so finding one takes no lock. */
    struct oh_comm *next;
    atomic_uint users;
    bool is_free;
    pthread_mutex_t
        lock; /* for `state`, and for calling NCCL from another thread than the user's */
    pthread_cond_t changed;

    /* From here on, all is zero in a new record. NCCL writes the handle, in the background for a
     * non-blocking split. It is NULL again from when NCCL may free it. */
    oh_nccl_comm handle;
    int number; /* for the log: counts this process's communicators */

    /* set_up.c writes these; `state` tells when they may be read. */
    _Atomic oh_state state;
    onehop_comm *onehop;
    int rank;
    struct {
        oh_presence presence;
        bool is_multi_host, is_required, is_awaited;
        bool spans_hosts, has_resumed_nccl;
        oh_change change;
        atomic_bool is_cancelled;
        int cause; /* why it is not onehop's, or why it could not be resumed; or 0 */
        char reason[OH_MESSAGE_BYTES];
    } set_up;

    /* create.c */
    struct {
        oh_digest key; /* a secret that all its ranks share, unless `lacks_key` */
        bool lacks_key;
        bool shares_with_child; /* so NCCL must order their calls, and gets all of them */
        oh_nccl_config config;
        struct oh_comm *parent;  /* only to compare */
        oh_nccl_comm *wanted_at; /* where the application waits for the handle, or NULL */
        unsigned splits;         /* made from it so far */
        oh_digest *shrinks;      /* likewise: whom each left out */
        size_t shrink_count;
    } family;

    /* calls.c */
    struct {
        struct oh_comm *next[OH_TASKS];
        bool in_group, has_passed;
        atomic_bool owes_end;   /* NCCL enqueues in the background, before onehop_external_end */
        _Atomic uint64_t plain; /* how many were made in OH_PLAIN */
    } calls;

    /* end.c */
    struct {
        atomic_bool is_flushing; /* since a non-blocking ncclCommFinalize or ncclCommRevoke */
        atomic_bool has_reported_failure;
    } end;
} oh_comm;

/* table.c. Each user keeps the record, and onehop's communicator, alive. The application is one,
 * from oh_comm_new until it ends the communicator. */

enum { OH_USER = 1, OH_CALLER = 1 << 16 /* a user that may be about to launch a kernel */ };

/* NULL, with the last error set, if there is no memory. */
oh_comm *oh_comm_new(void);
/* Adds a user to the handle's record, if it has one. */
oh_comm *oh_comm_find(oh_nccl_comm handle, unsigned user);
void oh_comm_release(oh_comm *comm, unsigned user);
/* For the one who took away the last user. */
void oh_comm_retire(oh_comm *comm);
/* Every record, free ones too, follows this one. */
oh_comm *oh_comm_first(void);

static inline oh_nccl_comm oh_comm_handle(const oh_comm *comm)
{
    return __atomic_load_n(&comm->handle, __ATOMIC_ACQUIRE);
}

/* A cleanup attribute, for a variable that holds an OH_USER. */
static inline void oh_comm_release_user(oh_comm *const *comm)
{
    if (*comm)
        oh_comm_release(*comm, OH_USER);
}
#define OH_RELEASED_ON_RETURN __attribute__((cleanup(oh_comm_release_user)))

/* calls.c */

/* Before a call of NCCL's that has no stream, and that a group may defer. */
void oh_group_admit(void);
/* Leaves a task, and a user, for the group's end. */
void oh_group_defer(oh_comm *comm, oh_task task);
bool oh_group_has(const oh_comm *comm, oh_task task);
/* After a call that was admitted: outside a group, does the tasks. Gives the call's result. */
int oh_group_conclude(int result);
bool oh_group_is_open(void);

/* The functions below that take a `result` are the tasks. Each gets NCCL's, and gives the
 * application's. */

/* set_up.c */

/* Before NCCL's creation. `rank` may be OH_ANY_RANK. */
void oh_set_up_announce(oh_comm *comm, int rank, bool shares_with_parent);
/* Set-up has a thread, since one caller may hold many ranks. Awaiting blocks only if NCCL has
 * finished. */
int oh_set_up_start(oh_comm *comm, int result);
int oh_set_up_await(oh_comm *comm, int result);
/* The same as starting, once NCCL has been told to suspend or resume. */
int oh_set_up_change(oh_comm *comm, oh_change change, int result);
/* The error of a call while suspended; or, unless `is_call`, of the communicator. */
int oh_set_up_report_suspended(oh_comm *comm, bool is_call);
/* Gives the application the handles that NCCL has made for the children of `parent`. */
void oh_deliver_children(const oh_comm *parent);

int oh_comm_make_ready(oh_comm *comm) __attribute__((cold));

/* Before a call on the communicator. Success leaves it OH_ON or OH_PLAIN, with no end owed. */
static inline int oh_comm_ready(oh_comm *comm)
{
    return comm->state <= OH_PLAIN && !comm->calls.owes_end ? OH_NCCL_SUCCESS
                                                            : oh_comm_make_ready(comm);
}

/* end.c */

/* NCCL's state of the communicator. If that is success, makes the end that is owed. */
int oh_comm_poll(oh_comm *comm, int *state);
/* oh_report, for a status that onehop's communicator gave. */
int oh_comm_report(oh_comm *comm, onehop_status status) __attribute__((cold));
/* Before NCCL's own abort: stops onehop's set-up and kernels, and leaves later calls to NCCL. */
void oh_comm_cancel(oh_comm *comm);
int oh_comm_stop_holding(oh_comm *comm, int result);
int oh_comm_flush(oh_comm *comm, int result);
int oh_comm_forget(oh_comm *comm, int result);

/* suspend.c */

int oh_comm_suspend(oh_comm *comm, int result);
int oh_comm_resume(oh_comm *comm, int result);

/* unused.c. Tells whoever would say at exit that the drop-in met no NCCL. */
void oh_mark_used(void);

#endif
