/* Driver calls that the benchmark and its baselines have in common. A context must be current. */
#ifndef BENCH_CUDA_GPU_H
#define BENCH_CUDA_GPU_H

#include "driver/cuda.h"
#include "transport/transport.h"

/* Loads the kernels at once: loading one later could wait for another that spins. */
onehop_status bench_load_kernels(const unsigned char *fatbin, int count, const char *const *names,
                                 CUmodule *module, CUfunction *kernels);

/* Zeroed host memory that kernels can address. Free it with cuMemFreeHost. */
onehop_status bench_allocate_mapped(size_t bytes, void **host, CUdeviceptr *device);

typedef struct {
    unsigned blocks, rows, threads; /* the grid is blocks x rows */
    bool dependent;                 /* may start before the kernel ahead of it has ended */
} bench_grid;

onehop_status bench_launch(CUfunction kernel, bench_grid grid, void **arguments, CUstream stream);

typedef struct {
    int gpus;         /* that the world uses */
    int most_sharing; /* ranks on the fullest of them */
    bool one_process;
    bool nccl_sees_shared_gpu; /* two ranks on one GPU that NCCL would take for one host's */
    CUuuid uuid;               /* of this rank's GPU */
} bench_placement;

/* Collective, and fails on all ranks or none. */
onehop_status bench_find_placement(const oh_world *world, bench_placement *placement);

#endif
