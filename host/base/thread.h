/* The library's own threads. */
#ifndef OH_BASE_THREAD_H
#define OH_BASE_THREAD_H

#include <errno.h>
#include <pthread.h>
#include <signal.h>

#include "base/error.h"

/* The application's signals never land on the thread. `name` has at most 15 characters. */
static inline onehop_status oh_thread_start(pthread_t *thread, const char *name, void *body(void *),
                                            void *argument)
{
    sigset_t all;
    sigset_t before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        errno = error;
        return oh_fail(ONEHOP_ERR_SYSTEM, "cannot start the thread %s: %m", name);
    }
    pthread_setname_np(*thread, name);
    return ONEHOP_OK;
}

#endif
