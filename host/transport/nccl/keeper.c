/* NCCL has no timeout, and making or ending its communicator can block for good: on a dead peer, or
 * on a graph that holds its calls. So a thread of its own does both, and in between watches for a
 * reason to abort it. */
#include "transport/nccl/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/deadline.h"
#include "base/thread.h"

#define PERIOD_MS 25
/* A peer can finish a call, and leave, a moment before our side of it ends. */
#define DEPARTURE_GRACE_MS 500
/* An aborted kernel of NCCL's sends on garbage, which a peer's kernel takes for data. So the peers
 * get this long to hear of the failure, and to stop their own marks, before the abort. */
#define PEERS_GRACE_MS 200
/* For a caller to come out of NCCL. One that is stuck there is released only by the abort. */
#define CALLER_GRACE_MS 100
#define ENDING_GRACE_MS 2000
/* A keeper that is still joining when it is dismissed most likely waits for a rank that is gone. */
#define JOINING_GRACE_MS 200

typedef struct {
    uint64_t calls;
    int64_t since, left_since; /* of the call that is running; 0 if none, or if no rank has left */
} stall;

static void wait_until(oh_nccl *self, int64_t deadline)
{
    oh_cond_wait(&self->changed, &self->lock, deadline);
}

static bool has_passed(int64_t since, int64_t milliseconds)
{
    return milliseconds != ONEHOP_FOREVER && (oh_running_ns() - since) / 1000000 > milliseconds;
}

static void look_for_stall(const oh_nccl *self, stall *seen)
{
    const oh_world *world = self->world;
    bool inside = __atomic_load_n(&self->marks->running, __ATOMIC_RELAXED);
    uint64_t calls = __atomic_load_n(&self->marks->calls, __ATOMIC_RELAXED);
    int gone = oh_first_departure(world);

    if (inside && self->marks->signature_count >> OH_COUNT_BITS == OH_REFUSED)
        self->marks->released = self->marks->ended + 1;
    if (!inside || calls != seen->calls || !seen->since) {
        *seen = (stall){calls, inside ? oh_running_ns() : 0, 0};
        return;
    }
    if (gone >= 0 && !seen->left_since)
        seen->left_since = oh_running_ns();
    if (seen->left_since && has_passed(seen->left_since, DEPARTURE_GRACE_MS))
        oh_team_fail_lost(world->team, gone);
    else if (has_passed(seen->since, world->settings.timeout_ms))
        oh_team_fail(world->team, ONEHOP_ERR_TIMEOUT, -1,
                     "a call that rank %d handed to NCCL did not end within %g s; some rank "
                     "has not made it",
                     world->rank, (double)world->settings.timeout_ms / 1000);
}

/* A caller that is inside NCCL is told of the error itself. */
static onehop_status ask_for_error(oh_nccl *self)
{
    int result = OH_NCCL_SUCCESS;

    if (!oh_nccl_claim(self, OH_USER_KEEPER))
        return ONEHOP_OK;
    self->nccl.CommGetAsyncError(self->comm, &result);
    atomic_store(&self->user, OH_USER_NOBODY);
    return result == OH_NCCL_IN_PROGRESS ? ONEHOP_OK
                                         : oh_nccl_check(&self->nccl, "CommGetAsyncError", result);
}

/* A keeper that is dismissed need not wait, since its rank has no kernel left. */
static void stop_marks(oh_nccl *self)
{
    const int64_t deadline = oh_deadline(PEERS_GRACE_MS);

    __atomic_store_n(&self->marks->stop, 1, __ATOMIC_SEQ_CST);
    while (self->world && oh_running_ns() < deadline)
        wait_until(self, deadline);
}

/* Under the lock. Returns after a failure or once dismissed, with whether NCCL must be aborted:
 * ncclCommDestroy refuses a communicator that has an error. */
static bool watch(oh_nccl *self)
{
    stall seen = {0};

    while (self->world) {
        if (oh_has_failed(self->world)) {
            stop_marks(self);
            return true;
        }
        look_for_stall(self, &seen);
        if (ask_for_error(self))
            oh_nccl_fail(self, ONEHOP_ERR_NCCL);
        wait_until(self, oh_deadline(PERIOD_MS));
    }
    return self->failed || ask_for_error(self);
}

static void abort_comm(oh_nccl *self)
{
    for (int waited = 0; atomic_load(&self->user) && waited < CALLER_GRACE_MS; waited++)
        usleep(1000);
    self->nccl.CommAbort(self->comm);
}

static void free_all(oh_nccl *self)
{
    oh_cu.DevicePrimaryCtxRelease(self->device);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

/* Under the lock, as are the next two. */
static void announce(oh_nccl *self, onehop_status status, oh_keeper_state next)
{
    if (status)
        snprintf(self->refusal, sizeof self->refusal, "%s", onehop_last_error());
    self->keeper = status ? OH_KEEPER_REFUSED : next;
    pthread_cond_broadcast(&self->changed);
}

static bool join(oh_nccl *self)
{
    while (self->keeper == OH_KEEPER_WAITING && self->world)
        pthread_cond_wait(&self->changed, &self->lock);
    if (self->keeper == OH_KEEPER_WAITING) {
        announce(self, ONEHOP_OK, OH_KEEPER_DONE);
        return false;
    }
    pthread_mutex_unlock(&self->lock);
    onehop_status status =
        OH_NCCL(&self->nccl, CommInitRank, &self->comm, self->world_size, self->id, self->rank);
    pthread_mutex_lock(&self->lock);
    announce(self, status, OH_KEEPER_READY);
    return !status;
}

static void watch_and_end(oh_nccl *self)
{
    bool failed = watch(self);

    pthread_mutex_unlock(&self->lock);
    if (failed)
        abort_comm(self);
    else
        self->nccl.CommDestroy(self->comm);
    pthread_mutex_lock(&self->lock);
    announce(self, ONEHOP_OK, OH_KEEPER_DONE);
}

static void *keep(void *argument)
{
    oh_nccl *self = argument;
    CUstreamCaptureMode mode;
    onehop_status status = oh_cuda_enter(self->context, &mode);

    pthread_mutex_lock(&self->lock);
    announce(self, status, OH_KEEPER_WAITING);
    if (!status && join(self))
        watch_and_end(self);
    bool orphaned = self->orphaned;
    pthread_mutex_unlock(&self->lock);
    if (!status)
        oh_cuda_leave(mode);
    if (orphaned)
        free_all(self);
    return NULL;
}

/* A rank whose peer was refused would wait in NCCL for good, so the ranks compare notes meanwhile.
 * That exchange also notices a death. */
static onehop_status await_join(oh_nccl *self, const oh_world *world)
{
    const int64_t deadline = oh_deadline(world->settings.timeout_ms);

    for (;;) {
        oh_keeper_state all[ONEHOP_MAX_RANKS];
        onehop_status status = ONEHOP_OK;
        bool ready = true;

        pthread_mutex_lock(&self->lock);
        if (self->keeper == OH_KEEPER_JOINING)
            wait_until(self, oh_deadline(PERIOD_MS));
        oh_keeper_state ours = self->keeper;
        pthread_mutex_unlock(&self->lock);

        if (ours == OH_KEEPER_REFUSED)
            status = oh_fail(ONEHOP_ERR_NCCL, "%s", self->refusal);
        else if (ours == OH_KEEPER_JOINING && oh_running_ns() > deadline)
            status = oh_fail(ONEHOP_ERR_NCCL, "ncclCommInitRank did not end within the timeout");
        OH_TRY(oh_agree(world, status));
        OH_TRY(oh_team_all_gather(world->team, &ours, all, sizeof ours));
        for (int rank = 0; rank < world->world_size; rank++)
            ready &= all[rank] == OH_KEEPER_READY;
        if (ready)
            return ONEHOP_OK;
    }
}

onehop_status oh_keeper_start(oh_nccl *self, bool *started)
{
    const oh_world *world = self->world;

    self->rank = world->rank;
    self->world_size = world->world_size;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    OH_TRY(oh_thread_start(&self->thread, "onehop-nccl", keep, self));
    *started = true;

    pthread_mutex_lock(&self->lock);
    while (self->keeper == OH_KEEPER_STARTING)
        pthread_cond_wait(&self->changed, &self->lock);
    bool refused = self->keeper == OH_KEEPER_REFUSED;
    pthread_mutex_unlock(&self->lock);
    return refused ? oh_fail(ONEHOP_ERR_CUDA, "%s", self->refusal) : ONEHOP_OK;
}

onehop_status oh_keeper_join(oh_nccl *self)
{
    pthread_mutex_lock(&self->lock);
    announce(self, ONEHOP_OK, OH_KEEPER_JOINING);
    pthread_mutex_unlock(&self->lock);
    return await_join(self, self->world);
}

void oh_keeper_dismiss(oh_nccl *self, bool failed)
{
    pthread_mutex_lock(&self->lock);
    self->world = NULL;
    self->failed = failed;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

void oh_keeper_release(oh_nccl *self)
{
    const pthread_t thread = self->thread;

    pthread_mutex_lock(&self->lock);
    const int64_t deadline =
        oh_deadline(self->keeper == OH_KEEPER_JOINING ? JOINING_GRACE_MS : ENDING_GRACE_MS);
    while (self->keeper <= OH_KEEPER_READY && oh_running_ns() < deadline)
        wait_until(self, deadline);
    bool orphaned = self->orphaned = self->keeper <= OH_KEEPER_READY;
    pthread_mutex_unlock(&self->lock);
    if (orphaned) {
        pthread_detach(thread);
        return;
    }
    pthread_join(thread, NULL);
    free_all(self);
}
