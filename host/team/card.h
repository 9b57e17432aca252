/* Who a rank is and what it expects of the others, and the words for how a meeting went. */
#ifndef OH_TEAM_CARD_H
#define OH_TEAM_CARD_H

#include "team/link.h"
#include "team/protocol.h"
#include "team/team.h"

/* Everything but the listeners. */
onehop_status oh_card_fill(oh_card *card, const oh_join *join);

/* ONEHOP_ERR_MISMATCH, showing both sides, unless the two can be in one communicator. */
onehop_status oh_card_compare(const oh_card *one, const oh_card *other);

/* A status with this thread's last error, and back. */
oh_verdict oh_verdict_of(onehop_status status, int culprit);
onehop_status oh_verdict_status(const oh_verdict *verdict);

/* Brings a peer's verdict within what this version knows, since it reaches the application. */
void oh_verdict_tame(oh_verdict *verdict);

/* False unless the message (which may be NULL) is a verdict. */
bool oh_verdict_read(const oh_message *message, oh_verdict *verdict);

/* "30 s", "0.5 s". */
#define OH_SECONDS_FORMAT "%.10g s"
#define OH_SECONDS(milliseconds) ((double)(milliseconds) / 1000)

#endif
