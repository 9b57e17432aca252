/* CUDASIM_FAIL=kernelResult: the control for a test of a program that calls other libraries'
 * kernels. It flips one bit of what a kernel has written to the program's own memory. */
#ifndef SIM_CORRUPT_H
#define SIM_CORRUPT_H

#include <cuda.h>

struct operation;

/* For the stand-in runtime: cuMemAlloc of memory that counts as the program's own. */
CUresult cudasim_runtime_allocate(CUdeviceptr *address, size_t bytes);

void corrupt_prepare(struct operation *kernel); /* before each of its turns */
void corrupt_result(struct operation *kernel);  /* at its end */

#endif
