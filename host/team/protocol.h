/* What ranks say to each other.
 *
 * One rank, the chair, listens at the address: rank 0 on TCP, the first to come on a Unix name.
 *
 *     chair -> guest  GREETING  a challenge
 *     guest -> chair  HELLO     the guest's card, signed together with the challenge
 *     chair -> guest  WELCOME   the chair's own proof; or REFUSAL
 *     chair -> guest  ROSTER    once all have come and agree: how to reach each; or a VERDICT
 *     rank  -> rank   KNOCK     on a new connection for each pair, signed for this meeting alone
 *     guest -> chair  VERDICT   linked to all, or why not; before the roster, "my time is up"
 *     chair -> guest  VERDICT   the same for everyone
 *
 * Then the meeting is over and all ranks are equal. Everything up to the first verdict must keep
 * its layout in every version, or two versions could not tell each other that they differ. */
#ifndef OH_TEAM_PROTOCOL_H
#define OH_TEAM_PROTOCOL_H

#include <netinet/in.h>

#include "base/digest.h"
#include "base/error.h"
#include "base/settings.h"

enum {
    OH_GREETING = 0x6f680001,
    OH_HELLO,
    OH_WELCOME,
    OH_REFUSAL,
    OH_VERDICT,
    OH_ROSTER,
    OH_KNOCK,
    /* Between linked ranks, where a verdict is a relayed error: */
    OH_RECORD,
    OH_ARRIVAL,
    OH_GOODBYE
};

typedef struct {
    uint64_t host, process;
    oh_digest local;         /* the name of its Unix listener */
    struct sockaddr_in6 tcp; /* of either family; AF_UNSPEC if it has no TCP listener */
    uint32_t unused;
} oh_contact;

#define OH_TERMS 12

typedef struct {
    int32_t rank, world_size;
    char terms[OH_TERMS][OH_TERM_BYTES]; /* what must agree, in words, the version first */
    oh_contact contact;
} oh_card;

typedef struct {
    oh_digest proof; /* of all that follows */
    oh_digest challenge, counter_challenge;
    oh_card card;
} oh_hello;

typedef struct {
    oh_digest proof; /* of the hello's */
    int32_t rank;
} oh_welcome;

typedef struct {
    uint32_t status;
    int32_t culprit;
    char text[OH_MESSAGE_BYTES];
} oh_verdict;

typedef struct {
    oh_digest session;
    oh_contact contacts[ONEHOP_MAX_RANKS];
} oh_roster;

typedef struct {
    oh_digest proof;
    int32_t rank;
} oh_knock;

static inline oh_digest oh_hello_proof(const oh_digest *key, const oh_hello *hello)
{
    const size_t start = offsetof(oh_hello, challenge);
    return oh_sign(key, "hello", (const char *)hello + start, sizeof *hello - start);
}

static inline oh_digest oh_welcome_proof(const oh_digest *key, const oh_hello *hello)
{
    return oh_sign(key, "welcome", &hello->proof, sizeof hello->proof);
}

#endif
