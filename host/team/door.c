#include "team/door.h"

#include <string.h>

#include "base/deadline.h"
#include "base/descriptors.h"
#include "team/endpoint.h"
#include "team/protocol.h"

void oh_door_add(oh_door *door, int listener)
{
    door->listeners[door->listener_count++] = listener;
}

static oh_visitor take(oh_door *door, int index)
{
    oh_visitor visitor = door->waiting[index];

    door->waiting_count--;
    memmove(&door->waiting[index], &door->waiting[index + 1],
            (door->waiting_count - index) * sizeof visitor);
    return visitor;
}

static void turn_away(oh_door *door, int index)
{
    oh_visitor visitor = take(door, index);
    oh_link_close(&visitor.link);
}

void oh_door_close(oh_door *door)
{
    while (door->listener_count)
        oh_socket_close(&door->listeners[--door->listener_count]);
    while (door->waiting_count)
        turn_away(door, door->waiting_count - 1);
}

static onehop_status admit(oh_door *door, int listener)
{
    oh_visitor visitor = {.link = oh_link_on(-1)};

    if (door->greets)
        OH_TRY(oh_random(&visitor.challenge));
    visitor.link = oh_link_on(oh_answer(listener));
    if (visitor.link.ended) {
        /* Any other failure is that one connection's own. */
        return oh_is_shortage(errno) ? oh_fail_system("accept a connection") : ONEHOP_OK;
    }
    if (door->greets)
        oh_link_send(&visitor.link, OH_GREETING, &visitor.challenge, sizeof visitor.challenge, -1);
    if (door->waiting_count == OH_DOOR_WAITING)
        turn_away(door, 0);
    door->waiting[door->waiting_count++] = visitor;
    return ONEHOP_OK;
}

/* A connection that this process fails to read may be a rank's. One that waits for a greeting tries
 * again; one that has knocked does not. */
static onehop_status hear(oh_door *door, int index, oh_visitor *visitor, void *body)
{
    oh_message *message = oh_link_receive(&door->waiting[index].link, door->bytes);
    onehop_status status = message ? ONEHOP_OK : oh_link_status(&door->waiting[index].link);

    if (oh_message_read(message, door->kind, body, door->bytes))
        *visitor = take(door, index);
    else if (message || door->waiting[index].link.ended)
        turn_away(door, index);
    oh_message_free(message);
    return door->greets ? ONEHOP_OK : status;
}

onehop_status oh_door_wait(oh_door *door, struct pollfd *others, int count, int64_t deadline,
                           oh_visitor *visitor, void *body)
{
    struct pollfd watched[OH_DOOR_OTHERS + OH_DOOR_LISTENERS + OH_DOOR_WAITING];
    struct pollfd *listeners = watched + count;
    struct pollfd *waiting = listeners + door->listener_count;

    visitor->link = oh_link_on(-1);
    memcpy(watched, others, count * sizeof *others);
    for (int i = 0; i < door->listener_count; i++)
        listeners[i] = (struct pollfd){door->listeners[i], POLLIN, 0};
    for (int i = 0; i < door->waiting_count; i++)
        waiting[i] = (struct pollfd){door->waiting[i].link.fd, POLLIN, 0};
    if (oh_poll(watched, count + door->listener_count + door->waiting_count, deadline) < 0)
        return oh_fail_system("wait for the other ranks");
    memcpy(others, watched, count * sizeof *others);

    /* Those inside are heard before more come in, so a flood cannot push out one that has spoken.
     */
    for (int i = door->waiting_count - 1; i >= 0; i--) {
        if (waiting[i].revents)
            OH_TRY(hear(door, i, visitor, body));
        if (!visitor->link.ended)
            return ONEHOP_OK;
    }
    for (int i = 0; i < door->listener_count; i++)
        if (listeners[i].revents)
            OH_TRY(admit(door, door->listeners[i]));
    return ONEHOP_OK;
}
