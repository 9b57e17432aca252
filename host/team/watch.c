/* The thread that reads every link, and so notices a departure or an error at once. */
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/deadline.h"
#include "base/descriptors.h"
#include "base/thread.h"
#include "team/state.h"

#define CONGESTION_RETRY_MS 2

void oh_watch_wake(oh_team *self)
{
    if (self->wake >= 0)
        eventfd_write(self->wake, 1);
}

static void record_departure(oh_team *self, int rank, bool orderly)
{
    if (atomic_load(&self->health.left[rank]))
        return;
    oh_run_hook(self);
    pthread_mutex_lock(&self->lock);
    atomic_store(&self->health.left[rank], orderly ? OH_SAID_GOODBYE : OH_CUT_OFF);
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    oh_run_hook(self);
}

static void take_relayed_error(oh_team *self, int rank, const oh_outcome *error)
{
    if (!atomic_load(&self->health.status)) {
        oh_run_hook(self);
        oh_record_error(self, error, false);
    }
    pthread_mutex_lock(&self->lock);
    self->peers[rank].has_failed = true;
    pthread_mutex_unlock(&self->lock);
}

/* Files what the exchanges wait for. Returns the first message of any other kind, if one comes. */
static oh_message *file_messages(oh_team *self, oh_peer *peer)
{
    oh_message *message;

    pthread_mutex_lock(&self->lock);
    while ((message = oh_link_receive(&peer->link, OH_LONGEST_MESSAGE))) {
        if (message->header.kind == OH_RECORD) {
            oh_queue_push(&peer->records, message);
        } else if (message->header.kind == OH_ARRIVAL) {
            peer->arrivals++;
            oh_message_free(message);
        } else if (message->header.kind == OH_REPORT || message->header.kind == OH_QUESTION) {
            oh_file_report(self, peer, message);
        } else {
            break;
        }
    }
    pthread_mutex_unlock(&self->lock);
    return message;
}

/* A link that this process could not keep up is its own failure, not the peer's death. It stays
 * open, since a closed socket says that a rank's kernels have ended. What it may have dropped, and
 * the peer still needs, is sent again. */
static void stop_reading(oh_team *self, int rank)
{
    oh_peer *peer = &self->peers[rank];

    pthread_mutex_lock(&self->lock);
    const onehop_status status = oh_link_status(&peer->link);
    peer->link.ended = false;
    peer->is_unread = true;
    pthread_mutex_unlock(&self->lock);
    oh_team_fail(self, status, self->rank, "rank %d %s", self->rank, onehop_last_error());

    /* Not before the error is recorded, or a waiting exchange would blame the peer. */
    pthread_mutex_lock(&self->lock);
    peer->has_failed = true;
    oh_link_send(&peer->link, OH_OUTCOME, &self->first_error, sizeof self->first_error, -1);
    if (self->said_goodbye)
        oh_link_send(&peer->link, OH_GOODBYE, NULL, 0, -1);
    pthread_mutex_unlock(&self->lock);
}

static bool is_newly_broken(oh_team *self, int rank)
{
    pthread_mutex_lock(&self->lock);
    const bool is_broken = self->peers[rank].link.error && !self->peers[rank].is_unread;
    pthread_mutex_unlock(&self->lock);
    return is_broken;
}

static void close_link(oh_team *self, int rank)
{
    oh_link *link = &self->peers[rank].link;

    pthread_mutex_lock(&self->lock);
    if (link->is_unreachable && !self->health.left[rank])
        self->health.has_unreachable = self->peers[rank].is_unreachable = true;
    oh_link_close(link);
    pthread_mutex_unlock(&self->lock);
    record_departure(self, rank, false);
}

static void read_peer(oh_team *self, int rank)
{
    oh_peer *peer = &self->peers[rank];
    oh_outcome error;

    for (oh_message *message; (message = file_messages(self, peer)); oh_message_free(message)) {
        if (oh_outcome_read(message, &error)) {
            take_relayed_error(self, rank, &error);
        } else if (message->header.kind == OH_GOODBYE || message->header.kind == OH_SUSPENSION) {
            peer->has_suspended = message->header.kind == OH_SUSPENSION;
            record_departure(self, rank, true);
        }
    }
    if (peer->link.ended && !is_newly_broken(self, rank))
        close_link(self, rank);
}

/* Sends what is queued and lists what to wait for. Returns how long the wait may be. */
static int64_t prepare(oh_team *self, struct pollfd *watched)
{
    int64_t deadline = OH_NEVER;
    bool is_broken = false;

    for (int rank = 0; rank < self->world_size; rank++) {
        oh_link *link = &self->peers[rank].link;

        oh_link_flush(link);
        watched[rank] =
            (struct pollfd){link->fd, self->peers[rank].is_unread ? POLLRDHUP : POLLIN, 0};
        is_broken |= link->error && !self->peers[rank].is_unread;
        if (link->is_congested)
            deadline = oh_deadline(CONGESTION_RETRY_MS);
        else if (link->unsent.first)
            watched[rank].events |= POLLOUT;
    }
    watched[self->rank].fd = self->wake;
    return is_broken ? oh_deadline(0) : deadline;
}

static void *watch(void *argument)
{
    oh_team *self = argument;
    struct pollfd watched[ONEHOP_MAX_RANKS];
    int64_t last_tick = oh_running_ns();
    eventfd_t wakes;

    for (;;) {
        pthread_mutex_lock(&self->lock);
        bool stopping = self->stopping;
        int64_t period_ns = self->hook_period_ms * INT64_C(1000000);
        int64_t deadline = prepare(self, watched);
        self->passes++;
        pthread_cond_broadcast(&self->changed);
        pthread_mutex_unlock(&self->lock);
        if (stopping)
            return NULL;

        int64_t tick = period_ns ? last_tick + period_ns : OH_NEVER;
        oh_poll(watched, self->world_size, oh_earlier(deadline, tick));
        if (watched[self->rank].revents)
            eventfd_read(self->wake, &wakes);
        for (int rank = 0; rank < self->world_size; rank++) {
            if (rank != self->rank && watched[rank].revents & ~POLLOUT)
                (self->peers[rank].is_unread ? close_link : read_peer)(self, rank);
            if (is_newly_broken(self, rank))
                stop_reading(self, rank);
        }
        if (oh_has_passed(tick)) {
            oh_run_hook(self);
            last_tick = oh_running_ns();
        }
    }
}

/* The pass that is under way may have looked too early, so this waits for the end of the next. */
void oh_team_catch_up(oh_team *self)
{
    pthread_mutex_lock(&self->lock);
    for (const uint64_t enough = self->passes + 2; self->passes < enough;) {
        oh_watch_wake(self);
        pthread_cond_wait(&self->changed, &self->lock);
    }
    pthread_mutex_unlock(&self->lock);
}

onehop_status oh_watch_start(oh_team *self)
{
    for (int rank = 0; rank < self->world_size; rank++)
        self->peers[rank].link.is_watched = true;
    self->wake = oh_descriptor_lift(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (self->wake < 0)
        return oh_fail_system("make an event descriptor (eventfd)");
    onehop_status status = oh_thread_start(&self->thread, "onehop-watch", watch, self);
    if (status) {
        close(self->wake);
        self->wake = -1;
    }
    return status;
}

void oh_watch_stop(oh_team *self)
{
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_mutex_unlock(&self->lock);
    oh_watch_wake(self);
    pthread_join(self->thread, NULL);
    close(self->wake);
}
