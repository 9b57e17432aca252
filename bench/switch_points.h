/* From timings to the sizes at which a call changes path. Pure. */
#ifndef BENCH_SWITCH_POINTS_H
#define BENCH_SWITCH_POINTS_H

#include "bench/options.h"
#include "bench/summary.h"
#include "plan/limits.h"

/* Times in microseconds. */
typedef struct {
    size_t bytes;                           /* as oh_limits counts them */
    bench_summary one_shot, two_shot, nccl; /* two_shot for all-reduce only */
} bench_point;

typedef struct {
    int count; /* at least 1 */
    bench_point points[BENCH_MAX_SIZES];
} bench_curve;

/* Takes a curve for each plain collective, and sorts their points. Beyond the sizes measured, NCCL
 * gets the call, and `fit_one_shot_bytes` chooses between one shot and two. */
oh_limits bench_choose_limits(bench_curve curves[OH_LIMITS], size_t fit_one_shot_bytes);

#endif
