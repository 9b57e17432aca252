/* A collective's rows: sampled on every rank, and summed up in the report. */
#ifndef BENCH_SAMPLING_H
#define BENCH_SAMPLING_H

#include "bench/progress.h"
#include "bench/report.h"

/* As many as one exchange of the bootstrap carries. */
#define BENCH_TIMES_AT_ONCE 1024

/* The first wrong result that a rank saw of one contender in one row. */
typedef struct {
    uint64_t place; /* a bench_place */
    int64_t replay;
} bench_fault;

typedef struct {
    bench_rank rank;
    const oh_world *world;
    const bench_device *device;
    const bench_format *format;
    bench_report report;
    bench_progress progress;
    float *times; /* this rank's samples of a row, by contender */
    bench_fault faults[BENCH_CONTENDERS];
    float gathered[ONEHOP_MAX_RANKS * BENCH_TIMES_AT_ONCE];
} bench_run;

/* Collective. Rank 0 prints each row as it ends. */
onehop_status bench_measure_collective(bench_run *self, oh_collective collective);

#endif
