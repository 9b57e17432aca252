#include "adapter/nccl/peers.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/descriptors.h"

typedef struct {
    struct sockaddr_un address;
    socklen_t length;
} socket_name;

void oh_presence_open(oh_presence *presence, const char *host_id)
{
    const oh_digest host = oh_hash(host_id, strlen(host_id));
    const uid_t user = geteuid();

    *presence = (oh_presence){oh_sign(&host, "user", &user, sizeof user), -1, false};
}

static socket_name name_of(const oh_presence *presence, const oh_digest *key, int number)
{
    const oh_digest here = oh_sign(key, "host", &presence->host, sizeof presence->host);
    const oh_digest digest = oh_sign(&here, "rank", &number, sizeof number);
    socket_name name = {{.sun_family = AF_UNIX}, offsetof(struct sockaddr_un, sun_path) + 1};
    char hex[OH_HEX_BYTES];

    oh_digest_hex(&digest, hex);
    name.length += snprintf(name.address.sun_path + 1, sizeof name.address.sun_path - 1,
                            "onehop-nccl-%s", hex);
    return name;
}

/* Nobody accepts: connecting is all that a peer needs. */
static int listen_on(socket_name name)
{
    int fd = oh_socket_open(AF_UNIX);

    if (fd >= 0 &&
        (bind(fd, (struct sockaddr *)&name.address, name.length) || listen(fd, SOMAXCONN)))
        oh_socket_close(&fd);
    return fd;
}

onehop_status oh_presence_announce(oh_presence *presence, const oh_digest *key, int rank)
{
    presence->by_rank = rank != OH_ANY_RANK;
    int number = presence->by_rank ? rank : 0;

    do
        presence->socket = listen_on(name_of(presence, key, number++));
    while (presence->socket < 0 && errno == EADDRINUSE && !presence->by_rank &&
           number < ONEHOP_MAX_RANKS);
    return presence->socket < 0 ? oh_fail_system("announce this rank on a local socket")
                                : ONEHOP_OK;
}

void oh_presence_withdraw(oh_presence *presence)
{
    oh_socket_close(&presence->socket);
}

/* Anyone can fill a listener's queue, which must not make it look absent to some ranks. The library
 * checks the user again when the ranks join. */
static bool is_listening(int fd, socket_name name, struct ucred *owner)
{
    if (connect(fd, (struct sockaddr *)&name.address, name.length))
        return errno == EAGAIN;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, owner, &(socklen_t){sizeof *owner}) &&
           owner->uid == geteuid();
}

onehop_status oh_peers_find(const oh_presence *presence, const oh_digest *key, int size,
                            oh_peers *peers)
{
    struct ucred owners[ONEHOP_MAX_RANKS] = {0};

    *peers = (oh_peers){.first_absent = -1};
    for (int number = 0; number < size; number++) {
        int fd = oh_socket_open(AF_UNIX);
        if (fd < 0)
            return oh_fail_system("look for the other ranks");
        if (is_listening(fd, name_of(presence, key, number), &owners[number]))
            peers->present++;
        else if (peers->first_absent < 0)
            peers->first_absent = number;
        oh_socket_close(&fd);
        for (int other = 0; owners[number].pid && other < number; other++)
            peers->shares_process |= owners[other].pid == owners[number].pid;
    }
    return ONEHOP_OK;
}

bool oh_peers_elect(const oh_presence *presence, const oh_digest *key, int cause)
{
    return listen_on(name_of(presence, key, -cause)) >= 0 || errno != EADDRINUSE;
}
