/* Which paths the calls took: the counts, and the log. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
#include "core/comm.h"

void oh_log_first_use(const onehop_comm *comm, const oh_call *call)
{
    const oh_shape *shape = &call->shape;
    char words[OH_PATH_BYTES];

    if (!oh_logs(OH_LOG_INFO))
        return;
    if (oh_is_ours(call->path))
        comm->transport->path(comm->state, shape, words);
    oh_log(OH_LOG_INFO, comm->world.rank, "%s%s%s of %s: %s, since %s", comm->name,
           *comm->name ? ": " : "", oh_shape_name(shape), oh_size_words(oh_shape_bytes(shape)).text,
           oh_is_ours(call->path) ? words : oh_path_name(call->path),
           oh_reason(&comm->world.routes, shape, call->path));
}

void oh_count_calls(onehop_comm *comm, onehop_info *info)
{
    for (onehop_path path = 0; path < OH_PATHS; path++) {
        for (int kind = 0; kind < OH_CALL_CLASSES; kind++)
            info->path_calls[path] +=
                atomic_load_explicit(&comm->made[kind][path], memory_order_relaxed);
        if (path != ONEHOP_PATH_DECLINED)
            info->calls += info->path_calls[path];
    }
    info->path_calls[ONEHOP_PATH_DECLINED] += comm->external;
}

static void log_counts(onehop_comm *comm)
{
    onehop_info info = ONEHOP_INFO_INIT;

    if (oh_logs(OH_LOG_INFO) && !onehop_comm_info(comm, &info))
        oh_log(OH_LOG_INFO, info.rank,
               "%s%scalls by path: one-shot %" PRIu64 ", two-shot %" PRIu64 ", NCCL %" PRIu64
               ", declined %" PRIu64,
               comm->name, *comm->name ? ": " : "", info.path_calls[ONEHOP_PATH_ONE_SHOT],
               info.path_calls[ONEHOP_PATH_TWO_SHOT], info.path_calls[ONEHOP_PATH_NCCL],
               info.path_calls[ONEHOP_PATH_DECLINED]);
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

    if (!oh_logs(OH_LOG_INFO))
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
    log_counts(comm);
}
