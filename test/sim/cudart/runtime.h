/* A thin stand-in for the CUDA runtime: the real one does not start over a stand-in driver.
 * The two APIs share their handles, their flags' values and their errors' numbers. */
#ifndef SIM_CUDART_RUNTIME_H
#define SIM_CUDART_RUNTIME_H

#include <cuda.h>
#include <cuda_runtime_api.h>

enum { MAX_DEVICES = 128 };

/* Makes a primary context current, that of device 0 if there is none, and says whose it is. */
CUresult activate(int *device);

/* Returns the result, and keeps a failure for cudaGetLastError. */
cudaError_t report(CUresult result);

/* The body of most calls. */
#define FORWARD(call)                                                                              \
    CUresult active = activate(&(int){0});                                                         \
    return report(active == CUDA_SUCCESS ? (call) : active)

/* For questions, which need no context. */
#define ASK(call)                                                                                  \
    CUresult initialised = cuInit(0);                                                              \
    return report(initialised == CUDA_SUCCESS ? (call) : initialised)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried != CUDA_SUCCESS)                                                                 \
            return tried;                                                                          \
    } while (0)

void forget_kernels(int device);

#endif
