/* Listening among strangers: a connection counts only once it has sent its first message whole, so
 * one that is silent or slow holds up nobody. */
#ifndef OH_TEAM_DOOR_H
#define OH_TEAM_DOOR_H

#include <poll.h>

#include "base/digest.h"
#include "team/link.h"

#define OH_DOOR_LISTENERS 8
#define OH_DOOR_WAITING 128 /* beyond this, the longest-waiting connection is dropped */
#define OH_DOOR_OTHERS (2 * ONEHOP_MAX_RANKS)

typedef struct {
    oh_link link;
    oh_digest challenge;
} oh_visitor;

/* Fill in the first three fields, and zero the rest. */
typedef struct {
    uint32_t kind; /* of the first message */
    size_t bytes;
    bool greets; /* sends each connection a challenge first */
    int listeners[OH_DOOR_LISTENERS], listener_count;
    oh_visitor waiting[OH_DOOR_WAITING];
    int waiting_count;
} oh_door;

/* Takes over the listener. */
void oh_door_add(oh_door *door, int listener);

/* Returns after any activity, on `others` too, or at the deadline. If visitor->link has not ended,
 * it is now the caller's, and `body` holds its first message. */
onehop_status oh_door_wait(oh_door *door, struct pollfd *others, int count, int64_t deadline,
                           oh_visitor *visitor, void *body);

/* May be repeated. */
void oh_door_close(oh_door *door);

#endif
