#include "adapter/nccl/roll.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/descriptors.h"
#include "base/error.h"

void oh_roll_open(oh_roll *roll, const oh_digest *key, const char *host_id)
{
    uid_t user = geteuid();
    oh_digest users = oh_sign(key, "user", &user, sizeof user);

    *roll = (oh_roll){oh_sign(&users, "host", host_id, strlen(host_id)), -1, false};
}

static socklen_t name_seat(const oh_roll *roll, int seat, struct sockaddr_un *address)
{
    oh_digest name = oh_sign(&roll->room, "seat", &seat, sizeof seat);
    char hex[OH_HEX_BYTES];

    oh_digest_hex(&name, hex);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    return offsetof(struct sockaddr_un, sun_path) + 1 +
           snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "onehop-nccl-%s", hex);
}

/* Nobody accepts: connecting is all that a caller needs. */
static int take(const oh_roll *roll, int seat)
{
    struct sockaddr_un address;
    socklen_t length = name_seat(roll, seat, &address);
    int fd = oh_socket_open(AF_UNIX);

    if (fd >= 0 && (bind(fd, (struct sockaddr *)&address, length) || listen(fd, SOMAXCONN)))
        oh_socket_close(&fd);
    return fd;
}

onehop_status oh_roll_sit(oh_roll *roll, int rank)
{
    roll->by_rank = rank != OH_ANY_SEAT;
    int seat = roll->by_rank ? rank : 0;

    do
        roll->seat = take(roll, seat++);
    while (roll->seat < 0 && errno == EADDRINUSE && !roll->by_rank && seat < ONEHOP_MAX_RANKS);
    if (roll->seat < 0)
        return oh_fail_system("announce this rank on a local socket");
    return ONEHOP_OK;
}

/* Anyone can fill a seat's queue, which must not make it look empty to some ranks. The library
 * checks the user again when the ranks join. */
static onehop_status look_at(const oh_roll *roll, int seat, bool *taken)
{
    struct sockaddr_un address;
    socklen_t length = name_seat(roll, seat, &address);
    struct ucred owner;
    int fd = oh_socket_open(AF_UNIX);

    if (fd < 0)
        return oh_fail_system("look for the other ranks");
    if (connect(fd, (struct sockaddr *)&address, length))
        *taken = errno == EAGAIN;
    else
        *taken = !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner}) &&
                 owner.uid == geteuid();
    oh_socket_close(&fd);
    return ONEHOP_OK;
}

onehop_status oh_roll_call(const oh_roll *roll, int size)
{
    char first[48] = "";
    int present = 0;

    for (int seat = 0; seat < size; seat++) {
        bool taken;
        OH_TRY(look_at(roll, seat, &taken));
        present += taken;
        if (!taken && roll->by_rank && !*first)
            snprintf(first, sizeof first, ", and rank %d is not among them", seat);
    }
    if (present == size)
        return ONEHOP_OK;
    return oh_fail(ONEHOP_ERR_UNSUPPORTED,
                   "only %d of its %d ranks have the drop-in on this host%s; if all the others "
                   "have it on other hosts, set ONEHOP_MULTI_HOST=1",
                   present, size, first);
}

bool oh_roll_elect(const oh_roll *roll, onehop_status cause)
{
    return take(roll, -(int)cause) >= 0 || errno != EADDRINUSE;
}

void oh_roll_leave(oh_roll *roll)
{
    oh_socket_close(&roll->seat);
}
