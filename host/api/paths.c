/* Which paths the calls took: the counts, and the log. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "api/comm.h"
#include "base/text.h"

void oh_log_first_use(const onehop_comm *comm, const oh_shape *shape, onehop_path path)
{
    char words[OH_PATH_BYTES];

    if (!oh_logs(OH_LOG_INFO))
        return;
    bool is_ours = path <= ONEHOP_PATH_TWO_SHOT;
    if (is_ours)
        comm->backend->path(comm->state, shape, words);
    oh_log(OH_LOG_INFO, comm->world.rank, "%s of %s: %s, since %s",
           oh_collective_name(shape->collective), oh_size_words(oh_shape_bytes(shape)).text,
           is_ours ? words : oh_path_name(path), oh_reason(&comm->world.routes, shape, path));
}

void oh_count_calls(onehop_comm *comm, onehop_info *info)
{
    for (onehop_path path = 0; path < OH_PATHS; path++) {
        for (int collective = 0; collective < OH_COLLECTIVES; collective++)
            info->path_calls[path] +=
                atomic_load_explicit(&comm->made[collective][path], memory_order_relaxed);
        if (path != ONEHOP_PATH_DECLINED)
            info->calls += info->path_calls[path];
    }
}

static void log_counts(onehop_comm *comm)
{
    onehop_info info = ONEHOP_INFO_INIT;

    if (oh_logs(OH_LOG_INFO) && !onehop_comm_info(comm, &info))
        oh_log(OH_LOG_INFO, info.rank,
               "calls by path: one-shot %" PRIu64 ", two-shot %" PRIu64 ", NCCL %" PRIu64
               ", declined %" PRIu64,
               info.path_calls[ONEHOP_PATH_ONE_SHOT], info.path_calls[ONEHOP_PATH_TWO_SHOT],
               info.path_calls[ONEHOP_PATH_NCCL], info.path_calls[ONEHOP_PATH_DECLINED]);
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static onehop_comm *logged;
static _Atomic pid_t owner; /* a forked child leaves the list, and its lock, alone */

static void log_all(void)
{
    if (owner != getpid())
        return;
    pthread_mutex_lock(&lock);
    for (; logged; logged = logged->next_logged)
        log_counts(logged);
    pthread_mutex_unlock(&lock);
}

/* The driver has started by now, so this runs before its own clean-up at exit. */
void oh_log_counts_at_exit(onehop_comm *comm)
{
    pid_t nobody = 0;

    if (!oh_logs(OH_LOG_INFO) || oh_log_has_counts)
        return;
    if (atomic_compare_exchange_strong(&owner, &nobody, getpid()))
        atexit(log_all);
    if (owner != getpid())
        return;
    pthread_mutex_lock(&lock);
    comm->next_logged = logged;
    logged = comm;
    pthread_mutex_unlock(&lock);
}

void oh_log_counts(onehop_comm *comm)
{
    if (owner == getpid()) {
        onehop_comm **link = &logged;
        pthread_mutex_lock(&lock);
        while (*link && *link != comm)
            link = &(*link)->next_logged;
        if (*link)
            *link = comm->next_logged;
        pthread_mutex_unlock(&lock);
    }
    if (!oh_log_has_counts)
        log_counts(comm);
}
