/* The sockets that this process holds for onehop. All are non-blocking and close on exec, and a
 * forked child closes its copies at once, so that it cannot keep its parent's rank alive. */
#ifndef OH_BASE_DESCRIPTORS_H
#define OH_BASE_DESCRIPTORS_H

#include <errno.h>
#include <stdbool.h>

#include "onehop.h"

/* In a process that has closed stdin, stdout or stderr, a new descriptor takes that number, and
 * whatever is printed lands in it. So every descriptor that outlives the function which made it
 * comes from one of these two. Both give 3 or above, or -1 and errno; `fd` may be -1.
 * The copy closes on exec. Lifting closes `fd`, unless it is returned. */
int oh_descriptor_copy(int fd);
int oh_descriptor_lift(int fd);

/* As socket() and accept(): -1 and errno on failure. */
int oh_socket_open(int family);
int oh_socket_accept(int listener);

/* Sets *fd to -1, which it may be already. Keeps errno. */
void oh_socket_close(int *fd);

/* Keeps a bound socket, and so its port, until that port is released. Only the latest few are kept,
 * so that addresses which are never used cannot pile up. */
void oh_port_hold(int fd, int port);
void oh_port_release(int port);

/* Raises the soft limit on open files, as far as it may go, unless `count` more can be opened. */
void oh_reserve_descriptors(size_t count);

/* Whether an errno says that this process or host is short of something: no peer is to blame. */
static inline bool oh_is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
}

/* Sets the last error to "cannot <action>: <errno's text>", with the cure if descriptors ran out.
 * The action ends with the system call: "share memory (memfd_create)". */
void oh_set_system_error(const char *action);
#define oh_fail_system(action) (oh_set_system_error(action), ONEHOP_ERR_SYSTEM)

#endif
