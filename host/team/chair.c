/* The rank that listens at the address, lets the others in and tells all of them the outcome. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/deadline.h"
#include "base/descriptors.h"
#include "team/meeting.h"

/* Ranks that disagree cannot say how many are still to come, and all should hear why they failed.
 * So the chair waits on after the latest arrival: briefly once it has as many as anyone expects. */
#define LINGER_MS 1000
#define LINGER_WHILE_SHORT_MS 10000

#define NAMES_BYTES 200

typedef struct {
    oh_link link;
    int rank;
    bool linked;
} guest;

typedef struct {
    oh_meeting *meeting;
    guest guests[OH_DOOR_OTHERS];
    struct pollfd watched[OH_DOOR_OTHERS];
    int count;
    bool present[ONEHOP_MAX_RANKS];
    int smallest_world, largest_world;
    int turned_away;
    bool relaying; /* the failure is a guest's */
    oh_verdict mismatch;
    int64_t linger_until;
} chair;

static bool is_complete(const chair *self)
{
    return !memchr(self->present, false, self->largest_world);
}

static void enter(chair *self, const oh_card *card)
{
    if (card->rank < 0 || card->rank >= ONEHOP_MAX_RANKS)
        return;
    self->present[card->rank] = true;
    self->meeting->roster.contacts[card->rank] = card->contact;
    if (card->world_size < self->smallest_world)
        self->smallest_world = card->world_size;
    if (card->world_size > self->largest_world && card->world_size <= ONEHOP_MAX_RANKS)
        self->largest_world = card->world_size;
}

/* Every card so far equals the chair's but for its rank, so one comparison covers them all. */
static void check(chair *self, const oh_card *card)
{
    oh_card known = self->meeting->card;
    onehop_status status = oh_card_compare(&known, card);

    if (!status && card->rank >= 0 && card->rank < ONEHOP_MAX_RANKS && self->present[card->rank]) {
        known.rank = card->rank;
        status = oh_card_compare(&known, card);
    }
    self->mismatch = oh_verdict_of(status, card->rank);
}

static void receive_visitor(chair *self, oh_visitor *visitor, const oh_hello *hello)
{
    const oh_digest *key = &self->meeting->place.key;
    oh_digest proof = oh_hello_proof(key, hello);

    if (!oh_digest_equal(&proof, &hello->proof) ||
        !oh_digest_equal(&visitor->challenge, &hello->challenge) || self->count == OH_DOOR_OTHERS) {
        oh_link_send(&visitor->link, OH_REFUSAL, NULL, 0, -1);
        oh_link_close(&visitor->link);
        self->turned_away++;
        return;
    }
    oh_welcome welcome = {oh_welcome_proof(key, hello), self->meeting->card.rank};
    if (!oh_link_send(&visitor->link, OH_WELCOME, &welcome, sizeof welcome, -1)) {
        oh_link_close(&visitor->link); /* it will come again */
        return;
    }
    self->watched[self->count] = (struct pollfd){visitor->link.fd, POLLIN, 0};
    self->guests[self->count++] = (guest){visitor->link, hello->card.rank, false};

    if (!self->mismatch.status)
        check(self, &hello->card);
    enter(self, &hello->card);
    if (self->mismatch.status)
        self->linger_until =
            oh_deadline(self->count + 1 < self->smallest_world ? LINGER_WHILE_SHORT_MS : LINGER_MS);
}

static void name_missing(const chair *self, char names[NAMES_BYTES])
{
    size_t used = 0;
    int unnamed = 0;

    for (int rank = 0; rank < self->largest_world; rank++) {
        if (self->present[rank])
            continue;
        if (used < 100)
            used += snprintf(names + used, NAMES_BYTES - used, "%srank %d", used ? ", " : "", rank);
        else
            unnamed++;
    }
    if (unnamed)
        snprintf(names + used, NAMES_BYTES - used, " and %d more", unnamed);
}

/* Puts the names before the last error, which is the chair's or a guest's timeout. */
static onehop_status fail_missing(const chair *self)
{
    char names[NAMES_BYTES] = "";

    name_missing(self, names);
    return oh_fail(ONEHOP_ERR_TIMEOUT, "%s did not join at %s; %s%s%s", names,
                   self->meeting->place.label, onehop_last_error(),
                   self->turned_away ? "; a process with another secret was turned away" : "",
                   self->meeting->place.cure);
}

/* A guest speaks only to give its verdict. ONEHOP_OK also if that is not whole yet. */
static onehop_status hear(chair *self, guest *one)
{
    oh_message *message = oh_link_receive(&one->link, sizeof(oh_verdict));
    oh_verdict verdict;
    bool spoke = oh_verdict_read(message, &verdict);

    oh_message_free(message);
    if (spoke) {
        one->linked = !verdict.status;
        self->relaying = verdict.status;
        return oh_verdict_status(&verdict);
    }
    OH_TRY(oh_link_status(&one->link));
    return one->link.ended ? oh_fail_left_meeting(one->rank) : ONEHOP_OK;
}

static onehop_status hear_all(chair *self)
{
    for (int i = 0; i < self->count; i++)
        if (self->watched[i].revents)
            OH_TRY(hear(self, &self->guests[i]));
    return ONEHOP_OK;
}

static onehop_status wait_for_all(chair *self, oh_door *entrance)
{
    while (!is_complete(self)) {
        int64_t deadline = oh_earlier(self->meeting->deadline, self->linger_until);
        oh_visitor visitor;
        oh_hello hello;
        char names[NAMES_BYTES] = "";

        name_missing(self, names);
        oh_warn_if_slow(self->meeting, names);
        OH_TRY(oh_door_wait(entrance, self->watched, self->count,
                            oh_earlier(deadline, self->meeting->warn_at), &visitor, &hello));
        if (!visitor.link.ended)
            receive_visitor(self, &visitor, &hello);
        if (is_complete(self))
            break;
        OH_TRY(hear_all(self));
        if (oh_now_ns() >= oh_earlier(self->meeting->deadline, self->linger_until))
            return oh_fail_late(self->meeting);
    }
    return ONEHOP_OK;
}

static onehop_status gather(chair *self, oh_door *entrance)
{
    OH_TRY(oh_random(&self->meeting->roster.session));
    OH_TRY(oh_mesh_listen(self->meeting, NULL));
    enter(self, &self->meeting->card);

    onehop_status status = wait_for_all(self, entrance);
    if (self->mismatch.status)
        return oh_verdict_status(&self->mismatch);
    return status == ONEHOP_ERR_TIMEOUT ? fail_missing(self) : status;
}

static void tell_all(chair *self, uint32_t kind, const void *body, size_t bytes)
{
    int64_t deadline = oh_deadline(OH_VERDICT_PATIENCE_MS);

    for (int i = 0; i < self->count; i++)
        oh_link_send(&self->guests[i].link, kind, body, bytes, -1);
    for (int i = 0; i < self->count; i++)
        oh_link_drain(&self->guests[i].link, deadline);
}

/* Lower ranks wait for higher ones to dial, so the highest that is not done holds up the rest. */
static int last_unlinked(const chair *self)
{
    int rank = -1;

    for (int i = 0; i < self->count; i++)
        if (!self->guests[i].linked && self->guests[i].rank > rank)
            rank = self->guests[i].rank;
    return rank;
}

static onehop_status link_all(chair *self)
{
    oh_meeting *meeting = self->meeting;

    tell_all(self, OH_ROSTER, &meeting->roster, sizeof meeting->roster);
    for (int i = 0; i < self->count; i++)
        self->watched[i].events = POLLRDHUP;
    OH_TRY(oh_mesh_connect(meeting, self->watched, self->count));
    for (int i = 0; i < self->count; i++)
        self->watched[i].events = POLLIN;

    while (last_unlinked(self) >= 0) {
        if (oh_poll(self->watched, self->count, meeting->deadline) <= 0)
            return oh_fail_unlinked(meeting, last_unlinked(self));
        OH_TRY(hear_all(self));
    }
    /* A guest that died after its verdict may have cut our own linking short. */
    oh_poll(self->watched, self->count, 0);
    return hear_all(self);
}

onehop_status oh_chair(oh_meeting *meeting, oh_door *entrance)
{
    chair *self = calloc(1, sizeof *self);

    if (!self) {
        oh_door_close(entrance);
        return oh_fail_system("allocate memory to join");
    }
    self->meeting = meeting;
    self->smallest_world = self->largest_world = meeting->card.world_size;
    self->linger_until = OH_NEVER;

    onehop_status status = gather(self, entrance);
    /* Before any guest is let go, so that its next communicator cannot come to this meeting. */
    oh_door_close(entrance);
    if (!status)
        status = link_all(self);

    oh_verdict verdict =
        self->relaying ? oh_verdict_of(status, -1) : oh_own_verdict(meeting, status);
    tell_all(self, OH_VERDICT, &verdict, sizeof verdict);
    for (int i = 0; i < self->count; i++)
        oh_link_close(&self->guests[i].link);
    free(self);
    return status;
}
