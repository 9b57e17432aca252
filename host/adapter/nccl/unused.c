/* Says at exit that the drop-in met no NCCL, once for a job, however many processes that has.
 *
 * onehop-run --nccl binds a datagram socket, and sets ONEHOP_DROP_IN to "<its process id>
 * <the descriptor> <the abstract name>". A process that makes a communicator sends a byte there,
 * and the one with that id looks for any as it exits. Without the variable, each process that has
 * loaded the CUDA driver speaks for itself. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "adapter/nccl/comm.h"
#include "base/settings.h"

static struct {
    pid_t speaker;
    int socket;
    struct sockaddr_un address;
    socklen_t length; /* 0 without the variable */
} job;

static atomic_bool is_settled;

void oh_mark_used(void)
{
    if (atomic_exchange(&is_settled, true) || !job.length)
        return;
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd >= 0) {
        sendto(fd, "", 1, MSG_DONTWAIT, (struct sockaddr *)&job.address, job.length);
        close(fd);
    }
}

/* If the program has closed the socket, nothing is known. */
static bool has_heard_nothing(void)
{
    struct sockaddr_un address;
    socklen_t length = sizeof address;
    char byte;

    return !getsockname(job.socket, (struct sockaddr *)&address, &length) && length == job.length &&
           !memcmp(&address, &job.address, length) &&
           recv(job.socket, &byte, 1, MSG_DONTWAIT | MSG_PEEK) < 0 && errno == EAGAIN;
}

/* Statuses 125 to 127 mean that the program could not be started. */
static void say_if_unused(int status, void *unused)
{
    (void)unused;
    if (getpid() != job.speaker || (status >= 125 && status <= 127) ||
        atomic_exchange(&is_settled, true) ||
        !(job.length ? has_heard_nothing()
                     : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != NULL))
        return;
    oh_settings_read_log_level();
    oh_log(OH_LOG_WARN, -1,
           "the drop-in met no NCCL: %s made no communicator through it, so nothing ran on onehop. "
           "An NCCL that is linked in statically cannot be reached",
           job.length ? "on this host, the job" : "this process");
}

/* Shells end this way, with no handlers. */
void _exit(int status) /* NOLINT(bugprone-reserved-identifier) */
{
    if (job.length)
        say_if_unused(status, NULL);
    for (;;)
        syscall(SYS_exit_group, status);
}

__attribute__((constructor)) static void find_job(void)
{
    char *text = getenv("ONEHOP_DROP_IN");

    job.speaker = text ? (pid_t)strtol(text, &text, 10) : getpid();
    if (text) {
        job.socket = (int)strtol(text, &text, 10);
        job.address.sun_family = AF_UNIX;
        snprintf(job.address.sun_path + 1, sizeof job.address.sun_path - 1, "%s",
                 text + strspn(text, " "));
        job.length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(job.address.sun_path + 1);
    }
    on_exit(say_if_unused, NULL);
}
