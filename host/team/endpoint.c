#include "team/endpoint.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/deadline.h"
#include "base/descriptors.h"
#include "base/error.h"
#include "base/text.h"

/* A host that answers nothing for this long has vanished. A paused process still answers. */
#define SILENCE_SECONDS 15
#define PROBE_SECONDS 3

static _Thread_local const char *failed_call = "";

oh_endpoint oh_endpoint_local(const oh_digest *name)
{
    oh_endpoint endpoint = {.local = {.sun_family = AF_UNIX}};
    char hex[OH_HEX_BYTES];

    oh_digest_hex(name, hex);
    snprintf(endpoint.local.sun_path + 1, sizeof endpoint.local.sun_path - 1, "onehop-%s", hex);
    return endpoint;
}

oh_endpoint oh_endpoint_loopback(void)
{
    return (oh_endpoint){.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
}

static socklen_t ip_length(int family)
{
    return family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

static socklen_t length_of(const oh_endpoint *endpoint)
{
    if (endpoint->any.sa_family != AF_UNIX)
        return ip_length(endpoint->any.sa_family);
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(endpoint->local.sun_path + 1);
}

oh_endpoint oh_endpoint_from(const struct sockaddr *address)
{
    oh_endpoint endpoint = {0};

    memcpy(&endpoint, address, ip_length(address->sa_family));
    return endpoint;
}

oh_endpoint oh_endpoint_of(int fd)
{
    oh_endpoint endpoint = {0};

    if (getsockname(fd, &endpoint.any, &(socklen_t){sizeof endpoint}))
        failed_call = "getsockname";
    return endpoint;
}

/* The port lies at the same place in both families. */
int oh_endpoint_port(const oh_endpoint *endpoint)
{
    return ntohs(endpoint->v4.sin_port);
}

void oh_endpoint_set_port(oh_endpoint *endpoint, int port)
{
    endpoint->v4.sin_port = htons(port);
}

bool oh_endpoint_is_loopback(const oh_endpoint *endpoint)
{
    if (endpoint->any.sa_family == AF_INET)
        return ntohl(endpoint->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&endpoint->v6.sin6_addr);
}

void oh_endpoint_text(const oh_endpoint *endpoint, char text[OH_ENDPOINT_TEXT_BYTES])
{
    bool v4 = endpoint->any.sa_family == AF_INET;
    char host[INET6_ADDRSTRLEN] = "";

    inet_ntop(endpoint->any.sa_family,
              v4 ? (const void *)&endpoint->v4.sin_addr : &endpoint->v6.sin6_addr, host,
              sizeof host);
    snprintf(text, OH_ENDPOINT_TEXT_BYTES, v4 ? "%s:%d" : "[%s]:%d", host,
             oh_endpoint_port(endpoint));
}

/* Every option is one that we can do without where the system lacks it. */
static bool set_option(int fd, int level, int option, int value)
{
    return !setsockopt(fd, level, option, &value, sizeof value) || !oh_is_shortage(errno);
}

/* Closes the socket, which may be -1, and keeps errno. */
static int give_up(int fd, const char *call)
{
    oh_socket_close(&fd);
    failed_call = call;
    return -1;
}

static int refuse(int fd, int error)
{
    errno = error;
    return give_up(fd, "connect");
}

void oh_set_socket_error(const char *action)
{
    char text[128];

    snprintf(text, sizeof text, "%s (%s)", action, failed_call);
    oh_set_system_error(text);
}

int oh_bind(const oh_endpoint *endpoint)
{
    int fd = oh_socket_open(endpoint->any.sa_family);

    if (fd < 0)
        return give_up(fd, "socket");
    /* Also lets a restarted job have a port whose old connections linger. */
    if (endpoint->any.sa_family != AF_UNIX && !set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1))
        return give_up(fd, "setsockopt");
    if (endpoint->any.sa_family == AF_INET6 && !set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0))
        return give_up(fd, "setsockopt");
    return bind(fd, &endpoint->any, length_of(endpoint)) ? give_up(fd, "bind") : fd;
}

int oh_listen(const oh_endpoint *endpoint)
{
    int fd = oh_bind(endpoint);
    return fd >= 0 && listen(fd, SOMAXCONN) ? give_up(fd, "listen") : fd;
}

static int check_user(int fd)
{
    struct ucred peer;

    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}))
        return give_up(fd, "getsockopt");
    return peer.uid == geteuid() ? fd : refuse(fd, EACCES);
}

static bool keep_alive(int fd)
{
    return set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1) &&
           set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1) &&
           set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_SECONDS) &&
           set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_SECONDS) &&
           set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, SILENCE_SECONDS / PROBE_SECONDS - 1) &&
           set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000);
}

static int prepare(int fd)
{
    oh_endpoint near = oh_endpoint_of(fd);
    oh_endpoint far = {0};

    /* A socket of unknown kind might be a Unix one, whose user must be checked. */
    if (near.any.sa_family == AF_UNSPEC)
        return give_up(fd, "getsockname");
    if (near.any.sa_family == AF_UNIX)
        return check_user(fd);
    /* Connecting to a local port that nobody has yet can join a socket to itself. It is reset,
     * since a lingering close would keep that port from its owner. */
    getpeername(fd, &far.any, &(socklen_t){sizeof far});
    if (!memcmp(&near.any, &far.any, length_of(&near))) {
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        return refuse(fd, ECONNREFUSED);
    }
    return keep_alive(fd) ? fd : give_up(fd, "setsockopt");
}

int oh_connect_start(const oh_endpoint *endpoint)
{
    int fd = oh_socket_open(endpoint->any.sa_family);

    if (fd < 0)
        return give_up(fd, "socket");
    if (connect(fd, &endpoint->any, length_of(endpoint)) && errno != EINPROGRESS)
        return give_up(fd, "connect");
    return fd;
}

int oh_connect_finish(int fd, bool is_writable)
{
    int error = ETIMEDOUT;

    if (is_writable && getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}))
        return give_up(fd, "getsockopt");
    return error ? refuse(fd, error) : prepare(fd);
}

int oh_connect(const oh_endpoint *endpoint, int64_t deadline)
{
    struct pollfd watched = {oh_connect_start(endpoint), POLLOUT, 0};

    return watched.fd < 0 ? -1 : oh_connect_finish(watched.fd, oh_poll(&watched, 1, deadline) > 0);
}

int oh_accept(int listener)
{
    int fd = oh_socket_accept(listener);
    return fd < 0 ? give_up(fd, "accept4") : prepare(fd);
}

/* Interfaces */

/* The kernel's IFF_LOWER_UP, which libc does not name. IFF_RUNNING trails it by up to a second. */
#define HAS_CARRIER (1 << 16)

bool oh_interface_matches(const char *filter, const char *name)
{
    bool exclude = *filter == '^';
    bool whole = filter[exclude] == '=';
    oh_span list = oh_trim(filter + exclude + whole);
    oh_span item;

    while (oh_next_item(&list, &item))
        if (!strncmp(name, item.start, item.length) && !(whole && name[item.length]))
            return !exclude;
    return exclude;
}

/* A link-local address means nothing on another host without that host's own interface number. */
static bool is_usable(const struct ifaddrs *interface, int family)
{
    if (!interface->ifa_addr || interface->ifa_addr->sa_family != family ||
        !(interface->ifa_flags & (IFF_RUNNING | HAS_CARRIER)))
        return false;
    oh_endpoint endpoint = oh_endpoint_from(interface->ifa_addr);
    return family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&endpoint.v6.sin6_addr);
}

static bool find(const struct ifaddrs *all, const char *filter, oh_endpoint *endpoint)
{
    static const int families[] = {AF_INET, AF_INET6};

    for (int i = 0; i < 2; i++) {
        for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
            if (is_usable(one, families[i]) && oh_interface_matches(filter, one->ifa_name)) {
                *endpoint = oh_endpoint_from(one->ifa_addr);
                return true;
            }
        }
    }
    return false;
}

onehop_status oh_interface_choose(const char *filter, oh_endpoint *endpoint)
{
    static const char *const preferences[] = {"ib", "^lo,docker,virbr,veth,br-,cni", "lo", NULL};
    struct ifaddrs *all = NULL;
    bool found = false;

    *endpoint = (oh_endpoint){0};
    /* A sandbox may hide the interfaces, which is as if there were none. */
    if (getifaddrs(&all)) {
        if (oh_is_shortage(errno))
            return oh_fail_system("list the network interfaces (getifaddrs)");
        all = NULL;
    }
    if (*filter)
        found = find(all, filter, endpoint);
    for (int i = 0; !*filter && !found && preferences[i]; i++)
        found = find(all, preferences[i], endpoint);
    freeifaddrs(all);
    if (*filter && !found)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "NCCL_SOCKET_IFNAME is \"%s\", which matches no interface that is up and "
                       "has an address",
                       filter);
    return ONEHOP_OK;
}
