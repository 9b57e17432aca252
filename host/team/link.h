/* Messages over one stream socket, in order, each with perhaps a descriptor. Only the functions
 * with a deadline block. A link does no locking of its own.
 *
 * No message is lost in silence: if the system refuses one, the link ends, on both sides. */
#ifndef OH_TEAM_LINK_H
#define OH_TEAM_LINK_H

#include <stdbool.h>

#include "onehop.h"

#define OH_LONGEST_MESSAGE 8192

typedef struct {
    uint32_t kind, bytes;
} oh_message_header;

typedef struct oh_message {
    struct oh_message *next;
    size_t done;  /* bytes of header and body sent or received */
    int fd;       /* owned by the message; or -1 */
    bool no_room; /* a descriptor was sent, but this process could not take it */
    _Alignas(8) oh_message_header header;
    char body[];
} oh_message;

typedef struct {
    oh_message *first, *last;
} oh_queue;

void oh_message_free(oh_message *message);
void oh_queue_push(oh_queue *queue, oh_message *message);
oh_message *oh_queue_pop(oh_queue *queue);
void oh_queue_clear(oh_queue *queue);

typedef struct {
    int fd;
    bool ended;          /* nothing more will arrive: closed, broken, or talking nonsense */
    int error;           /* an errno, if it is this process that could not go on */
    bool is_unreachable; /* the network gave up on the peer, whose host has said nothing */
    bool is_watched;     /* the watch thread deals with an error, and the socket stays open */
    bool is_congested;   /* sending must wait, and poll() will not tell for how long */
    oh_queue unsent;
    oh_message *arriving;
} oh_link;

/* Takes over the socket, which may be -1. */
static inline oh_link oh_link_on(int fd)
{
    return (oh_link){.fd = fd, .ended = fd < 0};
}

void oh_link_close(oh_link *link);
/* Closes it once the peer's host has taken all that was sent, or the link has ended. */
void oh_link_hang_up(oh_link *link, int64_t deadline);

/* Sends what fits and queues the rest. `fd` (or -1) stays the caller's. False, with errno, only if
 * this process is at fault: a dead peer shows when receiving. */
bool oh_link_send(oh_link *link, uint32_t kind, const void *body, size_t bytes, int fd);
void oh_link_flush(oh_link *link);
void oh_link_drain(oh_link *link, int64_t deadline);

/* The next whole message, or NULL. One with more than `most` bytes ends the link. */
oh_message *oh_link_receive(oh_link *link, size_t most);

/* The same, but NULL only once the link has ended or the deadline has passed. */
oh_message *oh_link_await(oh_link *link, int64_t deadline);

/* If the link has an error of this process's own, that becomes the last error. */
onehop_status oh_link_status(const oh_link *link);

/* Copies the body out if the message (which may be NULL) has this kind and size. */
bool oh_message_read(const oh_message *message, uint32_t kind, void *body, size_t bytes);

#endif
