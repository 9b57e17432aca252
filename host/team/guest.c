/* A rank that has reached the chair. */
#include <sys/socket.h>

#include "base/deadline.h"
#include "team/meeting.h"

/* A wait from before all ranks have come, which may be long. */
static oh_message *await_aloud(oh_meeting *meeting, oh_link *chair, int64_t deadline)
{
    oh_message *message = oh_link_await(chair, oh_earlier(deadline, meeting->warn_at));

    if (message || chair->ended)
        return message;
    oh_warn_if_slow(meeting, "the other ranks");
    return oh_link_await(chair, deadline);
}

static bool await_greeting(oh_meeting *meeting, oh_link *chair, int64_t deadline,
                           oh_digest *challenge)
{
    oh_message *message = await_aloud(meeting, chair, deadline);
    bool right = oh_message_read(message, OH_GREETING, challenge, sizeof *challenge);

    oh_message_free(message);
    return right;
}

static onehop_status fail_not_ours(bool *again)
{
    *again = true;
    return oh_fail(ONEHOP_ERR_TIMEOUT, "what listens there does not answer as a rank of this job");
}

static onehop_status introduce(oh_meeting *meeting, oh_link *chair, int *chair_rank, bool *again)
{
    const oh_digest *key = &meeting->place.key;
    int64_t deadline = meeting->deadline;
    oh_hello hello;
    oh_welcome welcome;

    if (meeting->place.tcp && meeting->card.rank == 0)
        deadline = oh_earlier(deadline, oh_deadline(OH_PORT_PATIENCE_MS));
    OH_TRY(oh_random(&hello.counter_challenge));
    if (!await_greeting(meeting, chair, deadline, &hello.challenge))
        return fail_not_ours(again);
    hello.card = meeting->card;
    hello.proof = oh_hello_proof(key, &hello);
    if (!oh_link_send(chair, OH_HELLO, &hello, sizeof hello, -1))
        return fail_not_ours(again);

    oh_message *message = await_aloud(meeting, chair, deadline);
    bool refused = oh_message_read(message, OH_REFUSAL, NULL, 0);
    bool welcomed = oh_message_read(message, OH_WELCOME, &welcome, sizeof welcome);
    oh_digest proof = oh_welcome_proof(key, &hello);
    oh_message_free(message);
    /* The chair has counted this rank, so it is too late to come again. */
    OH_TRY(oh_link_status(chair));
    if (refused)
        return oh_fail(ONEHOP_ERR_MISMATCH,
                       "rank %d was turned away at %s: the job there has another secret "
                       "(ONEHOP_TOKEN, or the one in a made address)",
                       meeting->card.rank, meeting->place.label);
    if (!welcomed || !oh_digest_equal(&proof, &welcome.proof))
        return fail_not_ours(again);
    *chair_rank = welcome.rank;
    return ONEHOP_OK;
}

/* Gives the chair this rank's outcome; after a failure, the hang-up interrupts its own linking. */
static oh_verdict report(const oh_meeting *meeting, oh_link *chair, onehop_status status)
{
    oh_verdict verdict = oh_own_verdict(meeting, status);

    oh_link_send(chair, OH_VERDICT, &verdict, sizeof verdict, -1);
    if (status)
        shutdown(chair->fd, SHUT_WR);
    return verdict;
}

/* Frees the message, which should be the chair's last word. */
static onehop_status conclude(const oh_meeting *meeting, const oh_link *chair, int chair_rank,
                              oh_message *message)
{
    oh_verdict verdict;
    bool spoke = oh_verdict_read(message, &verdict);

    oh_message_free(message);
    if (spoke)
        return oh_verdict_status(&verdict);
    if (chair->error)
        return (onehop_status)oh_own_verdict(meeting, oh_link_status(chair)).status;
    return chair->ended ? oh_fail_left_meeting(chair_rank) : oh_fail_unlinked(meeting, chair_rank);
}

static int64_t with_patience(int64_t deadline)
{
    return deadline == OH_NEVER ? OH_NEVER : deadline + OH_VERDICT_PATIENCE_MS * INT64_C(1000000);
}

/* A roster may have crossed this rank's report. */
static oh_message *await_verdict(oh_link *chair, int64_t deadline)
{
    oh_message *message;

    while ((message = oh_link_await(chair, deadline)) && message->header.kind == OH_ROSTER)
        oh_message_free(message);
    return message;
}

/* Only the chair knows who is missing, so a guest whose time is up asks it to end the meeting. */
static oh_message *await_roster(oh_meeting *meeting, oh_link *chair)
{
    oh_message *message = await_aloud(meeting, chair, meeting->deadline);

    if (message || chair->ended)
        return message;
    report(meeting, chair, oh_fail_late(meeting));
    return await_verdict(chair, oh_deadline(OH_VERDICT_PATIENCE_MS));
}

/* The chair passes a failure on to all, in words that this rank should have too. */
static onehop_status finish(const oh_meeting *meeting, oh_link *chair, int chair_rank,
                            onehop_status status)
{
    oh_verdict ours = report(meeting, chair, status);
    int64_t deadline = with_patience(status ? oh_now_ns() : meeting->deadline);
    oh_message *message = await_verdict(chair, deadline);

    return status && !message ? oh_verdict_status(&ours)
                              : conclude(meeting, chair, chair_rank, message);
}

onehop_status oh_attend(oh_meeting *meeting, oh_link *chair, bool *again)
{
    int chair_rank;

    *again = false;
    oh_verdict door = oh_verdict_of(oh_mesh_listen(meeting, chair), -1);
    OH_TRY(introduce(meeting, chair, &chair_rank, again));
    /* A rank with no door has come all the same, so that the others need not wait for it. */
    if (door.status)
        return finish(meeting, chair, chair_rank, oh_verdict_status(&door));
    oh_message *message = await_roster(meeting, chair);
    if (!oh_message_read(message, OH_ROSTER, &meeting->roster, sizeof meeting->roster))
        return conclude(meeting, chair, chair_rank, message);
    oh_message_free(message);

    onehop_status status = oh_mesh_connect(meeting, &(struct pollfd){chair->fd, POLLRDHUP, 0}, 1);
    return finish(meeting, chair, chair_rank, status);
}
