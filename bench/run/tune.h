/* --tune: a run of one-shot, two-shot and NCCL, whose switch points go into a tuning file. */
#ifndef BENCH_RUN_TUNE_H
#define BENCH_RUN_TUNE_H

#include "bench/run/device.h"

/* Times in microseconds. */
typedef struct {
    size_t bytes;                           /* as oh_limits counts them */
    bench_summary one_shot, two_shot, nccl; /* two_shot for all-reduce only */
} bench_point;

typedef struct {
    int count; /* at least 1 */
    bench_point points[BENCH_MAX_SIZES];
} bench_curve;

/* Takes a curve for each of the planner's limits, and sorts their points. Beyond the sizes
 * measured, NCCL gets the call, and `fit_one_shot_bytes` chooses between one shot and two. */
oh_limits bench_choose_limits(bench_curve curves[OH_LIMITS], size_t fit_one_shot_bytes);

/* Before the process has threads. Its first communicator is then always one-shot. */
void bench_tune_set_environment(void);

/* Collective, and fails on all ranks or none. Refuses a run that could give no file; otherwise
 * makes rank->two_shot, which the caller destroys. */
onehop_status bench_tune_start(bench_rank *rank, const bench_machine *machine);

/* On rank 0: sets report->tuned from the rows, and saves it. */
onehop_status bench_tune_finish(bench_report *report, const oh_machine *machine);

#endif
