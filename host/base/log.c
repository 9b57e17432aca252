#include "base/log.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static _Atomic oh_log_level threshold = OH_LOG_WARN;

void oh_log_set_level(oh_log_level level)
{
    threshold = level;
}

bool oh_logs(oh_log_level level)
{
    return level != OH_LOG_OFF && level <= threshold;
}

/* A closed pipe on stderr must not end the application. */
static void write_without_sigpipe(const char *line, size_t bytes)
{
    sigset_t pipe_signal;
    sigset_t before;
    ssize_t written;

    sigemptyset(&pipe_signal);
    sigaddset(&pipe_signal, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_signal, &before);
    do
        written = write(STDERR_FILENO, line, bytes);
    while (written < 0 && errno == EINTR);
    if (written < 0 && errno == EPIPE)
        sigtimedwait(&pipe_signal, NULL, &(struct timespec){0, 0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void oh_log(oh_log_level level, int rank, const char *format, ...)
{
    char line[1024];
    int saved_errno = errno;
    va_list arguments;

    if (!oh_logs(level))
        return;
    size_t used = rank < 0 ? snprintf(line, sizeof line, "onehop: ")
                           : snprintf(line, sizeof line, "onehop rank %d: ", rank);
    va_start(arguments, format);
    vsnprintf(line + used, sizeof line - used, format, arguments);
    va_end(arguments);
    used = strlen(line);
    line[used++] = '\n';
    write_without_sigpipe(line, used);
    errno = saved_errno;
}
