#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[OH_MESSAGE_BYTES];

void oh_set_error(const char *format, ...)
{
    char message[OH_MESSAGE_BYTES];
    int saved_errno = errno;
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
    errno = saved_errno;
}

oh_saved_error oh_save_error(onehop_status status)
{
    oh_saved_error error = {.status = status};

    memcpy(error.message, last_error, sizeof last_error);
    return error;
}

const char *onehop_last_error(void)
{
    return last_error;
}

const char *onehop_status_string(onehop_status status)
{
    static const char *const names[] = {
        [ONEHOP_OK] = "success",
        [ONEHOP_ERR_ARGUMENT] = "invalid argument",
        [ONEHOP_ERR_UNSUPPORTED] = "not supported",
        [ONEHOP_ERR_SYSTEM] = "system error",
        [ONEHOP_ERR_CUDA] = "CUDA error",
        [ONEHOP_ERR_NCCL] = "NCCL error",
        [ONEHOP_ERR_TIMEOUT] = "timed out",
        [ONEHOP_ERR_PEER_LOST] = "peer lost",
        [ONEHOP_ERR_MISMATCH] = "ranks disagree",
        [ONEHOP_ERR_ABORTED] = "aborted",
        [ONEHOP_ERR_SUSPENDED] = "suspended",
    };
    return (unsigned)status < sizeof names / sizeof *names ? names[status] : "unknown status";
}
