/* NCCL, opened with dlopen. Toolkits need not carry nccl.h, so the little that is used is declared
 * here; a test holds it against the real header. Types and operations have onehop's values. */
#ifndef OH_DRIVER_NCCL_H
#define OH_DRIVER_NCCL_H

#include <stdbool.h>

#include "base/error.h"

#define OH_NCCL_OLDEST 21800
#define OH_NCCL_FIRST_WITH_FP8 22400
/* Before this, NCCL's kernel reaches into the buffers of a peer in its process. That faults on
 * memory from a pool or a virtual mapping, and needs its calls to be the only ones that wait for
 * each other. */
#define OH_NCCL_FIRST_SAFE_IN_ONE_PROCESS 22300

static inline bool oh_nccl_reduces_fp8(int version, int architecture)
{
    return version >= OH_NCCL_FIRST_WITH_FP8 && architecture >= 90;
}

typedef struct ncclComm *oh_nccl_comm;
typedef struct {
    char bytes[128];
} oh_nccl_id;
enum { OH_NCCL_SUCCESS, OH_NCCL_IN_PROGRESS = 7 };

/* clang-format off */
#define OH_NCCL_FUNCTIONS(X) \
    X(int, GetVersion, int *) \
    X(int, GetUniqueId, oh_nccl_id *) \
    X(int, CommInitRank, oh_nccl_comm *, int, oh_nccl_id, int) \
    X(int, CommDestroy, oh_nccl_comm) \
    X(int, CommAbort, oh_nccl_comm) \
    X(int, CommGetAsyncError, oh_nccl_comm, int *) \
    X(const char *, GetErrorString, int) \
    X(const char *, GetLastError, oh_nccl_comm) \
    X(int, GroupStart, void) \
    X(int, GroupEnd, void) \
    X(int, AllReduce, const void *, void *, size_t, int, int, oh_nccl_comm, void *) \
    X(int, AllGather, const void *, void *, size_t, int, oh_nccl_comm, void *) \
    X(int, ReduceScatter, const void *, void *, size_t, int, int, oh_nccl_comm, void *) \
    X(int, Broadcast, const void *, void *, size_t, int, int, oh_nccl_comm, void *) \
    X(int, Reduce, const void *, void *, size_t, int, int, int, oh_nccl_comm, void *) \
    X(int, Send, const void *, size_t, int, int, oh_nccl_comm, void *) \
    X(int, Recv, void *, size_t, int, int, oh_nccl_comm, void *)
/* clang-format on */

typedef struct {
    void *library; /* for dlsym, of what only some versions have */
    int version;   /* 22803 for 2.28.3 */
#define OH_NCCL_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    OH_NCCL_FUNCTIONS(OH_NCCL_MEMBER)
#undef OH_NCCL_MEMBER
} oh_nccl_table;

/* Opens the library at `path`, for good; with "", libnccl.so.2, which is the application's if it
 * has loaded one. One that is missing or too old is ONEHOP_ERR_NCCL, with the reason. */
onehop_status oh_nccl_open(const char *path, oh_nccl_table *nccl);

/* Unless `result` is success, sets the last error to "nccl<name> failed: ...". */
onehop_status oh_nccl_check(const oh_nccl_table *nccl, const char *name, int result);

/* OH_NCCL(table, GroupEnd) calls ncclGroupEnd and gives an onehop_status. */
#define OH_NCCL(nccl, name, ...) oh_nccl_check(nccl, #name, (nccl)->name(__VA_ARGS__))

#endif
