/* What a kernel takes when all ranks are in its grid. For both C and CUDA. */
#ifndef TEST_GPU_CHECK_ONE_GRID_RANKS_H
#define TEST_GPU_CHECK_ONE_GRID_RANKS_H

#include "kernels/gpu/arguments.h"

#define GRID_RANKS 3

typedef struct {
    oh_uneven_arguments of[GRID_RANKS];
} grid_ranks;

#endif
