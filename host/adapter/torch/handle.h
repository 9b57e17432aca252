/* A communicator as PyTorch needs it: any thread and any stream may call, it may be closed while
 * others hold it, and operators find it by its group's name. Errors start with its label. */
#ifndef OH_ADAPTER_TORCH_HANDLE_H
#define OH_ADAPTER_TORCH_HANDLE_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

typedef struct {
    onehop_comm *comm;    /* NULL once closed */
    pthread_mutex_t busy; /* held through a call */
    atomic_int holders;
    atomic_bool queued; /* earlier calls wait in Python's queue, so operators must go there too */
    int device, world_size;
    pid_t process;
    char label[128];
} oh_handle;

typedef struct {
    onehop_collective collective;
    const void *send;
    void *recv;
    size_t count;
    onehop_dtype dtype;
    onehop_op op;
    const onehop_rmsnorm *rmsnorm; /* if set, all else is unused */
} oh_request;

/* Collective. The handle has one holder. It declines what NCCL would do better, unless the config
 * or ONEHOP_FALLBACK says never. ONEHOP_ERR_UNSUPPORTED if these ranks cannot share memory. */
onehop_status oh_handle_open(onehop_config config, const char *label, oh_handle **handle);
/* Waits for the calls in progress, and withdraws its names. */
void oh_handle_close(oh_handle *handle);
/* The last holder closes it, and does not wait for peers. */
void oh_handle_release(oh_handle *handle);

/* The name holds the handle until it is closed. */
onehop_status oh_handle_publish(oh_handle *handle, const char *name);
/* NULL, or a handle to release. */
oh_handle *oh_handle_find(const char *name, int device);

/* On a GPU: on PyTorch's current stream, after the earlier calls of every stream. */
onehop_status oh_handle_run(oh_handle *handle, const oh_request *request);

/* These do not wait for a call in progress. */
bool oh_handle_declines(oh_handle *handle, const oh_request *request);
onehop_status oh_handle_status(oh_handle *handle);
void oh_handle_abort(oh_handle *handle);
bool oh_handle_is_running(oh_handle *handle);
uint64_t oh_handle_calls(oh_handle *handle);

#endif
