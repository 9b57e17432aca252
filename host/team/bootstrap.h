/* One rank's part in the bootstrap that protocol.h describes. */
#ifndef OH_TEAM_BOOTSTRAP_H
#define OH_TEAM_BOOTSTRAP_H

#include "team/address.h"
#include "team/listener.h"
#include "team/protocol.h"

/* How much longer than its timeout a rank waits to be told who is to blame. */
#define OH_OUTCOME_PATIENCE_MS 1000
/* How long rank 0 tries for a port that is taken: by a job that is dying, or by a second rank 0. */
#define OH_PORT_PATIENCE_MS 3000

/* Fill in the first three fields, and zero the rest. */
typedef struct {
    const oh_settings *settings;
    oh_address address;
    oh_rank_info info;

    oh_contacts contacts;
    oh_link links[ONEHOP_MAX_RANKS]; /* to each peer; the caller's after a success */
    oh_listener listener;            /* where peers knock */
    int64_t deadline;
    int64_t warn_at; /* OH_NEVER once it has warned */
} oh_bootstrap;

/* The whole of it. On failure nothing is left open. */
onehop_status oh_bootstrap_run(oh_bootstrap *boot);

/* Opens the listener and writes it on the info. The link is NULL on the root itself. */
onehop_status oh_mesh_listen(oh_bootstrap *boot, const oh_link *root);

/* Links this rank to every other on the contacts. If one of `lifelines` hangs up, it stops early
 * and returns ONEHOP_OK: the outcome is waiting there. */
onehop_status oh_mesh_connect(oh_bootstrap *boot, struct pollfd *lifelines, int count);

#define oh_fail_left_early(rank)                                                                   \
    oh_fail(ONEHOP_ERR_PEER_LOST, "rank %d died or left while the ranks were joining", rank)
#define oh_fail_unlinked(boot, rank)                                                               \
    oh_fail(ONEHOP_ERR_TIMEOUT,                                                                    \
            "rank %d came, but did not finish joining within " OH_SECONDS_FORMAT, rank,            \
            OH_SECONDS((boot)->settings->timeout_ms))
#define oh_fail_late(boot)                                                                         \
    oh_fail(ONEHOP_ERR_TIMEOUT, "the wait ended after " OH_SECONDS_FORMAT,                         \
            OH_SECONDS((boot)->settings->timeout_ms))

#endif
