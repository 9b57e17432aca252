/* Finding the chair, or becoming it. */
#include "team/meeting.h"

#include "base/deadline.h"
#include "base/descriptors.h"

/* One of a host's addresses may swallow packets, and must not starve the others. */
#define DIAL_MS 5000
#define WARN_AFTER_MS 10000

void oh_warn_if_slow(oh_meeting *meeting, const char *awaited)
{
    if (oh_now_ns() < meeting->warn_at)
        return;
    meeting->warn_at = OH_NEVER;
    oh_log(OH_LOG_WARN, meeting->card.rank, "still waiting for %s to join at %s%s", awaited,
           meeting->place.label, meeting->place.cure);
}

oh_verdict oh_own_verdict(const oh_meeting *meeting, onehop_status status)
{
    if (status == ONEHOP_ERR_SYSTEM || status == ONEHOP_ERR_ARGUMENT)
        oh_set_error("rank %d: %s", meeting->card.rank, onehop_last_error());
    return oh_verdict_of(status, -1);
}

static int listen_everywhere(int port)
{
    oh_endpoint v6 = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};
    oh_endpoint v4 = {.v4 = {.sin_family = AF_INET, .sin_port = htons(port)}};
    int fd = oh_listen(&v6);

    return fd < 0 && errno != EADDRINUSE ? oh_listen(&v4) : fd;
}

static bool is_own_outer_address(oh_endpoint endpoint)
{
    oh_endpoint_set_port(&endpoint, 0);
    int fd = oh_endpoint_is_loopback(&endpoint) ? -1 : oh_bind(&endpoint);
    bool is_own = fd >= 0;

    oh_socket_close(&fd);
    return is_own;
}

/* A name that means loopback here, or a router's address, says nothing of where ranks will come. */
static bool needs_every_interface(const oh_place *place)
{
    for (int i = 0; place->is_host_name && i < place->count; i++)
        if (is_own_outer_address(place->endpoints[i]))
            return false;
    return place->is_host_name;
}

/* Leaves the entrance with no listener if somebody else has the address. */
static onehop_status open_entrance(const oh_place *place, oh_door *entrance)
{
    bool everywhere = needs_every_interface(place);

    for (int i = 0; i < (everywhere ? 1 : place->count); i++) {
        int fd = everywhere ? listen_everywhere(oh_endpoint_port(&place->endpoints[0]))
                            : oh_listen(&place->endpoints[i]);
        if (fd >= 0)
            oh_door_add(entrance, fd);
        else if (errno == EADDRINUSE && !entrance->listener_count)
            return ONEHOP_OK;
    }
    if (entrance->listener_count)
        return ONEHOP_OK;
    if (errno == EADDRNOTAVAIL)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "rank 0 cannot listen at %s, which is not an address of its host",
                       place->label);
    oh_set_system_error("listen");
    return oh_fail(ONEHOP_ERR_SYSTEM, "at %s: %s", place->label, onehop_last_error());
}

static onehop_status visit(oh_meeting *meeting, const oh_endpoint *endpoint, bool *again)
{
    oh_link chair =
        oh_link_on(oh_dial(endpoint, oh_earlier(meeting->deadline, oh_deadline(DIAL_MS))));

    if (chair.ended) {
        *again = errno != EMFILE && errno != ENFILE;
        if (errno == EACCES && !meeting->place.tcp)
            return oh_fail(ONEHOP_ERR_SYSTEM, "another user's process listens there");
        return oh_fail_system("connect");
    }
    onehop_status status = oh_attend(meeting, &chair, again);
    oh_link_close(&chair);
    return status;
}

static onehop_status attempt(oh_meeting *meeting, oh_door *entrance, bool *again)
{
    const oh_place *place = &meeting->place;
    onehop_status status = ONEHOP_OK;

    *again = false;
    if (!place->tcp || meeting->card.rank == 0) {
        OH_TRY(open_entrance(place, entrance));
        if (entrance->listener_count)
            return oh_chair(meeting, entrance);
    }
    *again = true;
    for (int i = 0; *again && i < place->count; i++)
        status = visit(meeting, &place->endpoints[i], again);
    return status;
}

/* The last error is that of the last attempt. */
static onehop_status give_up(const oh_meeting *meeting)
{
    const oh_place *place = &meeting->place;

    if (place->tcp && meeting->card.rank == 0)
        return oh_fail(ONEHOP_ERR_SYSTEM, "rank 0 cannot listen at %s: the port is in use",
                       place->label);
    return oh_fail(ONEHOP_ERR_TIMEOUT, "%s at %s within " OH_SECONDS_FORMAT " (%s)",
                   place->tcp ? "rank 0 did not join" : "no rank answered", place->label,
                   OH_SECONDS(meeting->settings->timeout_ms), onehop_last_error());
}

static onehop_status keep_trying(oh_meeting *meeting, oh_door *entrance)
{
    int64_t deadline = meeting->deadline;
    int64_t pause_ns = 0;

    if (meeting->place.tcp && meeting->card.rank == 0)
        deadline = oh_earlier(deadline, oh_deadline(OH_PORT_PATIENCE_MS));
    for (;;) {
        bool again;
        onehop_status status = attempt(meeting, entrance, &again);
        if (!again)
            return status;
        if (oh_now_ns() >= deadline)
            return give_up(meeting);
        oh_warn_if_slow(meeting, meeting->place.tcp ? "rank 0" : "the other ranks");
        oh_back_off(&pause_ns, deadline);
    }
}

/* The chair's last word can reach some ranks and not others. Those hear of it as a relayed error.
 */
static void withdraw(oh_meeting *meeting, onehop_status status)
{
    oh_verdict verdict = oh_verdict_of(status, -1);

    for (int peer = 0; peer < ONEHOP_MAX_RANKS; peer++) {
        oh_link_send(&meeting->links[peer], OH_VERDICT, &verdict, sizeof verdict, -1);
        oh_link_close(&meeting->links[peer]);
    }
}

onehop_status oh_meet(oh_meeting *meeting)
{
    oh_door entrance = {.kind = OH_HELLO, .bytes = sizeof(oh_hello), .greets = true};
    oh_verdict before = oh_verdict_of(ONEHOP_ERR_SYSTEM, -1);
    onehop_status status = ONEHOP_OK;

    for (int peer = 0; peer < ONEHOP_MAX_RANKS; peer++)
        meeting->links[peer] = oh_link_on(-1);
    meeting->roster.contacts[meeting->card.rank] = meeting->card.contact;
    meeting->deadline = oh_deadline(meeting->settings->timeout_ms);
    meeting->warn_at = oh_deadline(WARN_AFTER_MS);
    if (meeting->card.world_size > 1)
        status = keep_trying(meeting, &entrance);

    if (meeting->place.tcp && meeting->card.rank == 0)
        oh_port_release(oh_endpoint_port(&meeting->place.endpoints[0]));
    oh_door_close(&meeting->door);
    if (status)
        withdraw(meeting, status);
    /* An attempt that came too early is no failure of the caller's. */
    if (!status)
        oh_set_error("%s", before.text);
    return status;
}
