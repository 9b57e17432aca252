/* One sentence per failure, kept per thread for onehop_last_error. */
#ifndef OH_BASE_ERROR_H
#define OH_BASE_ERROR_H

#include "onehop.h"

#define OH_MESSAGE_BYTES 512

/* Sets this thread's last error. The arguments may include onehop_last_error() itself. Keeps errno,
 * and "%m" prints it. */
void oh_set_error(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

/* `return oh_fail(ONEHOP_ERR_ARGUMENT, "...", ...);` A macro, so that analysers see the status. */
#define oh_fail(status, ...) (oh_set_error(__VA_ARGS__), (status))

#define OH_TRY(expression)                                                                         \
    do {                                                                                           \
        onehop_status oh_try_status = (expression);                                                \
        if (__builtin_expect(oh_try_status != ONEHOP_OK, 0))                                       \
            return oh_try_status;                                                                  \
    } while (0)

/* A failure, kept while cleaning up, which may set another last error. */
typedef struct {
    onehop_status status;
    char message[OH_MESSAGE_BYTES];
} oh_saved_error;

oh_saved_error oh_save_error(onehop_status status);

static inline onehop_status oh_restore_error(const oh_saved_error *error)
{
    return error->status ? oh_fail(error->status, "%s", error->message) : ONEHOP_OK;
}

#endif
