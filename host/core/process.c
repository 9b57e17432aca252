/* The process's communicators: a forked child must not use them, and an exit must finish them. */
#include <pthread.h>
#include <stdlib.h>

#include "core/comm.h"

/* In a forked child, the health of each communicator on the list becomes this one, which has
 * failed. So the check that every call makes anyway keeps the child off its parent's memory. */
static oh_health inherited = {.status = ONEHOP_ERR_ARGUMENT};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static onehop_comm *alive;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

static void disown_all(void)
{
    for (; alive; alive = alive->next_alive) {
        alive->health = &inherited;
        alive->is_inherited = true;
    }
    drop_lock();
}

/* Many programs exit with no destroy. A peer that is still in the last call must not take that for
 * a death. */
static void finish_all_at_exit(void)
{
    take_lock();
    for (onehop_comm *comm = alive; comm; comm = comm->next_alive) {
        pthread_rwlock_rdlock(&comm->lock);
        if (!comm->health->status && comm->fallback)
            comm->fallback->at_exit(comm->fallback_state);
        pthread_rwlock_unlock(&comm->lock);
        oh_log_counts(comm);
    }
    drop_lock();
}

/* The driver has started by now, so its own clean-up at exit comes after ours. */
static void watch_process(void)
{
    atexit(finish_all_at_exit);
    pthread_atfork(take_lock, drop_lock, disown_all);
}

void oh_process_add(onehop_comm *comm)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, watch_process);
    take_lock();
    comm->next_alive = alive;
    alive = comm;
    drop_lock();
}

void oh_process_remove(onehop_comm *comm)
{
    onehop_comm **link = &alive;

    take_lock();
    while (*link != comm)
        link = &(*link)->next_alive;
    *link = comm->next_alive;
    drop_lock();
}
