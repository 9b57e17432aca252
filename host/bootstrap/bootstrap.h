/* The sockets between the ranks of one communicator: join, swap bytes and descriptors, notice a
 * departure, and hold the communicator's first error, which is relayed to every peer.
 *
 * One thread at a time makes the exchanges, in the same order on every rank. Each is bounded by the
 * timeout, and fails at once, naming the rank, if a rank that it needs has left or the communicator
 * has failed. The functions under "Health" are for any thread. */
#ifndef OH_BOOTSTRAP_H
#define OH_BOOTSTRAP_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/settings.h"

typedef struct oh_bootstrap oh_bootstrap;

typedef struct {
    int rank, world_size;
    const char *address; /* NULL: the settings' address, else derived from the launcher */
    /* The settings after the config has overridden them. Ranks that differ in an agreed one, in
     * world size, version or `terms`, or that share a rank, all get ONEHOP_ERR_MISMATCH. */
    const oh_settings *settings;
    const char *terms; /* what else must agree, in words: "the CPU back end" */
} oh_join;

/* Blocks until all ranks have joined, then starts the watch thread. */
onehop_status oh_bootstrap_join(const oh_join *join, oh_bootstrap **bootstrap);

/* A fresh address for ranks within this host; unlike onehop_make_address, it opens no TCP port. */
onehop_status oh_bootstrap_local_address(char address[ONEHOP_ADDRESS_BYTES]);

/* Tells the peers that this rank has left in good order. The watch goes on. */
void oh_bootstrap_goodbye(oh_bootstrap *bootstrap);

/* Says goodbye if that is still to do, stops the watch and frees everything. Needs no peer. */
void oh_bootstrap_close(oh_bootstrap *bootstrap);

/* Whether descriptors can pass between this rank and `peer`. True for the rank itself. */
bool oh_bootstrap_same_host(const oh_bootstrap *bootstrap, int peer);
bool oh_bootstrap_same_process(const oh_bootstrap *bootstrap, int peer);

/* Exchanges */

/* `all` receives world_size records of `bytes` each (at most 4 KiB), in rank order. */
onehop_status oh_bootstrap_all_gather(oh_bootstrap *bootstrap, const void *mine, void *all,
                                      size_t bytes);

/* Every rank offers a descriptor, or -1. all[r] receives a new close-on-exec descriptor for rank
 * r's, the caller's own included, or -1 where there was none, the rank is on another host, or the
 * system refused to pass it. The caller closes them. On failure none is left open. */
onehop_status oh_bootstrap_all_gather_fds(oh_bootstrap *bootstrap, int mine, int *all);

/* Ends a step that can fail on some ranks. *agreed is ONEHOP_OK if `mine` was on all; otherwise it
 * is the lowest failing rank's status, and the last error is "rank 5: <its last error>" on every
 * rank. The communicator does not fail. The return value is that of the exchange itself. */
onehop_status oh_bootstrap_agree(oh_bootstrap *bootstrap, onehop_status mine,
                                 onehop_status *agreed);

/* A barrier in two halves, so that one thread can arrive for many ranks, many times, before it
 * waits. Arriving never waits for a peer; each wait answers one arrival. */
onehop_status oh_bootstrap_arrive(oh_bootstrap *bootstrap);
onehop_status oh_bootstrap_wait(oh_bootstrap *bootstrap);

/* Health */

/* A link that ends with no goodbye is most likely a death, but the rank may live on, cut off. */
enum { OH_PRESENT, OH_SAID_GOODBYE, OH_CUT_OFF };

/* A departure is not yet a failure: it fails only a wait that still needs that rank. */
typedef struct {
    _Atomic uint32_t status;                /* the first error, or ONEHOP_OK */
    _Atomic uint8_t left[ONEHOP_MAX_RANKS]; /* one of those three */
} oh_health;

/* Valid until oh_bootstrap_close. */
const oh_health *oh_bootstrap_health(const oh_bootstrap *bootstrap);

/* Makes this the communicator's first error, unless it has one: logs it and relays it to every
 * peer, where it becomes the first error too. `culprit` is the rank it names, or -1. Either way,
 * sets this thread's last error to the first error and returns its status. */
onehop_status oh_bootstrap_fail(oh_bootstrap *bootstrap, onehop_status status, int culprit,
                                const char *format, ...)
    __attribute__((format(printf, 4, 5), cold));

/* oh_bootstrap_fail with the usual sentence, for a call that waited for `peer` in vain. */
onehop_status oh_bootstrap_fail_lost(oh_bootstrap *bootstrap, int peer);
onehop_status oh_bootstrap_fail_timeout(oh_bootstrap *bootstrap, int peer);

/* The first error; if there is one, it becomes this thread's last error. `culprit` may be NULL. */
onehop_status oh_bootstrap_status(oh_bootstrap *bootstrap, int *culprit);

/* Runs `hook` once now, after every change of health (on the thread that made it), and on the watch
 * thread every `period_ms` (0: never), before a departure or a relayed error is recorded too. Hooks
 * may run at the same time and may call oh_bootstrap_fail. Setting NULL waits for those running. */
void oh_bootstrap_watch(oh_bootstrap *bootstrap, void (*hook)(void *), void *context,
                        int period_ms);

#endif
