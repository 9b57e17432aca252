/* Long waits and failures, between the kernels and the host. A kernel only says what it waits for.
 * The team decides when to warn and when to give up, and ends the wait through the stop word. */
#include "transport/cuda/state.h"

/* The kernel has heard every peer, and has written down the headers that differ from its own. */
static void report_mismatch(const oh_cuda *cuda)
{
    const oh_mailbox *mailbox = &cuda->pinned->mailbox;
    oh_signature calls[ONEHOP_MAX_RANKS];

    for (int rank = 0; rank < cuda->world->world_size; rank++) {
        const oh_header *theirs = &mailbox->theirs[rank];
        calls[rank] = oh_cuda_read_header(theirs->words[3] ? theirs : &mailbox->ours);
    }
    oh_team_fail_mismatch(cuda->world->team, calls);
}

static void report_failure(const oh_cuda *cuda)
{
    oh_team *team = cuda->world->team;
    const uint32_t failure = __atomic_load_n(&cuda->pinned->mailbox.failure, __ATOMIC_ACQUIRE);
    const int peer = (int)(failure >> 8);

    switch ((oh_cause)(failure & 0xff)) {
    case OH_CAUSE_NONE:
    case OH_CAUSE_STOPPED:
    case OH_CAUSE_TIMEOUT: /* only in the link test, which reads the mailbox itself */
        break;
    case OH_CAUSE_PEER_LOST:
        oh_team_fail_lost(team, peer);
        break;
    case OH_CAUSE_OVERLAP:
        oh_team_fail(team, ONEHOP_ERR_MISMATCH, peer,
                     "two calls of rank %d ran at the same time; keep a communicator's calls "
                     "on one stream, or order them with events",
                     peer);
        break;
    case OH_CAUSE_MISMATCH:
        report_mismatch(cuda);
        break;
    }
}

void oh_cuda_poll(void *state)
{
    oh_cuda *cuda = state;
    oh_mailbox *mailbox = &cuda->pinned->mailbox;

    oh_pass_on_holding(cuda->world, &mailbox->hold);
    /* Failing runs the watch's hook, which comes back here. */
    if (!oh_has_failed(cuda->world))
        report_failure(cuda);
    if (oh_has_failed(cuda->world) && !__atomic_load_n(&mailbox->failure, __ATOMIC_RELAXED))
        oh_cuda_seal(cuda);
}

/* Takes what waiting kernels have written since the last look, and gives whether there was any. A
 * lane that waits in a round not seen before has made progress, which starts a new wait. */
static bool take_wait(oh_cuda *cuda, oh_wait *wait)
{
    oh_mailbox *mailbox = &cuda->pinned->mailbox;
    bool has_lane = false, has_rank = false;
    oh_header header;

    for (uint32_t lane = 0; lane < cuda->facts.geometry.lanes; lane++) {
        const uint32_t round = __atomic_exchange_n(&mailbox->rounds[lane], 0, __ATOMIC_ACQUIRE);
        if (round && atomic_exchange(&cuda->waited_rounds[lane], round) != round)
            cuda->waits++;
        has_lane |= round != 0;
    }
    for (int rank = 0; rank < cuda->world->world_size; rank++) {
        wait->lacks[rank] = __atomic_exchange_n(&mailbox->lacks[rank], 0, __ATOMIC_ACQUIRE);
        has_rank |= wait->lacks[rank];
    }
    for (int i = 0; i < 4; i++)
        header.words[i] = __atomic_load_n(&mailbox->ours.words[i], __ATOMIC_RELAXED);
    wait->id = cuda->waits;
    wait->call = oh_cuda_read_header(&header);
    return has_lane && has_rank;
}

/* Silence does not prove that a wait is over: the GPU may be running another process's kernels. */
static void report_wait(oh_cuda *cuda)
{
    oh_wait wait = {.kind = OH_WAIT_OWN};

    if (take_wait(cuda, &wait))
        oh_team_still_waiting(cuda->world->team, &wait);
    else
        oh_team_not_waiting(cuda->world->team, OH_WAIT_OWN, false);
}

void oh_cuda_relay(void *state)
{
    oh_cuda *cuda = state;
    const oh_health *health = oh_team_health(cuda->world->team);
    oh_mailbox *mailbox = &cuda->pinned->mailbox;

    oh_cuda_poll(cuda);
    if (!oh_has_failed(cuda->world))
        report_wait(cuda);
    for (int rank = 0; rank < cuda->world->world_size; rank++)
        if (atomic_load(&health->left[rank]))
            __atomic_fetch_or(&mailbox->left[rank / 32], UINT32_C(1) << rank % 32,
                              __ATOMIC_RELEASE);
}
