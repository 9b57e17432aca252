/* The sockets between the ranks of one communicator: join, swap bytes and descriptors, notice a
 * departure, and hold the communicator's first error, which is relayed to every peer.
 *
 * One thread at a time makes the exchanges, in the same order on every rank. Each is bounded by the
 * timeout, and fails at once, naming the rank, if a rank that it needs has left or the communicator
 * has failed. The functions under "Health" and "Long waits" are for any thread. */
#ifndef OH_TEAM_H
#define OH_TEAM_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/settings.h"
#include "core/call.h"

typedef struct oh_team oh_team;

typedef struct {
    int rank, world_size;
    const char *address; /* NULL: the settings' address, else derived from the launcher */
    /* The settings after the config has overridden them. Ranks that differ in an agreed one, in
     * world size, version or `terms`, or that share a rank, all get ONEHOP_ERR_MISMATCH. */
    const oh_settings *settings;
    const char *terms;               /* what else must agree, in words: "the CPU back end" */
    int64_t timeout_ms;              /* for joining alone; 0: the settings' */
    int (*wait_hook)(void *context); /* the config's, for joining and for every later wait */
    void *wait_context;
} oh_join;

/* Blocks until all ranks have joined, then starts the watch thread. */
onehop_status oh_team_join(const oh_join *join, oh_team **team);

/* Tells the peers that this rank has left in good order, and how. The watch goes on. */
void oh_team_goodbye(oh_team *team, bool is_suspending);

/* Says goodbye if that is still to do, stops the watch and frees everything. Needs no peer. */
void oh_team_close(oh_team *team);

/* Whether descriptors can pass between this rank and `peer`. True for the rank itself. */
bool oh_team_same_host(const oh_team *team, int peer);
bool oh_team_same_process(const oh_team *team, int peer);

/* Exchanges */

/* `all` receives world_size records of `bytes` each (at most 8 KiB), in rank order. */
onehop_status oh_team_all_gather(oh_team *team, const void *mine, void *all, size_t bytes);

/* Every rank offers a descriptor, or -1. all[r] receives a new close-on-exec descriptor for rank
 * r's, the caller's own included, or -1 where there was none, the rank is on another host, or the
 * system refused to pass it. The caller closes them. On failure none is left open. */
onehop_status oh_team_all_gather_fds(oh_team *team, int mine, int *all);

/* Ends a step that can fail on some ranks. *agreed is ONEHOP_OK if `mine` was on all; otherwise it
 * is the lowest failing rank's status, and the last error is "rank 5: <its last error>" on every
 * rank. The communicator does not fail. The return value is that of the exchange itself. */
onehop_status oh_team_agree(oh_team *team, onehop_status mine, onehop_status *agreed);

/* A barrier in two halves, so that one thread can arrive for many ranks, many times, before it
 * waits. Arriving never waits for a peer; each wait answers one arrival. */
onehop_status oh_team_arrive(oh_team *team);
onehop_status oh_team_wait(oh_team *team);

/* Health */

/* A link that ends with no goodbye is most likely a death, but the rank may live on, cut off. */
enum { OH_PRESENT, OH_SAID_GOODBYE, OH_CUT_OFF };

/* A departure is not yet a failure: it fails only a wait that still needs that rank. */
typedef struct {
    _Atomic uint32_t status;                /* the first error, or ONEHOP_OK */
    _Atomic uint8_t left[ONEHOP_MAX_RANKS]; /* one of those three */
    atomic_bool has_unreachable;            /* one was cut off by the network, and may live on */
    _Atomic int64_t timeout_ms;             /* for each wait; or ONEHOP_FOREVER */
    int (*wait_hook)(void *context);
    void *wait_context;
    /* For the core to set, so that ranks can compare their calls after a stall. */
    _Atomic uint64_t calls; /* made so far; oh_team_record counts its own */
    atomic_bool has_graphs;
} oh_health;

/* Valid until oh_team_close. */
oh_health *oh_team_health(oh_team *team);

/* Makes this the communicator's first error, unless it has one: logs it and relays it to every
 * peer, where it becomes the first error too. `culprit` is the rank it names, or -1. Either way,
 * sets this thread's last error to the first error and returns its status. */
onehop_status oh_team_fail(oh_team *team, onehop_status status, int culprit, const char *format,
                           ...) __attribute__((format(printf, 4, 5), cold));

/* oh_team_fail with the usual sentence, for a call that waited for `peer` in vain. */
onehop_status oh_team_fail_lost(oh_team *team, int peer);

/* oh_team_fail for ranks that made different `calls`, one for each rank: see oh_find_odd_rank. */
onehop_status oh_team_fail_mismatch(oh_team *team, const oh_signature *calls);

/* Asks the config's wait hook, on a thread of the caller's that waits. It may fail the
 * communicator. */
onehop_status oh_team_ask_wait_hook(oh_team *team);

/* The first error; if there is one, it becomes this thread's last error. `culprit` may be NULL. */
onehop_status oh_team_status(oh_team *team, int *culprit);

/* *word, which a device reads, becomes 1 when the communicator fails: before any peer hears of
 * that, and before oh_team_status tells it. There is room for two. */
void oh_team_add_stop_word(oh_team *team, uint32_t *word);
void oh_team_remove_stop_word(oh_team *team, const uint32_t *word);

/* Whether every peer has left, or has said that it has failed and so has set its stop words. */
bool oh_team_all_have_failed(oh_team *team);

/* Returns once all that had reached this host's sockets has been read. */
void oh_team_catch_up(oh_team *team);

/* Runs `hook` once now, after every change of health (on the thread that made it), and on the watch
 * thread every `period_ms` (0: never), before a departure or a relayed error is recorded too. Hooks
 * may run at the same time and may call oh_team_fail. Setting NULL waits for those running. */
void oh_team_watch(oh_team *team, void (*hook)(void *), void *context, int period_ms);

/* Long waits */

/* A rank may be in one wait of each kind. */
typedef enum {
    OH_WAIT_OWN,       /* a kernel of ours, or a CPU call */
    OH_WAIT_NCCL,      /* the device is in a call of the fallback's */
    OH_WAIT_HAND_OVER, /* the host is, as NCCL connects at first use */
    OH_WAIT_EXTERNAL,
    OH_WAIT_BARRIER,
    OH_WAIT_EXCHANGE,
    OH_WAIT_KINDS
} oh_wait_kind;

typedef struct {
    oh_wait_kind kind;
    uint64_t id;       /* a new one starts a new wait */
    oh_signature call; /* or OH_NO_CALL */
    /* Whose part has not come. Of NCCL's calls: who is known to have died without doing it. */
    bool lacks[ONEHOP_MAX_RANKS];
} oh_wait;

/* Call it at least every 50 ms while a wait lasts. It warns and times out, and finds ranks that are
 * stuck in different calls. If the wait is to end, it fails the communicator and gives its status.
 */
onehop_status oh_team_still_waiting(oh_team *team, const oh_wait *wait);
/* Unless it `is_over`, the wait may be seen again, and its time has then run on. */
void oh_team_not_waiting(oh_team *team, oh_wait_kind kind, bool is_over);

/* Counts and records a call that does not compare itself with the peers': one that goes to NCCL, a
 * barrier, or a refused one. `calls_ahead` come before it, but have yet to be counted. */
void oh_team_record(oh_team *team, const oh_shape *shape, bool is_external, size_t calls_ahead);

/* How far the device is in the fallback's calls, by their numbers, which wrap. */
typedef struct {
    uint32_t started, ended;
    uint32_t refused;  /* the last refused one that has started */
    uint32_t released; /* the last of those that every rank is known to have refused */
} oh_nccl_progress;

void oh_team_set_nccl_progress(oh_team *team, const oh_nccl_progress *progress);
/* Sends that, and the recorded calls, to every peer as the process exits. A goodbye does so too. */
void oh_team_report_exit(oh_team *team);
/* Whether every rank has said that this call of the fallback's is a refused one. */
bool oh_team_all_refused(oh_team *team, uint32_t number);

#endif
