#include "team/link.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/deadline.h"
#include "base/descriptors.h"

typedef union {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(sizeof(int))];
} control_buffer;

static oh_message *new_message(size_t bytes)
{
    oh_message *message = malloc(sizeof *message + bytes);

    if (message)
        *message = (oh_message){.fd = -1};
    return message;
}

static void drop_descriptor(oh_message *message)
{
    if (message->fd >= 0)
        close(message->fd);
    message->fd = -1;
}

void oh_message_free(oh_message *message)
{
    if (message)
        drop_descriptor(message);
    free(message);
}

bool oh_message_read(const oh_message *message, uint32_t kind, void *body, size_t bytes)
{
    if (!message || message->header.kind != kind || message->header.bytes != bytes)
        return false;
    if (bytes)
        memcpy(body, message->body, bytes);
    return true;
}

void oh_queue_push(oh_queue *queue, oh_message *message)
{
    message->next = NULL;
    if (queue->first)
        queue->last->next = message;
    else
        queue->first = message;
    queue->last = message;
}

oh_message *oh_queue_pop(oh_queue *queue)
{
    oh_message *message = queue->first;

    if (message)
        queue->first = message->next;
    return message;
}

void oh_queue_clear(oh_queue *queue)
{
    while (queue->first)
        oh_message_free(oh_queue_pop(queue));
}

void oh_link_close(oh_link *link)
{
    oh_socket_close(&link->fd);
    oh_queue_clear(&link->unsent);
    oh_message_free(link->arriving);
    *link = oh_link_on(-1);
}

/* What is still to move of the header and the body, which lie end to end. */
static struct iovec rest_of(oh_message *message, size_t body_bytes)
{
    char *start = (char *)message + offsetof(oh_message, header);
    return (struct iovec){start + message->done,
                          sizeof(oh_message_header) + body_bytes - message->done};
}

static ssize_t send_part(int fd, oh_message *message)
{
    struct iovec rest = rest_of(message, message->header.bytes);
    struct msghdr parcel = {.msg_iov = &rest, .msg_iovlen = 1};
    control_buffer control = {.bytes = {0}};

    if (message->fd >= 0) {
        control.aligned.cmsg_len = CMSG_LEN(sizeof(int));
        control.aligned.cmsg_level = SOL_SOCKET;
        control.aligned.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.aligned), &message->fd, sizeof(int));
        parcel.msg_control = &control;
        parcel.msg_controllen = sizeof control;
    }
    return sendmsg(fd, &parcel, MSG_NOSIGNAL);
}

onehop_status oh_link_status(const oh_link *link)
{
    if (!link->error)
        return ONEHOP_OK;
    errno = link->error;
    return oh_fail_system("exchange a message with a peer (sendmsg, recvmsg)");
}

/* While joining, whoever waits on either end sees the link end. */
static void break_off(oh_link *link)
{
    link->error = errno;
    if (!link->is_watched)
        shutdown(link->fd, SHUT_RDWR);
    oh_queue_clear(&link->unsent);
    errno = link->error;
}

static bool is_peer_gone(oh_link *link, int error)
{
    const bool is_unreachable =
        error == ETIMEDOUT || error == EHOSTUNREACH || error == EHOSTDOWN || error == ENETUNREACH;

    link->is_unreachable |= is_unreachable;
    return is_unreachable || error == EPIPE || error == ECONNRESET || error == ECONNREFUSED ||
           error == ENOTCONN;
}

void oh_link_flush(oh_link *link)
{
    while (link->unsent.first) {
        oh_message *message = link->unsent.first;
        ssize_t sent = send_part(link->fd, message);

        /* A user may have only so many descriptors on their way, until the peers take them. */
        link->is_congested = sent < 0 && errno == ETOOMANYREFS;
        if (sent < 0 && (link->is_congested || errno == EAGAIN || errno == EINTR))
            return;
        if (sent < 0 && (message->fd < 0 || oh_is_shortage(errno))) {
            if (is_peer_gone(link, errno))
                oh_queue_clear(&link->unsent);
            else
                break_off(link);
            return;
        }
        /* It has gone; or a sandbox refuses it, and then the bytes go without it. */
        drop_descriptor(message);
        message->done += sent > 0 ? sent : 0;
        if (message->done == sizeof(oh_message_header) + message->header.bytes)
            oh_message_free(oh_queue_pop(&link->unsent));
    }
}

void oh_link_drain(oh_link *link, int64_t deadline)
{
    while (link->unsent.first && oh_running_ns() < deadline &&
           oh_poll(&(struct pollfd){link->fd, POLLOUT, 0}, 1, deadline) > 0)
        oh_link_flush(link);
}

bool oh_link_send(oh_link *link, uint32_t kind, const void *body, size_t bytes, int fd)
{
    if (link->ended)
        return true;
    oh_message *message = new_message(bytes);
    if (!message) {
        break_off(link);
        return false;
    }
    message->header = (oh_message_header){kind, (uint32_t)bytes};
    if (bytes)
        memcpy(message->body, body, bytes);
    if (fd >= 0)
        message->fd = oh_descriptor_copy(fd);
    if (fd >= 0 && message->fd < 0) {
        free(message);
        return false;
    }
    oh_queue_push(&link->unsent, message);
    oh_link_flush(link);
    if (link->error)
        errno = link->error;
    return !link->error;
}

/* The kernel drops a descriptor in the same way whether it is forbidden or finds no room. */
static bool is_out_of_descriptors(int socket)
{
    int spare = oh_descriptor_copy(socket);

    if (spare >= 0)
        close(spare);
    return spare < 0;
}

/* Keeps the first descriptor that comes with a message, and closes any other. */
static void take_descriptors(int socket, oh_message *message, struct msghdr *parcel)
{
    struct cmsghdr *control = CMSG_FIRSTHDR(parcel);

    if (parcel->msg_flags & MSG_CTRUNC)
        message->no_room = is_out_of_descriptors(socket);
    if (!control || control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, CMSG_DATA(control) + at, sizeof fd);
        if (message->fd < 0) {
            message->fd = oh_descriptor_lift(fd);
            message->no_room |= message->fd < 0;
        } else {
            close(fd);
        }
    }
}

/* Never reads past the message, so a descriptor cannot be taken for its neighbour's. */
static bool fill(oh_link *link, size_t body_bytes)
{
    oh_message *message = link->arriving;

    while (message->done < sizeof(oh_message_header) + body_bytes) {
        struct iovec rest = rest_of(message, body_bytes);
        control_buffer control;
        struct msghdr parcel = {.msg_iov = &rest,
                                .msg_iovlen = 1,
                                .msg_control = &control,
                                .msg_controllen = sizeof control};
        ssize_t got = recvmsg(link->fd, &parcel, MSG_CMSG_CLOEXEC);

        if (got <= 0) {
            link->ended = got == 0 || (errno != EAGAIN && errno != EINTR);
            if (got < 0 && link->ended && !is_peer_gone(link, errno))
                link->error = errno;
            return false;
        }
        take_descriptors(link->fd, message, &parcel);
        message->done += got;
    }
    return true;
}

static bool receive_header(oh_link *link, size_t most)
{
    if (!link->arriving)
        link->arriving = new_message(0);
    if (!link->arriving) {
        link->ended = true;
        link->error = ENOMEM;
        return false;
    }
    if (link->arriving->done >= sizeof(oh_message_header))
        return true;
    if (!fill(link, 0))
        return false;

    size_t bytes = link->arriving->header.bytes;
    oh_message *grown = bytes <= most ? realloc(link->arriving, sizeof *grown + bytes) : NULL;
    if (grown)
        link->arriving = grown;
    else if (bytes <= most)
        link->error = ENOMEM;
    link->ended = !grown;
    return grown != NULL;
}

oh_message *oh_link_receive(oh_link *link, size_t most)
{
    if (link->ended || !receive_header(link, most) || !fill(link, link->arriving->header.bytes))
        return NULL;
    oh_message *message = link->arriving;
    link->arriving = NULL;
    return message;
}

/* Whether the peer's host has all that was sent. Closing a TCP socket sooner may drop the rest. */
static bool is_delivered(const oh_link *link)
{
    struct tcp_info tcp;

    return !link->unsent.first &&
           (getsockopt(link->fd, IPPROTO_TCP, TCP_INFO, &tcp, &(socklen_t){sizeof tcp}) ||
            !tcp.tcpi_unacked);
}

void oh_link_hang_up(oh_link *link, int64_t deadline)
{
    /* The peer may be doing the same, so its messages are taken too. */
    for (int64_t pause_ns = 0;; oh_back_off(&pause_ns, deadline)) {
        oh_link_flush(link);
        for (oh_message *unread; (unread = oh_link_receive(link, OH_LONGEST_MESSAGE));)
            oh_message_free(unread);
        if (link->ended || is_delivered(link) || oh_has_passed(deadline))
            break;
    }
    if (!link->ended)
        shutdown(link->fd, SHUT_WR);
    oh_link_close(link);
}

oh_message *oh_link_await(oh_link *link, int64_t deadline)
{
    oh_link_drain(link, deadline);
    for (;;) {
        oh_message *message = oh_link_receive(link, OH_LONGEST_MESSAGE);
        if (message || link->ended ||
            oh_poll(&(struct pollfd){link->fd, POLLIN, 0}, 1, deadline) <= 0)
            return message;
    }
}
