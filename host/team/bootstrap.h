/* One rank's part in the bootstrap that protocol.h describes. */
#ifndef OH_TEAM_BOOTSTRAP_H
#define OH_TEAM_BOOTSTRAP_H

#include "base/deadline.h"
#include "team/address.h"
#include "team/listener.h"

/* For what a communicator opens besides its sockets: its memory, its threads', and the driver's. */
#define OH_SPARE_DESCRIPTORS 64
#define OH_HOOK_PERIOD_MS 50

typedef struct {
    const oh_join *join;
    oh_address address;
    oh_rank_info info;
    int64_t timeout_ms;

    oh_contacts contacts;
    oh_link links[ONEHOP_MAX_RANKS]; /* to each peer; the caller's after a success */
    oh_listener listener;            /* for the mesh */
    int64_t deadline;
    int64_t warn_at; /* OH_NEVER once it has warned */
    bool is_aborted; /* by the wait hook */
    bool met_other_job;
} oh_bootstrap;

/* Opens nothing. `join` must outlast the run. */
onehop_status oh_bootstrap_prepare(oh_bootstrap *boot, const oh_join *join);

/* On failure nothing is left open. */
onehop_status oh_bootstrap_run(oh_bootstrap *boot);

/* Opens the listener and writes it into the rank's info. The link is NULL on the root itself. */
onehop_status oh_mesh_listen(oh_bootstrap *boot, const oh_link *root);

/* Links this rank to every other. If one of `others` hangs up, it stops early and returns
 * ONEHOP_OK: the outcome is waiting there. */
onehop_status oh_mesh_connect(oh_bootstrap *boot, struct pollfd *others, int count);

/* Asks the wait hook, and gives the time at which the caller must look again. If the hook ends the
 * wait, the deadline has passed from then on. */
static inline int64_t oh_next_look(oh_bootstrap *boot)
{
    const oh_join *join = boot->join;

    if (!join->wait_hook)
        return boot->deadline;
    if (!boot->is_aborted && join->wait_hook(join->wait_context)) {
        boot->is_aborted = true;
        boot->deadline = 0;
    }
    return oh_earlier(boot->deadline, oh_deadline(OH_HOOK_PERIOD_MS));
}

/* poll(), up to the earlier of `limit` and the deadline. */
static inline bool oh_bootstrap_poll(oh_bootstrap *boot, struct pollfd *watched, int count,
                                     int64_t limit)
{
    int ready;

    do
        ready = oh_poll(watched, count, oh_earlier(limit, oh_next_look(boot)));
    while (!ready && !oh_has_passed(oh_earlier(limit, boot->deadline)));
    return ready > 0;
}

static inline int oh_bootstrap_connect(oh_bootstrap *boot, const oh_endpoint *endpoint,
                                       int64_t limit)
{
    struct pollfd watched = {oh_connect_start(endpoint), POLLOUT, 0};

    if (watched.fd < 0)
        return -1;
    return oh_connect_finish(watched.fd, oh_bootstrap_poll(boot, &watched, 1, limit));
}

#define oh_fail_left_early(rank)                                                                   \
    oh_fail(ONEHOP_ERR_PEER_LOST, "rank %d died or left while the ranks were joining", rank)
#define oh_fail_unlinked(boot, rank)                                                               \
    oh_fail(ONEHOP_ERR_TIMEOUT,                                                                    \
            "rank %d came, but did not finish joining within " OH_SECONDS_FORMAT, rank,            \
            OH_SECONDS((boot)->timeout_ms))
#define oh_fail_late(boot)                                                                         \
    oh_fail(ONEHOP_ERR_TIMEOUT, "the wait ended after " OH_SECONDS_FORMAT,                         \
            OH_SECONDS((boot)->timeout_ms))

#endif
