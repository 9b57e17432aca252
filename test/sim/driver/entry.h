/* What every driver call does first. One lock guards the whole driver: a call holds it throughout,
 * except while it waits, so it must look up its arguments after its waits. */
#ifndef SIM_ENTRY_H
#define SIM_ENTRY_H

#include <cuda.h>
#include <stdbool.h>

enum needs {
    NEEDS_NOTHING = 0,
    NEEDS_INIT = 1,
    NEEDS_CONTEXT = 2 | NEEDS_INIT, /* current, alive and without a fault */
    NOT_IN_CAPTURE = 4              /* "potentially unsafe", in the words of cuda.h */
};

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried != CUDA_SUCCESS)                                                                 \
            return tried;                                                                          \
    } while (0)

/* Fails the call in progress with CUDA_ERROR_<error> unless `condition` holds. */
#define REQUIRE(condition, error, reason)                                                          \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return REFUSE(CUDA_ERROR_##error, reason);                                             \
    } while (0)

#define REFUSE(code, reason) (log_refusal(code, reason), code)

/* Takes the lock until the function returns, applies CUDASIM_FAIL, and checks `needs`. */
#define ENTER(needs)                                                                               \
    __attribute__((cleanup(leave))) const CUresult entered = enter(__func__, needs);               \
    if (entered != CUDA_SUCCESS)                                                                   \
    return entered

CUresult enter(const char *call, int needs);
void leave(const CUresult *entered);
void log_refusal(CUresult code, const char *reason);

/* Counts one occurrence of a call, or of KERNEL_RESULT, and returns its error from CUDASIM_FAIL. */
#define KERNEL_RESULT "kernelResult"
CUresult planned_failure(const char *call);
bool has_planned_failures(void);

/* False before cuInit, and in a forked child. */
bool driver_is_up(void);

void driver_lock(void);
void driver_unlock(void);

/* Lets in the threads that wait for the lock, if there are any. */
void driver_yield(void);

#endif
