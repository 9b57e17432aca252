#include "bench/switch_points.h"

#include <stdlib.h>
#include <sys/param.h>

/* The library puts a marker kernel before and after a call that it hands to NCCL. */
#define HANDOVER_US 2.0

/* A win by less is in doubt. */
#define MARGIN 1.05

static int by_size(const void *left, const void *right)
{
    size_t a = ((const bench_point *)left)->bytes;
    size_t b = ((const bench_point *)right)->bytes;

    return (a > b) - (a < b);
}

/* How many sizes the run of wins from the smallest covers. One loss is noise if two wins follow. */
static int winning_run(const bool *wins, int count)
{
    int run = 0;

    while (run < count && (wins[run] || (run + 2 < count && wins[run + 1] && wins[run + 2])))
        run++;
    return run;
}

static size_t choose_one_shot_bytes(const bench_curve *curve, size_t fit)
{
    const bench_point *points = curve->points;
    bool wins[BENCH_MAX_SIZES] = {0};

    for (int i = 0; i < curve->count; i++)
        wins[i] = points[i].one_shot.median <= points[i].two_shot.median;
    int run = winning_run(wins, curve->count);
    if (run == 0)
        return MIN(fit, points[0].bytes - 1);
    return run < curve->count ? points[run - 1].bytes : MAX(fit, points[run - 1].bytes);
}

/* Our slower samples are held against NCCL's faster ones, so noise counts against us. */
static size_t choose_fallback_bytes(const bench_curve *curve, size_t one_shot_bytes)
{
    bool wins[BENCH_MAX_SIZES] = {0};

    for (int i = 0; i < curve->count; i++) {
        const bench_point *point = &curve->points[i];
        const bench_summary *ours =
            point->bytes > one_shot_bytes ? &point->two_shot : &point->one_shot;
        wins[i] = ours->upper_quartile * MARGIN < point->nccl.lower_quartile + HANDOVER_US;
    }
    int run = winning_run(wins, curve->count);
    return run ? curve->points[run - 1].bytes + 1 : 0;
}

oh_limits bench_choose_limits(bench_curve curves[OH_LIMITS], size_t fit_one_shot_bytes)
{
    oh_limits limits;

    for (int i = 0; i < OH_LIMITS; i++)
        qsort(curves[i].points, curves[i].count, sizeof(bench_point), by_size);
    limits.one_shot_bytes = choose_one_shot_bytes(&curves[OH_ALL_REDUCE], fit_one_shot_bytes);
    for (int i = 0; i < OH_LIMITS; i++)
        limits.fallback_bytes[i] = choose_fallback_bytes(
            &curves[i], i == OH_ALL_REDUCE ? limits.one_shot_bytes : SIZE_MAX);
    return limits;
}
