/* A GPU rank's state, and the graphs that it times. */
#ifndef BENCH_REPLAY_H
#define BENCH_REPLAY_H

#include "bench/baselines/baselines.h"
#include "bench/nccl.h"

enum { FILL, CHECK, GATE, EMPTY, EMPTY_DEPENDENT, KERNELS };

/* In mapped host memory. */
typedef struct {
    _Atomic uint64_t wrong;
    _Atomic uint32_t gate, expired, opened_early;
} bench_mailbox;

typedef struct {
    CUdevice device;
    CUcontext context;
    bool has_dependent_launch;
    CUstream stream;
    CUevent start, stop;
    CUmodule module;
    CUfunction kernels[KERNELS];
    bench_mailbox *mailbox;
    CUdeviceptr mailbox_address;
    bench_baselines *baselines;
    bench_nccl *nccl;      /* NULL where it does not run */
    unsigned char *window; /* this row's buffers in a window of NCCL's, or NULL */
    CUgraphExec graphs[BENCH_CONTENDERS];
} bench_gpu;

static inline bool bench_has_baselines(const bench_row *row)
{
    return bench_kind(row) == OH_ALL_REDUCE && bench_baselines_take(row->bytes);
}

/* bench_device's `prepare`, `sample` and `cross_check`. */
onehop_status bench_prepare_graphs(bench_rank *rank, const bench_workload *work,
                                   unsigned *contenders);
onehop_status bench_time_replay(bench_rank *rank, bench_workload *work, bench_contender contender,
                                float *microseconds_per_call, uint64_t *wrong);
onehop_status bench_cross_check(bench_rank *rank, bench_workload *work, uint64_t *wrong);

#endif
