#include "test/fuzz/network.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "test/fuzz/fuzz.h"

/* Only the library calls these, through the system's own declarations, renamed. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

#define MOST_DESCRIPTORS 4096
#define STEP_NS 100000

network fake;

static int far_end_of[MOST_DESCRIPTORS];
static int far_ends[MOST_DESCRIPTORS], far_end_count;
static int64_t now_ns; /* never goes back, as the library's deadlines require */

void network_reset(void)
{
    while (far_end_count)
        close(far_ends[--far_end_count]);
    fake.count = fake.used = 0;
    fake.looked_up[0] = '\0';
}

int fake_socket(int family, int type, int protocol)
{
    int ends[2];

    (void)family, (void)protocol;
    if (far_end_count == 800 || socketpair(AF_UNIX, type, 0, ends)) {
        errno = ENFILE;
        return -1;
    }
    REQUIRE(ends[0] < MOST_DESCRIPTORS);
    far_ends[far_end_count++] = far_end_of[ends[0]] = ends[1];
    return ends[0];
}

int fake_bind(int fd, const struct sockaddr *address, socklen_t length)
{
    bool is_taken = fake.address_is_taken;

    (void)fd, (void)address, (void)length;
    fake.address_is_taken = false;
    errno = EADDRINUSE;
    return -is_taken;
}

/* The byte keeps the listener ready until the script has run out. */
int fake_listen(int fd, int backlog)
{
    (void)backlog;
    return write(far_end_of[fd], "", 1) == 1 ? 0 : -1;
}

int fake_connect(int fd, const struct sockaddr *address, socklen_t length)
{
    (void)address, (void)length;
    if (fake.used == fake.count) {
        errno = ECONNREFUSED;
        return -1;
    }
    connection *next = &fake.connections[fake.used++];
    next->far_end = far_end_of[fd];
    REQUIRE(write(next->far_end, next->said, next->bytes) == (ssize_t)next->bytes);
    return next->hangs_up ? shutdown(next->far_end, SHUT_WR) : 0;
}

int fake_accept4(int listener, struct sockaddr *address, socklen_t *length, int flags)
{
    (void)address, (void)length;
    if (fake.used == fake.count) {
        recv(listener, &(char){0}, 1, 0);
        errno = EAGAIN;
        return -1;
    }
    int fd = fake_socket(AF_UNIX, SOCK_STREAM | flags, 0);
    return fd < 0 || fake_connect(fd, NULL, 0) ? -1 : fd;
}

/* Only "localhost" has an address. */
int fake_getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                     struct addrinfo **found)
{
    struct addrinfo numeric = *hints;

    snprintf(fake.looked_up, sizeof fake.looked_up, "%s", host);
    numeric.ai_flags = AI_NUMERICHOST;
    bool is_local = !hints->ai_flags && !strcmp(host, "localhost");
    return getaddrinfo(is_local ? "127.0.0.1" : host, service, &numeric, found);
}

ssize_t fake_getrandom(void *buffer, size_t bytes, unsigned flags)
{
    (void)flags;
    memset(buffer, RANDOM_BYTE, bytes);
    return (ssize_t)bytes;
}

int fake_ppoll(struct pollfd *watched, nfds_t count, const struct timespec *limit,
               const sigset_t *mask)
{
    if (!fake.skips_waits)
        return ppoll(watched, count, limit, mask);
    int ready = poll(watched, count, 0);
    REQUIRE(ready || limit);
    now_ns += STEP_NS + (ready ? 0 : limit->tv_sec * 1000000000 + limit->tv_nsec);
    return ready;
}

int fake_clock_gettime(clockid_t clock, struct timespec *time)
{
    if (!fake.skips_waits)
        return clock_gettime(clock, time);
    *time = (struct timespec){now_ns / 1000000000, now_ns % 1000000000};
    return 0;
}
