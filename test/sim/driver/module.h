#ifndef SIM_MODULE_H
#define SIM_MODULE_H

#include "context.h"
#include "test/sim/ptx/ptx.h"

struct function {
    struct object object;
    struct function *next; /* in its module */
    ptx_kernel *kernel;
    const ptx_kernel_info *info;
    uint32_t max_dynamic_shared_bytes;
    int grids; /* started and not yet exited */
};

/* Also checks that it is of the current context. */
CUresult function_find(CUfunction handle, struct function **function);

/* How many such blocks fit on an SM; 0 if not even one does. */
uint32_t function_blocks_per_sm(const struct function *function, uint32_t threads,
                                uint64_t dynamic_shared_bytes);

CUresult result_of(const ptx_error *error);

#endif
