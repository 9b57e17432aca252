/* A cudaIpc, fabric or multicast buffer must outlive its importers, and destroy must not need them.
 * So the buffer waits here, with its team to tell when they have left, for a later create or
 * destroy to free it. */
#include "transport/cuda/state.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* Ranks usually destroy together, so the last one of a process waits a little for the goodbyes.
 * That only frees memory sooner. More ranks are further apart. */
#define GOODBYE_MS(world_size) (100 + 25 * (world_size))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static oh_cuda *waiting;
static int alive; /* ranks in this process that have yet to defer */

void oh_cuda_free(oh_cuda *cuda)
{
    CUstreamCaptureMode mode;

    if (cuda->shared.buffers[cuda->shared.rank]) {
        if (oh_cuda_enter_unless_reset(cuda->context, cuda->pinned, &mode) == ONEHOP_OK) {
            oh_shared_free(&cuda->shared);
            oh_cuda_leave(mode);
        } else {
            oh_shared_free_after_reset(&cuda->shared);
        }
    }
    oh_cuda_unpin(cuda->context, cuda->pinned, sizeof *cuda->pinned);
    if (cuda->context)
        oh_cu.DevicePrimaryCtxRelease(cuda->device);
    oh_team_close(cuda->deferred.team);
    free(cuda);
}

/* A goodbye, or a socket that was closed, says that a peer has left. One that the network has cut
 * off can never say so, and its kernels would fault on a buffer that had gone. */
static bool is_needed(const oh_cuda *cuda)
{
    const oh_health *health = oh_team_health(cuda->deferred.team);

    for (int peer = 0; peer < cuda->shared.world_size; peer++)
        if (peer != cuda->shared.rank && health->left[peer] == OH_PRESENT)
            return true;
    return health->has_unreachable;
}

/* Under the lock. */
static void free_unneeded(void)
{
    for (oh_cuda **link = &waiting; *link;) {
        oh_cuda *cuda = *link;
        if (is_needed(cuda)) {
            link = &cuda->deferred.next;
        } else {
            *link = cuda->deferred.next;
            oh_cuda_free(cuda);
        }
    }
}

void oh_cuda_count_rank(void)
{
    pthread_mutex_lock(&lock);
    alive++;
    free_unneeded();
    pthread_mutex_unlock(&lock);
}

void oh_cuda_defer_free(oh_cuda *cuda)
{
    const bool is_kept = oh_shared_must_outlive_peers(&cuda->shared);
    int wait_ms = is_kept ? GOODBYE_MS(cuda->shared.world_size) : 0;

    cuda->deferred.team = cuda->world->team;
    if (!is_kept)
        oh_cuda_free(cuda);

    pthread_mutex_lock(&lock);
    if (is_kept) {
        cuda->deferred.next = waiting;
        waiting = cuda;
    }
    alive--;
    free_unneeded();
    for (; waiting && !alive && wait_ms; wait_ms--) {
        usleep(1000);
        free_unneeded();
    }
    pthread_mutex_unlock(&lock);
}
