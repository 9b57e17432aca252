/* The process's communicators, so that a forked child can disown them. */
#include <pthread.h>

#include "core/comm.h"

oh_health oh_inherited = {.status = ONEHOP_ERR_ARGUMENT};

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
    for (; alive; alive = alive->next_alive)
        alive->health = &oh_inherited;
    drop_lock();
}

static void watch_forks(void)
{
    pthread_atfork(take_lock, drop_lock, disown_all);
}

void oh_fork_add(onehop_comm *comm)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, watch_forks);
    take_lock();
    comm->next_alive = alive;
    alive = comm;
    drop_lock();
}

void oh_fork_remove(onehop_comm *comm)
{
    onehop_comm **link = &alive;

    take_lock();
    while (*link != comm)
        link = &(*link)->next_alive;
    *link = comm->next_alive;
    drop_lock();
}
