/* Kernels written in C, in place of NCCL's and PyTorch's. To streams, graphs and implicit waits
 * such a kernel is like any other; it takes no room on the GPU, and the meter does not see it. */
#ifndef SIM_NATIVE_H
#define SIM_NATIVE_H

#include "wakeup.h"

#include <cuda.h>
#include <stddef.h>

enum native_state { NATIVE_WAITING, NATIVE_PROGRESSED, NATIVE_DONE };

struct context;

/* Both are called under the driver's lock, so they must not block or call the driver. */
struct native_kernel {
    /* Each run has its own copy of the parameters, in which it may keep its place. A waiting kernel
     * is called again when the process is woken. */
    enum native_state (*advance)(void *parameters, struct context *context);

    /* Told of each copy of the parameters that a run or a graph takes (1) or gives up (-1). */
    void (*count_copy)(void *parameters, int change);
};

CUresult cudasim_native_launch(const struct native_kernel *kernel, const void *parameters,
                               size_t bytes, CUstream stream);

/* For `advance`: these check an access as a kernel's is checked, and return false after a fault. */
bool cudasim_native_load(struct context *context, void *to, CUdeviceptr from, size_t bytes,
                         size_t alignment);
bool cudasim_native_store(struct context *context, CUdeviceptr to, const void *from, size_t bytes,
                          size_t alignment);

/* For `advance`: as a failed assertion in a kernel. */
void cudasim_native_fault(struct context *context, const char *reason);

struct locator cudasim_native_wakeup(void); /* this process's, after cuInit */

#endif
