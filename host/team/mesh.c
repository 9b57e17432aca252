/* A connection between every two ranks, so that none depends on a third. */
#include <string.h>
#include <sys/param.h>

#include "base/deadline.h"
#include "base/descriptors.h"
#include "team/bootstrap.h"

/* Where other hosts can reach this rank. The root's host connects to all others, so its ranks need
 * no port, and get AF_UNSPEC. */
static onehop_status choose_tcp(const oh_bootstrap *boot, const oh_link *root,
                                oh_endpoint *endpoint)
{
    const oh_settings *settings = boot->join->settings;

    *endpoint = (oh_endpoint){0};
    if (!boot->address.tcp && settings->host_id[0])
        *endpoint = oh_endpoint_loopback();
    if (!boot->address.tcp || !root)
        return ONEHOP_OK;
    const oh_endpoint near = oh_endpoint_of(root->fd);
    if (near.any.sa_family == AF_UNSPEC)
        return oh_fail_socket("find this end of a connection");
    if (near.any.sa_family == AF_UNIX)
        return ONEHOP_OK;
    if (settings->interface[0])
        return oh_interface_choose(settings->interface, endpoint);
    *endpoint = near;
    oh_endpoint_set_port(endpoint, 0);
    return ONEHOP_OK;
}

onehop_status oh_mesh_listen(oh_bootstrap *boot, const oh_link *root)
{
    oh_contact *contact = &boot->info.contact;

    oh_listener_close(&boot->listener);
    boot->listener.kind = OH_PEER_HELLO;
    boot->listener.bytes = sizeof(oh_peer_hello);

    OH_TRY(oh_random(&contact->local));
    oh_endpoint endpoint = oh_endpoint_local(&contact->local);
    int fd = oh_listen(&endpoint);
    if (fd < 0)
        return oh_fail_socket("listen on a Unix socket");
    oh_listener_add(&boot->listener, fd);

    OH_TRY(choose_tcp(boot, root, &endpoint));
    if (endpoint.any.sa_family != AF_UNSPEC) {
        fd = oh_listen(&endpoint);
        if (fd < 0)
            return oh_fail_socket("listen on a TCP port");
        oh_listener_add(&boot->listener, fd);
        endpoint = oh_endpoint_of(fd);
        if (endpoint.any.sa_family == AF_UNSPEC)
            return oh_fail_socket("find the TCP port that it listens on");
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

/* The one that is harder to reach connects; between equals, the higher rank. */
static bool connects(const oh_contacts *contacts, int from, int to)
{
    const oh_contact *caller = &contacts->of[from];
    const oh_contact *callee = &contacts->of[to];

    if (caller->host == callee->host || reachability(caller) == reachability(callee))
        return from > to;
    return reachability(caller) < reachability(callee);
}

static oh_digest peer_hello_proof(const oh_bootstrap *boot, int from, int to)
{
    const struct {
        oh_digest session;
        int32_t from, to;
    } claim = {boot->contacts.session, from, to};

    return oh_sign(&boot->address.key, "peer hello", &claim, sizeof claim);
}

static onehop_status connect_failure(const oh_endpoint *endpoint, int rank, int peer)
{
    char text[OH_ENDPOINT_TEXT_BYTES];
    int error = errno;

    if (oh_is_shortage(error))
        return oh_fail_socket("connect to a peer");
    if (error == EACCES && endpoint->any.sa_family == AF_UNIX)
        return oh_fail(ONEHOP_ERR_SYSTEM, "rank %d runs on the same host as another user", peer);
    if (endpoint->any.sa_family == AF_UNIX)
        return oh_fail_left_early(peer);
    oh_endpoint_text(endpoint, text);
    errno = error;
    return oh_fail(ONEHOP_ERR_PEER_LOST,
                   "rank %d cannot be reached from rank %d at %s (%m); if it is alive, choose an "
                   "interface that all hosts share with NCCL_SOCKET_IFNAME",
                   peer, rank, text);
}

static onehop_status connect_to(oh_bootstrap *boot, int peer)
{
    const oh_rank_info *info = &boot->info;
    const oh_contact *contact = &boot->contacts.of[peer];
    const bool is_local = contact->host == boot->contacts.of[info->rank].host;
    oh_endpoint endpoint = is_local ? oh_endpoint_local(&contact->local) : tcp_of(contact);
    oh_peer_hello message = {peer_hello_proof(boot, info->rank, peer), info->rank};
    int64_t pause_ns = 0;
    int fd;

    while ((fd = oh_bootstrap_connect(boot, &endpoint, OH_NEVER)) < 0) {
        if (errno != EAGAIN || oh_has_passed(oh_next_look(boot)))
            return connect_failure(&endpoint, info->rank, peer);
        oh_back_off(&pause_ns, boot->deadline);
    }
    boot->links[peer] = oh_link_on(fd);
    if (!oh_link_send(&boot->links[peer], OH_PEER_HELLO, &message, sizeof message, -1))
        return oh_fail_system("write to a peer (sendmsg)");
    return ONEHOP_OK;
}

static bool is_unlinked(const oh_bootstrap *boot, int peer)
{
    return peer >= 0 && peer < boot->info.world_size && peer != boot->info.rank &&
           boot->links[peer].fd < 0;
}

static int last_unlinked(const oh_bootstrap *boot)
{
    int peer = boot->info.world_size - 1;

    while (peer >= 0 && !is_unlinked(boot, peer))
        peer--;
    return peer;
}

static onehop_status accept_peer(oh_bootstrap *boot, struct pollfd *others, int count)
{
    oh_connection connection;
    oh_peer_hello message;

    OH_TRY(oh_listener_wait(&boot->listener, others, count, oh_next_look(boot), &connection,
                            &message));
    if (connection.link.ended)
        return ONEHOP_OK;
    oh_digest proof = peer_hello_proof(boot, message.rank, boot->info.rank);
    if (oh_digest_equal(&proof, &message.proof) && is_unlinked(boot, message.rank))
        boot->links[message.rank] = connection.link;
    else
        oh_link_close(&connection.link);
    return ONEHOP_OK;
}

/* Each rank of this process needs a socket per peer, and for a moment as many passed descriptors.
 * The same limit also caps those in flight between all of a user's processes. */
static void make_room(const oh_bootstrap *boot)
{
    const oh_contact *self = &boot->contacts.of[boot->info.rank];
    size_t world_size = boot->info.world_size;
    size_t in_process = 0;
    size_t on_host = 0;

    for (size_t rank = 0; rank < world_size; rank++) {
        in_process += boot->contacts.of[rank].process == self->process;
        on_host += boot->contacts.of[rank].host == self->host;
    }
    size_t held = 2 * in_process * (world_size + on_host + 4);
    oh_reserve_descriptors(OH_SPARE_DESCRIPTORS + MAX(held, on_host * on_host));
}

onehop_status oh_mesh_connect(oh_bootstrap *boot, struct pollfd *others, int count)
{
    make_room(boot);
    if (!boot->is_aborted)
        boot->deadline = oh_deadline(boot->timeout_ms);
    for (int peer = 0; peer < boot->info.world_size; peer++)
        if (connects(&boot->contacts, boot->info.rank, peer))
            OH_TRY(connect_to(boot, peer));

    while (last_unlinked(boot) >= 0) {
        if (oh_has_passed(boot->deadline))
            return oh_fail_unlinked(boot, last_unlinked(boot));
        OH_TRY(accept_peer(boot, others, count));
        for (int i = 0; i < count; i++)
            if (others[i].revents)
                return ONEHOP_OK;
    }
    return ONEHOP_OK;
}
