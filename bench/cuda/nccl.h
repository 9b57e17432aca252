/* NCCL as a contender, in each of the settings that may be its best. The device's primary context
 * must be current. */
#ifndef BENCH_CUDA_NCCL_H
#define BENCH_CUDA_NCCL_H

#include "bench/cuda/gpu.h"
#include "bench/run/device.h"

typedef struct bench_nccl bench_nccl;

/* Before the process has threads, or has called NCCL. */
void bench_nccl_set_environment(void);

/* Collective. That NCCL is missing or cannot run is no failure: *nccl is then NULL on every rank.
 * `facts` says why, and is kept up to date until the close. */
onehop_status bench_nccl_open(const bench_rank *rank, const bench_placement *placement,
                              bench_nccl_facts *facts, bench_nccl **nccl);

/* NULL is allowed. */
void bench_nccl_close(bench_nccl *self);

/* Collective. Gives `bytes` in a symmetric window, if BENCH_NCCL_WINDOWS still runs afterwards. */
onehop_status bench_nccl_start_row(bench_nccl *self, size_t bytes, unsigned char **window);

/* Once the row's graphs are destroyed. After a failure, this ends NCCL's kernels. */
void bench_nccl_end_row(bench_nccl *self);

bool bench_nccl_runs(const bench_nccl *self, bench_contender setting);

/* As bench_call. */
onehop_status bench_nccl_call(bench_nccl *self, bench_contender setting, const bench_workload *work,
                              int call, CUstream stream);

/* Waits for the stream. NCCL's kernels wait for ever, so this watches the peers and the timeout. */
onehop_status bench_nccl_wait(bench_nccl *self, CUstream stream);

#endif
