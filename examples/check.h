/* The GPU examples end at the first error. */
#ifndef EXAMPLES_CHECK_H
#define EXAMPLES_CHECK_H

#include <stdio.h>
#include <stdlib.h>

#include <cuda.h>
#include <onehop.h>

static inline void check(onehop_status status)
{
    if (status != ONEHOP_OK) {
        fprintf(stderr, "%s\n", onehop_last_error());
        exit(1);
    }
}

static inline void check_cuda(CUresult result)
{
    const char *text = "unknown error";

    if (result != CUDA_SUCCESS) {
        cuGetErrorString(result, &text);
        fprintf(stderr, "CUDA: %s\n", text);
        exit(1);
    }
}

#endif
