/* A cudaIpc, fabric or multicast buffer must outlive its importers, and destroy must not need them.
 * So the buffer waits here, with its team to tell when they have left, for a later create or
 * destroy to free it. */
#include "transport/cuda/state.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/deadline.h"

/* Ranks usually destroy together, so the last one of a process waits a little for the goodbyes.
 * More ranks are further apart. */
#define GRACE_MS(world_size) (100 + 25 * (world_size))
/* A rank that is cut off may be alive, and needs a moment to hear of that and end its kernels. */
#define CUT_OFF_MS 300

typedef struct oh_deferred {
    struct oh_deferred *next;
    oh_shared shared;
    oh_team *team;
    CUcontext context;
    int64_t since_ns;
} deferred;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static deferred *waiting;
static int alive; /* ranks in this process that are not yet deferred */

static bool has_peer(const deferred *entry, int departure)
{
    const oh_health *health = oh_team_health(entry->team);

    for (int peer = 0; peer < entry->shared.world_size; peer++)
        if (peer != entry->shared.rank && atomic_load(&health->left[peer]) == departure)
            return true;
    return false;
}

static bool is_needed(const deferred *entry)
{
    return has_peer(entry, OH_PRESENT) ||
           (has_peer(entry, OH_CUT_OFF) &&
            oh_running_ns() - entry->since_ns < CUT_OFF_MS * INT64_C(1000000));
}

static void let_go(deferred *entry)
{
    CUstreamCaptureMode mode;

    if (oh_cuda_enter(entry->context, &mode) == ONEHOP_OK) {
        oh_shared_free(&entry->shared);
        oh_cuda_leave(mode);
    }
    oh_cu.DevicePrimaryCtxRelease(entry->shared.device);
    oh_team_close(entry->team);
}

/* Under the lock. */
static void sweep(void)
{
    for (deferred **link = &waiting; *link;) {
        deferred *entry = *link;
        if (is_needed(entry)) {
            link = &entry->next;
            continue;
        }
        *link = entry->next;
        let_go(entry);
        free(entry);
    }
}

void oh_cuda_count_rank(void)
{
    pthread_mutex_lock(&lock);
    alive++;
    sweep();
    pthread_mutex_unlock(&lock);
}

onehop_status oh_cuda_reserve_deferred(oh_cuda *cuda)
{
    cuda->deferred = malloc(sizeof(deferred));
    return cuda->deferred ? ONEHOP_OK : oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a communicator");
}

void oh_cuda_defer_free(const oh_cuda *cuda)
{
    deferred entry = {NULL, cuda->shared, cuda->world->team, cuda->context, oh_running_ns()};
    deferred *kept = NULL;

    if (oh_shared_must_outlive_peers(&entry.shared)) {
        kept = cuda->deferred;
    } else {
        let_go(&entry);
        free(cuda->deferred);
    }

    int grace_ms = GRACE_MS(entry.shared.world_size);

    pthread_mutex_lock(&lock);
    if (kept) {
        grace_ms += has_peer(&entry, OH_CUT_OFF) ? CUT_OFF_MS : 0;
        *kept = entry;
        kept->next = waiting;
        waiting = kept;
    }
    alive--;
    sweep();
    for (int waited = 0; kept && waiting && !alive && waited < grace_ms; waited++) {
        usleep(1000);
        sweep();
    }
    pthread_mutex_unlock(&lock);
}
