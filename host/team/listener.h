/* Listening among strangers: a connection counts only once it has sent its first message whole, so
 * one that is silent or slow holds up nobody. */
#ifndef OH_TEAM_LISTENER_H
#define OH_TEAM_LISTENER_H

#include <poll.h>

#include "base/digest.h"
#include "team/link.h"

#define OH_LISTENER_SOCKETS 9
#define OH_LISTENER_PENDING 128 /* beyond this, the longest-waiting connection is dropped */
#define OH_LISTENER_OTHERS (2 * ONEHOP_MAX_RANKS)

typedef struct {
    oh_link link;
    oh_digest challenge;
} oh_connection;

/* Fill in the first three fields, and zero the rest. */
typedef struct {
    uint32_t kind; /* of the first message */
    size_t bytes;
    bool sends_challenge; /* sends each connection a challenge first */
    int sockets[OH_LISTENER_SOCKETS], socket_count;
    oh_connection pending[OH_LISTENER_PENDING];
    int pending_count;
} oh_listener;

/* Takes over the listening socket. */
void oh_listener_add(oh_listener *listener, int fd);

/* Returns after any activity, on `others` too, or at the deadline. If connection->link has not
 * ended, it is now the caller's, and `body` holds its first message. */
onehop_status oh_listener_wait(oh_listener *listener, struct pollfd *others, int count,
                               int64_t deadline, oh_connection *connection, void *body);

/* May be repeated. */
void oh_listener_close(oh_listener *listener);

#endif
