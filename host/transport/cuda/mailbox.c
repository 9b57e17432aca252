/* Failures, between the kernels and the host. */
#include "transport/cuda/state.h"

static void report_failure(const oh_cuda *cuda)
{
    const oh_mailbox *mailbox = &cuda->pinned->mailbox;
    oh_team *team = cuda->world->team;
    uint32_t failure = __atomic_load_n(&mailbox->failure, __ATOMIC_ACQUIRE);
    int peer = (int)(failure >> 8);

    switch ((oh_cause)(failure & 0xff)) {
    case OH_CAUSE_NONE:
    case OH_CAUSE_STOPPED:
        break;
    case OH_CAUSE_TIMEOUT:
        oh_team_fail(team, ONEHOP_ERR_TIMEOUT, peer,
                     "rank %d did not take part in a call within %g s", peer,
                     (double)cuda->world->settings.timeout_ms / 1000);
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
    case OH_CAUSE_MISMATCH: {
        oh_signature calls[ONEHOP_MAX_RANKS];
        for (int rank = 0; rank < cuda->world->world_size; rank++)
            calls[rank] = OH_NO_CALL;
        calls[cuda->world->rank] = oh_cuda_read_header(&mailbox->ours);
        calls[peer] = oh_cuda_read_header(&mailbox->theirs);
        oh_team_fail_mismatch(team, calls);
        break;
    }
    }
}

void oh_cuda_poll(void *state)
{
    oh_cuda *cuda = state;
    const oh_health *health = oh_team_health(cuda->world->team);
    oh_mailbox *mailbox = &cuda->pinned->mailbox;

    /* Failing runs the watch's hook, which comes back here. */
    if (!atomic_load(&health->status))
        report_failure(cuda);
    if (!atomic_load(&health->status))
        return;
    if (!__atomic_load_n(&mailbox->failure, __ATOMIC_RELAXED))
        oh_cuda_seal(cuda);
}

static void warn_of_late_rank(oh_cuda *cuda)
{
    uint32_t late = __atomic_load_n(&cuda->pinned->mailbox.late, __ATOMIC_RELAXED);

    if (late && !atomic_exchange(&cuda->warned, true))
        oh_log(OH_LOG_WARN, cuda->world->rank,
               "a call has waited over %g s for rank %d, and waits on",
               (double)cuda->world->settings.warn_ms / 1000, (int)late - 1);
}

void oh_cuda_relay(void *state)
{
    oh_cuda *cuda = state;
    const oh_health *health = oh_team_health(cuda->world->team);
    oh_mailbox *mailbox = &cuda->pinned->mailbox;

    oh_cuda_poll(state);
    warn_of_late_rank(cuda);
    for (int rank = 0; rank < cuda->world->world_size; rank++)
        if (atomic_load(&health->left[rank]))
            __atomic_fetch_or(&mailbox->left[rank / 32], UINT32_C(1) << rank % 32,
                              __ATOMIC_RELEASE);
}
