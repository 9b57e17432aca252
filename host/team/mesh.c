/* A connection between every two ranks, so that none depends on a third. */
#include <string.h>

#include "base/deadline.h"
#include "base/descriptors.h"
#include "team/interface.h"
#include "team/meeting.h"

/* Where other hosts can reach this rank; AF_UNSPEC if it will dial them all itself. */
static onehop_status choose_tcp(const oh_meeting *meeting, const oh_link *chair,
                                oh_endpoint *endpoint)
{
    *endpoint = (oh_endpoint){0};
    if (!meeting->place.tcp) {
        if (meeting->settings->host_id[0])
            *endpoint = oh_endpoint_loopback();
    } else if (meeting->settings->interface[0]) {
        return oh_interface_choose(meeting->settings->interface, endpoint);
    } else if (chair) {
        *endpoint = oh_endpoint_of(chair->fd);
        if (endpoint->any.sa_family == AF_UNSPEC)
            return oh_fail_system("find this end of a connection");
        oh_endpoint_set_port(endpoint, 0);
    }
    return ONEHOP_OK;
}

onehop_status oh_mesh_listen(oh_meeting *meeting, const oh_link *chair)
{
    oh_contact *contact = &meeting->card.contact;

    oh_door_close(&meeting->door);
    meeting->door.kind = OH_KNOCK;
    meeting->door.bytes = sizeof(oh_knock);

    OH_TRY(oh_random(&contact->local));
    oh_endpoint endpoint = oh_endpoint_local(&contact->local);
    int fd = oh_listen(&endpoint);
    if (fd < 0)
        return oh_fail_system("listen on a Unix socket");
    oh_door_add(&meeting->door, fd);

    OH_TRY(choose_tcp(meeting, chair, &endpoint));
    if (endpoint.any.sa_family != AF_UNSPEC) {
        fd = oh_listen(&endpoint);
        if (fd < 0)
            return oh_fail_system("listen on a TCP port");
        oh_door_add(&meeting->door, fd);
        endpoint = oh_endpoint_of(fd);
        if (endpoint.any.sa_family == AF_UNSPEC)
            return oh_fail_system("find the TCP port that it listens on");
    }
    memcpy(&contact->tcp, &endpoint, sizeof contact->tcp);
    return ONEHOP_OK;
}

static oh_endpoint tcp_of(const oh_contact *contact)
{
    oh_endpoint endpoint = {0};

    if (contact->tcp.sin6_family == AF_INET || contact->tcp.sin6_family == AF_INET6)
        memcpy(&endpoint, &contact->tcp, sizeof contact->tcp);
    return endpoint;
}

static int reachability(const oh_contact *contact)
{
    oh_endpoint endpoint = tcp_of(contact);

    if (endpoint.any.sa_family == AF_UNSPEC)
        return 0;
    return oh_endpoint_is_loopback(&endpoint) ? 1 : 2;
}

/* The one that is harder to reach dials; between equals, the higher rank. */
static bool dials(const oh_roster *roster, int from, int to)
{
    const oh_contact *caller = &roster->contacts[from];
    const oh_contact *callee = &roster->contacts[to];

    if (caller->host == callee->host || reachability(caller) == reachability(callee))
        return from > to;
    return reachability(caller) < reachability(callee);
}

static oh_digest knock_proof(const oh_meeting *meeting, int from, int to)
{
    const struct {
        oh_digest session;
        int32_t from, to;
    } claim = {meeting->roster.session, from, to};

    return oh_sign(&meeting->place.key, "knock", &claim, sizeof claim);
}

static onehop_status dial_failure(const oh_endpoint *endpoint, int rank, int peer)
{
    char text[OH_ENDPOINT_TEXT_BYTES];
    int error = errno;

    if (oh_is_shortage(error))
        return oh_fail_system("connect to a peer");
    if (error == EACCES && endpoint->any.sa_family == AF_UNIX)
        return oh_fail(ONEHOP_ERR_SYSTEM, "rank %d runs on the same host as another user", peer);
    if (endpoint->any.sa_family == AF_UNIX)
        return oh_fail_left_meeting(peer);
    oh_endpoint_text(endpoint, text);
    errno = error;
    return oh_fail(ONEHOP_ERR_PEER_LOST,
                   "rank %d cannot be reached from rank %d at %s (%m); if it is alive, choose an "
                   "interface that all hosts share with NCCL_SOCKET_IFNAME",
                   peer, rank, text);
}

static onehop_status knock(oh_meeting *meeting, int peer)
{
    const oh_card *card = &meeting->card;
    const oh_contact *contact = &meeting->roster.contacts[peer];
    oh_endpoint endpoint =
        contact->host == card->contact.host ? oh_endpoint_local(&contact->local) : tcp_of(contact);
    oh_knock message = {knock_proof(meeting, card->rank, peer), card->rank};
    int64_t pause_ns = 0;
    int fd;

    while ((fd = oh_dial(&endpoint, meeting->deadline)) < 0) {
        if (errno != EAGAIN || oh_now_ns() >= meeting->deadline)
            return dial_failure(&endpoint, card->rank, peer);
        oh_back_off(&pause_ns, meeting->deadline);
    }
    meeting->links[peer] = oh_link_on(fd);
    if (!oh_link_send(&meeting->links[peer], OH_KNOCK, &message, sizeof message, -1))
        return oh_fail_system("write to a peer");
    return ONEHOP_OK;
}

static bool is_unlinked(const oh_meeting *meeting, int peer)
{
    return peer >= 0 && peer < meeting->card.world_size && peer != meeting->card.rank &&
           meeting->links[peer].fd < 0;
}

static int last_unlinked(const oh_meeting *meeting)
{
    int peer = meeting->card.world_size - 1;

    while (peer >= 0 && !is_unlinked(meeting, peer))
        peer--;
    return peer;
}

static onehop_status answer(oh_meeting *meeting, struct pollfd *lifelines, int count)
{
    oh_visitor visitor;
    oh_knock message;

    OH_TRY(oh_door_wait(&meeting->door, lifelines, count, meeting->deadline, &visitor, &message));
    if (visitor.link.ended)
        return ONEHOP_OK;
    oh_digest proof = knock_proof(meeting, message.rank, meeting->card.rank);
    if (oh_digest_equal(&proof, &message.proof) && is_unlinked(meeting, message.rank))
        meeting->links[message.rank] = visitor.link;
    else
        oh_link_close(&visitor.link);
    return ONEHOP_OK;
}

/* Each rank of this process needs a socket per peer, and for a moment as many passed descriptors.
 * The same limit also caps those in flight between all of a user's processes. */
static void make_room(const oh_meeting *meeting)
{
    const oh_contact *self = &meeting->card.contact;
    size_t world_size = meeting->card.world_size;
    size_t in_process = 0;
    size_t on_host = 0;

    for (size_t rank = 0; rank < world_size; rank++) {
        in_process += meeting->roster.contacts[rank].process == self->process;
        on_host += meeting->roster.contacts[rank].host == self->host;
    }
    size_t held = 2 * in_process * (world_size + on_host + 4);
    oh_allow_descriptors(held > on_host * on_host ? held : on_host * on_host);
}

onehop_status oh_mesh_connect(oh_meeting *meeting, struct pollfd *lifelines, int count)
{
    make_room(meeting);
    meeting->deadline = oh_deadline(meeting->settings->timeout_ms);
    for (int peer = 0; peer < meeting->card.world_size; peer++)
        if (dials(&meeting->roster, meeting->card.rank, peer))
            OH_TRY(knock(meeting, peer));

    while (last_unlinked(meeting) >= 0) {
        if (oh_now_ns() >= meeting->deadline)
            return oh_fail_unlinked(meeting, last_unlinked(meeting));
        OH_TRY(answer(meeting, lifelines, count));
        for (int i = 0; i < count; i++)
            if (lifelines[i].revents)
                return ONEHOP_OK;
    }
    return ONEHOP_OK;
}
