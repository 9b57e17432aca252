/* Every exchange is the same: send to all, then wait until something has come from each. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "base/deadline.h"
#include "base/descriptors.h"
#include "team/state.h"

#define FIRST_LOOK_MS 2
#define LOOK_PERIOD_MS 25

bool oh_broadcast(oh_team *self, uint32_t kind, const void *body, size_t bytes, int fd)
{
    bool backlog = false;
    int error = 0;

    for (int step = 1; step < self->world_size && !self->said_goodbye; step++) {
        oh_peer *peer = &self->peers[(self->rank + step) % self->world_size];

        if (!oh_link_send(&peer->link, kind, body, bytes, peer->same_host ? fd : -1))
            error = errno;
        backlog |= peer->link.unsent.first || peer->link.error;
    }
    if (backlog)
        oh_watch_wake(self);
    errno = error;
    return !error;
}

static onehop_status fail_here(oh_team *self, const char *action)
{
    oh_set_system_error(action);
    return oh_team_fail(self, ONEHOP_ERR_SYSTEM, self->rank, "rank %d %s", self->rank,
                        onehop_last_error());
}

static onehop_status send_to_all(oh_team *self, uint32_t kind, const void *body, size_t bytes,
                                 int fd)
{
    pthread_mutex_lock(&self->lock);
    bool failed = self->first_error.status;
    bool sent = !failed && oh_broadcast(self, kind, body, bytes, fd);
    pthread_mutex_unlock(&self->lock);

    if (failed)
        return oh_team_status(self, NULL);
    return sent ? ONEHOP_OK : fail_here(self, "write to its peers");
}

/* Fills in whose part is missing, and gives whether any is. *lost is such a rank whose part will
 * never come, or -1. */
static bool find_missing(const oh_team *self, oh_wait *wait, int *lost)
{
    bool any = false;

    *lost = -1;
    for (int rank = self->world_size - 1; rank >= 0; rank--) {
        const oh_peer *peer = &self->peers[rank];

        wait->lacks[rank] =
            rank != self->rank &&
            (wait->kind == OH_WAIT_BARRIER ? peer->arrivals < wait->id : !peer->records.first);
        any |= wait->lacks[rank];
        if (wait->lacks[rank] && (peer->has_failed || atomic_load(&self->health.left[rank])))
            *lost = rank;
    }
    return any;
}

/* A rank may finish an exchange and abort while a third rank's part is still on its way here. That
 * exchange should succeed everywhere, so it outlives a relayed error if some rank has completed it.
 */
static onehop_status await_all(oh_team *self, oh_wait_kind kind)
{
    const int which = kind == OH_WAIT_EXCHANGE;
    uint64_t *completed = &self->report.completed[which];
    oh_wait wait = {kind, .call = which ? OH_NO_CALL
                                        : oh_signature_of(&(oh_shape){.collective = OH_BARRIER})};
    int64_t next_look = oh_deadline(FIRST_LOOK_MS);
    onehop_status status = ONEHOP_OK;
    int lost = -1;

    pthread_mutex_lock(&self->lock);
    wait.id = ++self->entered[which];
    while (!status && find_missing(self, &wait, &lost) && lost < 0) {
        if (self->has_given_up || (self->first_error.status && *completed < wait.id)) {
            status = oh_outcome_status(&self->first_error);
        } else if (!oh_has_passed(next_look)) {
            oh_cond_wait(&self->changed, &self->lock, next_look);
        } else {
            pthread_mutex_unlock(&self->lock);
            status = oh_team_still_waiting(self, &wait) ?: oh_team_ask_wait_hook(self);
            next_look = oh_deadline(LOOK_PERIOD_MS);
            pthread_mutex_lock(&self->lock);
        }
    }
    if (!status && lost < 0)
        *completed = MAX(*completed, wait.id);
    self->report.waiting &= ~(1U << kind);
    pthread_mutex_unlock(&self->lock);
    return lost < 0 ? status : oh_team_fail_lost(self, lost);
}

/* `all` and `fds` may each be NULL. The rank's own entries are left alone. */
static onehop_status exchange(oh_team *self, const void *mine, size_t bytes, int fd, char *all,
                              int *fds)
{
    int odd_rank = -1;
    bool no_room = false;

    OH_TRY(send_to_all(self, OH_RECORD, mine, bytes, fd));
    OH_TRY(await_all(self, OH_WAIT_EXCHANGE));
    pthread_mutex_lock(&self->lock);
    for (int rank = 0; rank < self->world_size; rank++) {
        oh_message *record = oh_queue_pop(&self->peers[rank].records);

        if (!record)
            continue;
        if (!oh_message_read(record, OH_RECORD, all ? all + rank * bytes : NULL, bytes))
            odd_rank = rank;
        no_room |= record->no_room;
        if (fds) {
            fds[rank] = record->fd;
            record->fd = -1;
        }
        oh_message_free(record);
    }
    pthread_mutex_unlock(&self->lock);

    if (odd_rank >= 0)
        return oh_team_fail(self, ONEHOP_ERR_MISMATCH, odd_rank,
                            "rank %d and rank %d are at different steps of setting up", self->rank,
                            odd_rank);
    errno = EMFILE;
    return no_room ? fail_here(self, "receive a descriptor (recvmsg)") : ONEHOP_OK;
}

onehop_status oh_team_all_gather(oh_team *self, const void *mine, void *all, size_t bytes)
{
    if (bytes > OH_LONGEST_MESSAGE)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "a record of %zu bytes is too long to exchange", bytes);
    OH_TRY(exchange(self, mine, bytes, -1, all, NULL));
    if (bytes)
        memmove((char *)all + self->rank * bytes, mine, bytes);
    return ONEHOP_OK;
}

onehop_status oh_team_all_gather_fds(oh_team *self, int mine, int *all)
{
    for (int rank = 0; rank < self->world_size; rank++)
        all[rank] = -1;
    if (mine >= 0)
        all[self->rank] = oh_descriptor_copy(mine);
    if (mine >= 0 && all[self->rank] < 0)
        return fail_here(self, "copy a descriptor (fcntl)");

    onehop_status status = exchange(self, NULL, 0, mine, NULL, all);
    for (int rank = 0; status && rank < self->world_size; rank++) {
        if (all[rank] >= 0)
            close(all[rank]);
        all[rank] = -1;
    }
    return status;
}

onehop_status oh_team_agree(oh_team *self, onehop_status mine, onehop_status *agreed)
{
    oh_outcome ours = oh_outcome_of(mine, self->rank);
    oh_outcome *all = calloc(self->world_size, sizeof *all);
    onehop_status status = all ? oh_team_all_gather(self, &ours, all, sizeof ours)
                               : fail_here(self, "allocate memory");

    *agreed = status;
    for (int rank = 0; all && !*agreed && rank < self->world_size; rank++) {
        oh_outcome_sanitize(&all[rank]);
        if (all[rank].status)
            *agreed = oh_fail((onehop_status)all[rank].status, "rank %d: %.*s", rank,
                              OH_MESSAGE_BYTES - 16, all[rank].text);
    }
    free(all);
    return status;
}

onehop_status oh_team_arrive(oh_team *self)
{
    return send_to_all(self, OH_ARRIVAL, NULL, 0, -1);
}

onehop_status oh_team_wait(oh_team *self)
{
    return await_all(self, OH_WAIT_BARRIER);
}
