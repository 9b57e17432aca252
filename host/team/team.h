/* The sockets between the ranks of one communicator: join, swap bytes and descriptors, notice a
 * departure, and hold the communicator's first error, which is relayed to every peer.
 *
 * One thread at a time makes the exchanges, in the same order on every rank. Each is bounded by the
 * timeout, and fails at once, naming the rank, if a rank that it needs has left or the communicator
 * has failed. The functions under "Health" are for any thread. */
#ifndef OH_TEAM_H
#define OH_TEAM_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/settings.h"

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

/* Tells the peers that this rank has left in good order. The watch goes on. */
void oh_team_goodbye(oh_team *team);

/* Says goodbye if that is still to do, stops the watch and frees everything. Needs no peer. */
void oh_team_close(oh_team *team);

/* Whether descriptors can pass between this rank and `peer`. True for the rank itself. */
bool oh_team_same_host(const oh_team *team, int peer);
bool oh_team_same_process(const oh_team *team, int peer);

/* Exchanges */

/* `all` receives world_size records of `bytes` each (at most 4 KiB), in rank order. */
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
    _Atomic int64_t timeout_ms;             /* for each wait; or ONEHOP_FOREVER */
} oh_health;

/* Valid until oh_team_close. */
const oh_health *oh_team_health(const oh_team *team);

/* A change of health, so the watch's hook runs. */
void oh_team_set_timeout(oh_team *team, int64_t timeout_ms);

/* Makes this the communicator's first error, unless it has one: logs it and relays it to every
 * peer, where it becomes the first error too. `culprit` is the rank it names, or -1. Either way,
 * sets this thread's last error to the first error and returns its status. */
onehop_status oh_team_fail(oh_team *team, onehop_status status, int culprit, const char *format,
                           ...) __attribute__((format(printf, 4, 5), cold));

/* oh_team_fail with the usual sentence, for a call that waited for `peer` in vain. */
onehop_status oh_team_fail_lost(oh_team *team, int peer);
onehop_status oh_team_fail_timeout(oh_team *team, int peer);

/* The first error; if there is one, it becomes this thread's last error. `culprit` may be NULL. */
onehop_status oh_team_status(oh_team *team, int *culprit);

/* Runs `hook` once now, after every change of health (on the thread that made it), and on the watch
 * thread every `period_ms` (0: never), before a departure or a relayed error is recorded too. Hooks
 * may run at the same time and may call oh_team_fail. Setting NULL waits for those running. */
void oh_team_watch(oh_team *team, void (*hook)(void *), void *context, int period_ms);

#endif
