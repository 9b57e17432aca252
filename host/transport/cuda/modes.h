/* The ways to share a buffer, for sharing.c. Each step is local; sharing.c has the ranks agree. */
#ifndef OH_TRANSPORT_CUDA_MODES_H
#define OH_TRANSPORT_CUDA_MODES_H

#include "transport/cuda/sharing.h"

/* What a rank tells the others about its buffer. */
typedef struct {
    union {
        CUmemFabricHandle fabric;
        CUipcMemHandle ipc;
    };
    CUdeviceptr pointer; /* these two mean something only within a process */
    CUcontext context;
    int fd; /* or -1; on arrival, the receiver's own copy */
} oh_export;

typedef struct {
    /* Makes our own buffer, and may round up shared->bytes. */
    onehop_status (*allocate)(oh_shared *shared, oh_export *handle);
    onehop_status (*open)(oh_shared *shared, int peer, bool same_process, const oh_export *handle);
    /* Undoes as much of allocate or open as was done for that rank's buffer. */
    void (*release)(oh_shared *shared, int rank);
} oh_mode;

extern const oh_mode oh_mode_vmm, oh_mode_ipc, oh_mode_host;

/* Our buffer stays bound, for the peers' stores. */
void oh_unmap_multicast(oh_shared *shared);

/* Ends a step that made a handle, and gives every rank all of them. Closes mine->fd. After a
 * success, the caller ends with oh_close_handles. */
onehop_status oh_swap_handles(const oh_world *world, onehop_status made, const oh_export *mine,
                              oh_export *all);
void oh_close_handles(const oh_world *world, const oh_export *all);

#endif
