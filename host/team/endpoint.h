/* Where a socket listens: an abstract Unix name, or a TCP address. The functions that return a
 * socket return -1 and set errno on failure. */
#ifndef OH_TEAM_ENDPOINT_H
#define OH_TEAM_ENDPOINT_H

#include <netinet/in.h>
#include <sys/un.h>

#include "base/digest.h"

typedef union {
    struct sockaddr_un local;
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} oh_endpoint;

/* A name in the abstract namespace, which leaves no file and dies with its process. */
oh_endpoint oh_endpoint_local(const oh_digest *name);
oh_endpoint oh_endpoint_loopback(void);
oh_endpoint oh_endpoint_from(const struct sockaddr *address);

/* This end of a socket; AF_UNSPEC, with errno, if the system does not tell. */
oh_endpoint oh_endpoint_of(int fd);

/* For TCP endpoints. */
int oh_endpoint_port(const oh_endpoint *endpoint);
void oh_endpoint_set_port(oh_endpoint *endpoint, int port);
bool oh_endpoint_is_loopback(const oh_endpoint *endpoint);
#define OH_ENDPOINT_TEXT_BYTES 64
void oh_endpoint_text(const oh_endpoint *endpoint, char text[OH_ENDPOINT_TEXT_BYTES]);

/* A socket that is only bound reserves the port, and still lets oh_listen have it. */
int oh_bind(const oh_endpoint *endpoint);
int oh_listen(const oh_endpoint *endpoint);

/* On a Unix socket, both refuse another user's process with EACCES. */
int oh_connect(const oh_endpoint *endpoint, int64_t deadline);
int oh_accept(int listener);

/* oh_connect in two halves. Between them, wait for the socket to become writable. */
int oh_connect_start(const oh_endpoint *endpoint);
int oh_connect_finish(int fd, bool is_writable);

/* As oh_fail_system, after one of the functions above: it names the system call that failed. */
void oh_set_socket_error(const char *action);
#define oh_fail_socket(action) (oh_set_socket_error(action), ONEHOP_ERR_SYSTEM)

/* NCCL_SOCKET_IFNAME's syntax: a list of prefixes, after "^" to exclude them and "=" to take them
 * as whole names. */
bool oh_interface_matches(const char *filter, const char *name);

/* The address, with port 0, of an interface that is up and passes the filter; IPv4 is preferred.
 * With an empty filter it is the likeliest interface, or AF_UNSPEC if none at all is up. */
onehop_status oh_interface_choose(const char *filter, oh_endpoint *endpoint);

#endif
