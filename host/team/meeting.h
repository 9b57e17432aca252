/* One rank's part in the meeting that protocol.h describes. */
#ifndef OH_TEAM_MEETING_H
#define OH_TEAM_MEETING_H

#include "team/address.h"
#include "team/card.h"
#include "team/door.h"

/* How much longer than its timeout a rank waits to be told who is to blame. */
#define OH_VERDICT_PATIENCE_MS 1000
/* How long rank 0 tries for a port that is taken: by a job that is dying, or by a second rank 0. */
#define OH_PORT_PATIENCE_MS 3000

/* Fill in the first three fields, and zero the rest. */
typedef struct {
    const oh_settings *settings;
    oh_place place;
    oh_card card;

    oh_roster roster;
    oh_link links[ONEHOP_MAX_RANKS]; /* to each peer; the caller's after a success */
    oh_door door;                    /* where peers knock */
    int64_t deadline;
    int64_t warn_at; /* OH_NEVER once it has warned */
} oh_meeting;

/* The whole of it. On failure nothing is left open. */
onehop_status oh_meet(oh_meeting *meeting);

/* The two roles. oh_chair closes the entrance; the link to the chair stays the caller's, and
 * *again means that it broke before this rank was let in, so that another attempt may do better. */
onehop_status oh_chair(oh_meeting *meeting, oh_door *entrance);
onehop_status oh_attend(oh_meeting *meeting, oh_link *chair, bool *again);

/* Opens the door and writes it on the card. The link is NULL on the chair itself. */
onehop_status oh_mesh_listen(oh_meeting *meeting, const oh_link *chair);

/* Links this rank to every other on the roster. If one of `lifelines` hangs up, it stops early and
 * returns ONEHOP_OK: the verdict is waiting there. */
onehop_status oh_mesh_connect(oh_meeting *meeting, struct pollfd *lifelines, int count);

/* Says whom this rank is waiting for: once, and only when the wait has grown long. */
void oh_warn_if_slow(oh_meeting *meeting, const char *awaited);

/* A failure as the others should hear it: one of this rank's own says whose it is. */
oh_verdict oh_own_verdict(const oh_meeting *meeting, onehop_status status);

#define oh_fail_left_meeting(rank)                                                                 \
    oh_fail(ONEHOP_ERR_PEER_LOST, "rank %d died or left while the ranks were joining", rank)
#define oh_fail_unlinked(meeting, rank)                                                            \
    oh_fail(ONEHOP_ERR_TIMEOUT,                                                                    \
            "rank %d came, but did not finish joining within " OH_SECONDS_FORMAT, rank,            \
            OH_SECONDS((meeting)->settings->timeout_ms))
#define oh_fail_late(meeting)                                                                      \
    oh_fail(ONEHOP_ERR_TIMEOUT, "the wait ended after " OH_SECONDS_FORMAT,                         \
            OH_SECONDS((meeting)->settings->timeout_ms))

#endif
