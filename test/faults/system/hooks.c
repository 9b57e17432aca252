#include "test/faults/system/hooks.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* Only the hooked library calls these, by names that no header knows. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

#define NAME(name, ...) #name,
const char *const hook_names[HOOK_COUNT] = {PLAIN_HOOKS(NAME) OTHER_HOOKS(NAME)};

atomic_bool *hooks_listening;

static atomic_int countdowns[HOOK_COUNT];
static atomic_bool is_paused, has_failed, failure_kills;
static atomic_long calls[HOOK_COUNT], heap_blocks, countdown_of_any;
static _Thread_local long unlocks_before_sleep;

void hooks_fail(hook which, int nth)
{
    has_failed = false;
    countdowns[which] = nth;
}

long hooks_fail_any(long nth, bool kills)
{
    const long left = atomic_exchange(&countdown_of_any, 0);

    failure_kills = kills;
    countdown_of_any = nth;
    return left > 0 ? left : 0;
}

void hooks_pause(bool paused)
{
    is_paused = paused;
}

bool hooks_have_failed(void)
{
    return has_failed;
}

long hooks_calls(hook which)
{
    return calls[which];
}

long hooks_heap_blocks(void)
{
    return heap_blocks;
}

static bool is_due(hook which)
{
    calls[which] += !is_paused;
    if (countdown_of_any > 0 && --countdown_of_any == 0) {
        unlocks_before_sleep = 1 + calls[which] % 5;
        return failure_kills ? raise(SIGKILL) : true;
    }
    if (is_paused || countdowns[which] <= 0 || --countdowns[which] != 0)
        return false;
    has_failed = true;
    return true;
}

#define DEFINE(name, type, failure, error, parameters, arguments)                                  \
    type hooked_##name parameters                                                                  \
    {                                                                                              \
        if (!is_due(HOOK_##name))                                                                  \
            return name arguments;                                                                 \
        __auto_type result = failure;                                                              \
        errno = error;                                                                             \
        return result;                                                                             \
    }
PLAIN_HOOKS(DEFINE)

/* Sleeps once soon after a failure, so that the other threads see it half handled. */
int hooked_pthread_mutex_unlock(pthread_mutex_t *mutex)
{
    const int result = pthread_mutex_unlock(mutex);

    if (unlocks_before_sleep > 0 && --unlocks_before_sleep == 0)
        usleep(5000);
    return result;
}

static bool lacks_memory(hook which)
{
    if (!is_due(which))
        return false;
    errno = ENOMEM;
    return true;
}

int hooked_listen(int fd, int backlog)
{
    int result = lacks_memory(HOOK_listen) ? -1 : listen(fd, backlog);

    if (!result && hooks_listening)
        *hooks_listening = true;
    return result;
}

static void *counted(void *block)
{
    heap_blocks += block != NULL;
    return block;
}

void *hooked_malloc(size_t bytes)
{
    return lacks_memory(HOOK_malloc) ? NULL : counted(malloc(bytes));
}

void *hooked_calloc(size_t count, size_t bytes)
{
    return lacks_memory(HOOK_calloc) ? NULL : counted(calloc(count, bytes));
}

void *hooked_aligned_alloc(size_t alignment, size_t bytes)
{
    return lacks_memory(HOOK_aligned_alloc) ? NULL : counted(aligned_alloc(alignment, bytes));
}

void *hooked_realloc(void *block, size_t bytes)
{
    if (lacks_memory(HOOK_realloc))
        return NULL;
    return block ? realloc(block, bytes) : counted(malloc(bytes));
}

void hooked_free(void *block)
{
    heap_blocks -= block != NULL;
    free(block);
}
