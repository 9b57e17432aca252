/* The application's own NCCL, and how our failures look in its terms. */
#ifndef OH_ADAPTER_NCCL_REAL_H
#define OH_ADAPTER_NCCL_REAL_H

#include <stdatomic.h>
#include <stdbool.h>

#include "adapter/nccl/wrapped.h"

/* ncclResult_t, less the two in driver/nccl.h. */
enum {
    OH_NCCL_CUDA_ERROR = 1,
    OH_NCCL_SYSTEM_ERROR,
    OH_NCCL_INTERNAL_ERROR,
    OH_NCCL_INVALID_ARGUMENT,
    OH_NCCL_INVALID_USAGE,
    OH_NCCL_REMOTE_ERROR
};

static inline bool oh_is_error(int result)
{
    return result != OH_NCCL_SUCCESS && result != OH_NCCL_IN_PROGRESS;
}

/* Where a library is loaded. */
typedef struct {
    uintptr_t start, bytes;
} oh_extent;

/* A function that this NCCL lacks is NULL. */
typedef struct {
    atomic_bool found;
    int version;
    oh_extent extent;
#define OH_REAL_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    OH_WRAPPED(OH_REAL_MEMBER)
    OH_UNWRAPPED(OH_REAL_MEMBER)
#undef OH_REAL_MEMBER
} oh_real_table;

/* The first NCCL of the process; and another that the program has opened itself, if it has. */
extern oh_real_table oh_real, oh_second;

/* dlsym.c. The dlsym that the drop-in's stands in front of. */
typedef void *oh_dlsym(void *handle, const char *name);
oh_dlsym *oh_next_dlsym(void);

bool oh_real_search(void) __attribute__((cold));

/* Fills oh_real on first use. */
static inline bool oh_real_found(void)
{
    return atomic_load_explicit(&oh_real.found, memory_order_acquire) || oh_real_search();
}

/* Fills oh_second, unless it is full, from the library that has `function`. Gives whether it did.
 */
bool oh_second_keep(void *function);

/* Refuses a caller that is linked to a second NCCL: only its wrapped calls would go to the first.
 */
int oh_real_check_caller(const void *caller);

/* Logs and reports that ncclNAME cannot be reached. */
int oh_real_lacks(const char *name) __attribute__((cold));

/* How every wrapper starts. */
#define OH_NEED(name)                                                                              \
    do {                                                                                           \
        if (__builtin_expect(!oh_real_found() || !oh_real.name, 0))                                \
            return oh_real_lacks(#name);                                                           \
    } while (0)

/* NCCL calls some of its own functions by name, and so reaches ours, also from functions that we do
 * not wrap and from its own threads. It must get its own answers. */
#define OH_CALLED_BY(nccl)                                                                         \
    ((uintptr_t)__builtin_return_address(0) - (nccl).extent.start < (nccl).extent.bytes)
#define OH_CALLED_BY_NCCL() OH_CALLED_BY(oh_real)
#define OH_CALLED_BY_SECOND() (oh_second.found && OH_CALLED_BY(oh_second))

/* Makes this thread's last error what ncclGetLastError tells, and gives the result for `status`. */
int oh_report(onehop_status status) __attribute__((cold));

#endif
