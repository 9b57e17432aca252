/* What every call of the stand-in NCCL does first, and how it fails. */
#ifndef SIM_NCCL_ENTRY_H
#define SIM_NCCL_ENTRY_H

#include <cuda.h>
#include <nccl.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "newer.h"

/* Something that CUDASIM_FAIL can name. The linker gathers them into one array, which the fixed
 * alignment keeps free of gaps. */
struct call {
    const char *name;
    bool is_function;
    atomic_long count;
};

#define CALL(variable, name, is_function)                                                          \
    __attribute__((section("calls"), used, aligned(8))) static struct call variable = {            \
        name, is_function, 0}

/* Counts the call and applies CUDASIM_FAIL, unless NCCL is calling itself. */
#define ENTER()                                                                                    \
    CALL(this_call, __func__, true);                                                               \
    __attribute__((cleanup(leave))) const ncclResult_t entered = enter(&this_call);                \
    if (entered != ncclSuccess)                                                                    \
    return group_note(entered)

/* Gives a public function its profiling name too. */
#define ALIAS(function) extern __typeof__(function) p##function __attribute__((alias(#function)))

#define TRY(call)                                                                                  \
    do {                                                                                           \
        ncclResult_t tried = (call);                                                               \
        if (tried != ncclSuccess)                                                                  \
            return tried;                                                                          \
    } while (0)

#define TRY_CUDA(call) TRY(from_cuda(call, #call))

/* Fails with nccl<error> unless `condition` holds; the rest is for ncclGetLastError. */
#define REQUIRE(condition, error, ...)                                                             \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            warn(__VA_ARGS__);                                                                     \
            return nccl##error;                                                                    \
        }                                                                                          \
    } while (0)

ncclResult_t enter(struct call *call);
void leave(const ncclResult_t *entered);
void enter_own_thread(void);

/* Counts one occurrence, and returns the error that CUDASIM_FAIL gives it, if any. */
ncclResult_t planned_failure(struct call *call);

/* Returns `result`. A failure also fails the group that this thread has open. */
ncclResult_t group_note(ncclResult_t result);

__attribute__((format(printf, 1, 2))) void warn(const char *format, ...);
ncclResult_t from_cuda(CUresult result, const char *call);

enum held { COMMUNICATORS, ALLOCATIONS, REGISTRATIONS, OPERATORS, HELD_KINDS };
extern atomic_long live[HELD_KINDS];

#endif
