/* The communicator's first error, and the hook that hears of every change. */
#include <stdarg.h>
#include <stdio.h>

#include "team/state.h"

oh_health *oh_team_health(oh_team *self)
{
    return &self->health;
}

void oh_run_hook(oh_team *self)
{
    pthread_mutex_lock(&self->lock);
    void (*hook)(void *) = self->hook;
    void *context = self->hook_context;
    if (hook) {
        self->hooks_running++;
        pthread_mutex_unlock(&self->lock);
        hook(context);
        pthread_mutex_lock(&self->lock);
        if (!--self->hooks_running)
            pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
}

void oh_team_watch(oh_team *self, void (*hook)(void *), void *context, int period_ms)
{
    pthread_mutex_lock(&self->lock);
    self->hook = hook;
    self->hook_context = context;
    self->hook_period_ms = hook ? period_ms : 0;
    while (!hook && self->hooks_running)
        pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
    if (hook && period_ms)
        oh_watch_wake(self);
    oh_run_hook(self);
}

void oh_team_add_stop_word(oh_team *self, uint32_t *word)
{
    pthread_mutex_lock(&self->lock);
    self->stop_words[self->stop_words[0] != NULL] = word;
    if (self->first_error.status)
        __atomic_store_n(word, 1, __ATOMIC_SEQ_CST);
    pthread_mutex_unlock(&self->lock);
}

void oh_team_remove_stop_word(oh_team *self, const uint32_t *word)
{
    pthread_mutex_lock(&self->lock);
    for (int i = 0; i < OH_STOP_WORDS; i++)
        if (self->stop_words[i] == word)
            self->stop_words[i] = NULL;
    pthread_mutex_unlock(&self->lock);
}

bool oh_team_all_have_failed(oh_team *self)
{
    bool all = true;

    pthread_mutex_lock(&self->lock);
    for (int rank = 0; rank < self->world_size; rank++)
        all &= rank == self->rank || self->peers[rank].has_failed || self->health.left[rank];
    pthread_mutex_unlock(&self->lock);
    return all;
}

/* The order matters. Whoever sees a call end without its result must find the status, so that comes
 * before the stop words. A peer that hears the error may abort NCCL, so they come before it is
 * sent. A relayed one is passed on too, so that on every link the cause comes before the departure
 * that it leads to. */
void oh_record_error(oh_team *self, const oh_outcome *error, bool ours)
{
    pthread_mutex_lock(&self->lock);
    bool first = !self->first_error.status;
    self->has_given_up |= ours;
    if (first) {
        self->first_error = *error;
        atomic_store(&self->health.status, error->status);
        for (int i = 0; i < OH_STOP_WORDS; i++)
            if (self->stop_words[i])
                __atomic_store_n(self->stop_words[i], 1, __ATOMIC_SEQ_CST);
        oh_broadcast_report(self);
        oh_broadcast(self, OH_OUTCOME, error, sizeof *error, -1);
        if (ours || !self->said_goodbye)
            oh_log(OH_LOG_ERROR, self->rank, "%s", error->text);
    }
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    if (first)
        oh_run_hook(self);
}

onehop_status oh_team_status(oh_team *self, int *culprit)
{
    /* Once the status is set, the first error never changes. */
    bool failed = atomic_load(&self->health.status);

    if (culprit)
        *culprit = failed ? self->first_error.culprit : -1;
    if (!failed)
        return ONEHOP_OK;
    /* The caller may exit at once, so this waits until the error has been sent and logged. */
    pthread_mutex_lock(&self->lock);
    pthread_mutex_unlock(&self->lock);
    return oh_outcome_status(&self->first_error);
}

onehop_status oh_team_fail(oh_team *self, onehop_status status, int culprit, const char *format,
                           ...)
{
    oh_outcome error = {.status = status, .culprit = culprit};
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(error.text, sizeof error.text, format, arguments);
    va_end(arguments);
    oh_record_error(self, &error, true);
    return oh_team_status(self, NULL);
}

onehop_status oh_team_fail_lost(oh_team *self, int peer)
{
    bool orderly = atomic_load(&self->health.left[peer]) == OH_SAID_GOODBYE;

    return oh_team_fail(self, ONEHOP_ERR_PEER_LOST, peer, "rank %d %s before a call that needs it",
                        peer,
                        self->peers[peer].has_suspended ? "suspended its communicator"
                        : orderly                       ? "destroyed its communicator"
                                                        : "died or was cut off");
}

onehop_status oh_team_fail_mismatch(oh_team *self, const oh_signature *calls)
{
    char text[OH_MESSAGE_BYTES];
    const int odd_rank = oh_find_odd_rank(calls, self->world_size, text, sizeof text);

    return oh_team_fail(self, ONEHOP_ERR_MISMATCH, odd_rank, "%s", text);
}

onehop_status oh_team_ask_wait_hook(oh_team *self)
{
    if (!self->health.wait_hook || !self->health.wait_hook(self->health.wait_context))
        return ONEHOP_OK;
    return oh_team_fail(self, ONEHOP_ERR_ABORTED, self->rank,
                        "rank %d was interrupted while it waited for its peers", self->rank);
}
