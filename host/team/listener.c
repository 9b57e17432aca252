#include "team/listener.h"

#include <string.h>

#include "base/deadline.h"
#include "base/descriptors.h"
#include "team/endpoint.h"
#include "team/protocol.h"

void oh_listener_add(oh_listener *listener, int fd)
{
    listener->sockets[listener->socket_count++] = fd;
}

static oh_connection take(oh_listener *listener, int index)
{
    oh_connection connection = listener->pending[index];

    listener->pending_count--;
    memmove(&listener->pending[index], &listener->pending[index + 1],
            (listener->pending_count - index) * sizeof connection);
    return connection;
}

static void drop(oh_listener *listener, int index)
{
    oh_connection connection = take(listener, index);
    oh_link_close(&connection.link);
}

void oh_listener_close(oh_listener *listener)
{
    while (listener->socket_count)
        oh_socket_close(&listener->sockets[--listener->socket_count]);
    while (listener->pending_count)
        drop(listener, listener->pending_count - 1);
}

static onehop_status admit(oh_listener *listener, int fd)
{
    oh_connection connection = {.link = oh_link_on(-1)};

    if (listener->sends_challenge)
        OH_TRY(oh_random(&connection.challenge));
    connection.link = oh_link_on(oh_accept(fd));
    if (connection.link.ended) {
        /* Any other failure is that one connection's own. */
        return oh_is_shortage(errno) ? oh_fail_socket("accept a connection") : ONEHOP_OK;
    }
    if (listener->sends_challenge)
        oh_link_send(&connection.link, OH_CHALLENGE, &connection.challenge,
                     sizeof connection.challenge, -1);
    if (listener->pending_count == OH_LISTENER_PENDING)
        drop(listener, 0);
    listener->pending[listener->pending_count++] = connection;
    return ONEHOP_OK;
}

/* A connection that this process fails to read may be a rank's. At the root that rank connects
 * again; in the mesh it does not, so there the failure is reported. */
static onehop_status hear(oh_listener *listener, int index, oh_connection *connection, void *body)
{
    oh_message *message = oh_link_receive(&listener->pending[index].link, listener->bytes);
    onehop_status status = message ? ONEHOP_OK : oh_link_status(&listener->pending[index].link);

    if (oh_message_read(message, listener->kind, body, listener->bytes))
        *connection = take(listener, index);
    else if (message || listener->pending[index].link.ended)
        drop(listener, index);
    oh_message_free(message);
    return listener->sends_challenge ? ONEHOP_OK : status;
}

onehop_status oh_listener_wait(oh_listener *listener, struct pollfd *others, int count,
                               int64_t deadline, oh_connection *connection, void *body)
{
    struct pollfd watched[OH_LISTENER_OTHERS + OH_LISTENER_SOCKETS + OH_LISTENER_PENDING];
    struct pollfd *listeners = watched + count;
    struct pollfd *waiting = listeners + listener->socket_count;

    connection->link = oh_link_on(-1);
    memcpy(watched, others, count * sizeof *others);
    for (int i = 0; i < listener->socket_count; i++)
        listeners[i] = (struct pollfd){listener->sockets[i], POLLIN, 0};
    for (int i = 0; i < listener->pending_count; i++)
        waiting[i] = (struct pollfd){listener->pending[i].link.fd, POLLIN, 0};
    if (oh_poll(watched, count + listener->socket_count + listener->pending_count, deadline) < 0)
        return oh_fail_system("wait for the other ranks (poll)");
    memcpy(others, watched, count * sizeof *others);

    /* Reading comes before accepting, so that a flood cannot push out a rank that has spoken. */
    for (int i = listener->pending_count - 1; i >= 0; i--) {
        if (waiting[i].revents)
            OH_TRY(hear(listener, i, connection, body));
        if (!connection->link.ended)
            return ONEHOP_OK;
    }
    for (int i = 0; i < listener->socket_count; i++)
        if (listeners[i].revents)
            OH_TRY(admit(listener, listener->sockets[i]));
    return ONEHOP_OK;
}
