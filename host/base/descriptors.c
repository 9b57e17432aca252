#include "base/descriptors.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/deadline.h"
#include "base/error.h"

#define HELD_PORTS 32

/* Held from a socket's birth until it is listed, and across fork(), so that a child misses none. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool *ours; /* by descriptor */
static size_t capacity;
static struct {
    int fd, port; /* port 0: free */
} held[HELD_PORTS];
static unsigned next_held;

int oh_descriptor_copy(int fd)
{
    return fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

int oh_descriptor_lift(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int lifted = oh_descriptor_copy(fd);
    int saved_errno = errno;
    close(fd);
    errno = saved_errno;
    return lifted;
}

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

static void discard(int fd)
{
    ours[fd] = false;
    close(fd);
}

static void close_all_in_child(void)
{
    for (size_t fd = 0; fd < capacity; fd++)
        if (ours[fd])
            discard((int)fd);
    memset(held, 0, sizeof held);
    drop_lock();
}

static int watch_error;

static void watch_forks(void)
{
    watch_error = pthread_atfork(take_lock, drop_lock, close_all_in_child);
}

static int list(int fd)
{
    if (fd < 0)
        return fd;
    if ((size_t)fd >= capacity) {
        size_t wanted = 2 * (size_t)fd + 256;
        bool *grown = realloc(ours, wanted);
        if (!grown) {
            close(fd);
            errno = ENOMEM;
            return -1;
        }
        memset(grown + capacity, 0, wanted - capacity);
        ours = grown;
        capacity = wanted;
    }
    ours[fd] = true;
    return fd;
}

static struct rlimit file_limit(void)
{
    struct rlimit limit = {0, 0};

    getrlimit(RLIMIT_NOFILE, &limit);
    return limit;
}

static bool raise_limit(rlim_t count)
{
    struct rlimit limit = file_limit();

    if (limit.rlim_cur >= count || limit.rlim_cur >= limit.rlim_max)
        return false;
    limit.rlim_cur = count < limit.rlim_max ? count : limit.rlim_max;
    return !setrlimit(RLIMIT_NOFILE, &limit);
}

/* The kernel hands out the lowest free number, so there is room while the highest are unused. */
static bool has_room(rlim_t limit, size_t count)
{
    struct pollfd numbers[256];

    if (limit < count)
        return false;
    for (rlim_t next = limit - count; next < limit;) {
        int listed = 0;

        while (listed < 256 && next < limit)
            numbers[listed++] = (struct pollfd){(int)next++, 0, 0};
        oh_poll(numbers, listed, 0);
        while (listed--)
            if (numbers[listed].revents != POLLNVAL)
                return false;
    }
    return true;
}

void oh_reserve_descriptors(size_t count)
{
    take_lock();
    const struct rlimit limit = file_limit();
    if (limit.rlim_cur < limit.rlim_max && !has_room(limit.rlim_cur, count))
        raise_limit(limit.rlim_cur + count);
    drop_lock();
}

static int make_socket(int family, int listener)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const int flags = SOCK_NONBLOCK | SOCK_CLOEXEC;
    int fd;

    pthread_once(&once, watch_forks);
    /* A child would keep the socket open, and so hide this rank's death. */
    if (watch_error) {
        errno = watch_error;
        return -1;
    }
    take_lock();
    do
        fd = oh_descriptor_lift(listener < 0 ? socket(family, SOCK_STREAM | flags, 0)
                                             : accept4(listener, NULL, NULL, flags));
    while (fd < 0 && errno == EMFILE && raise_limit(2 * file_limit().rlim_cur));
    fd = list(fd);
    drop_lock();
    return fd;
}

int oh_socket_open(int family)
{
    return make_socket(family, -1);
}

int oh_socket_accept(int listener)
{
    return make_socket(AF_UNSPEC, listener);
}

void oh_socket_close(int *fd)
{
    int saved_errno = errno;

    if (*fd < 0)
        return;
    take_lock();
    discard(*fd);
    drop_lock();
    *fd = -1;
    errno = saved_errno;
}

void oh_port_hold(int fd, int port)
{
    take_lock();
    for (int tries = 0; tries < HELD_PORTS && held[next_held].port; tries++)
        next_held = (next_held + 1) % HELD_PORTS;
    if (held[next_held].port)
        discard(held[next_held].fd);
    held[next_held].fd = fd;
    held[next_held].port = port;
    next_held = (next_held + 1) % HELD_PORTS;
    drop_lock();
}

void oh_port_release(int port)
{
    take_lock();
    for (int i = 0; i < HELD_PORTS; i++) {
        if (port && held[i].port == port) {
            discard(held[i].fd);
            held[i].port = 0;
        }
    }
    drop_lock();
}

void oh_set_system_error(const char *action)
{
    if (errno == EMFILE)
        oh_set_error("cannot %s: this process has reached its limit of %llu open files; raise it "
                     "(ulimit -n), since each rank needs up to two for each of its peers",
                     action, (unsigned long long)file_limit().rlim_cur);
    else
        oh_set_error("cannot %s: %m", action);
}
