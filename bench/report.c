#include "bench/report.h"

#include <stdio.h>

const char *bench_contender_name(bench_contender contender)
{
    static const char *const names[BENCH_CONTENDERS] = {
        [BENCH_ONEHOP] = "onehop",
        [BENCH_TWO_SHOT] = "two-shot",
        [BENCH_PULL] = "pull-between-barriers",
        [BENCH_FLAGS] = "push-with-flags",
        [BENCH_NCCL] = "defaults",
        [BENCH_NCCL_WINDOWS] = "symmetric-windows",
        [BENCH_NCCL_NOWIN] = "NCCL_SYM_NOWIN_ENABLE=1",
        [BENCH_EMPTY] = "empty-kernel",
        [BENCH_EMPTY_DEPENDENT] = "empty-kernel-dependent",
    };
    return names[contender];
}

bench_contender bench_best_nccl(const bench_report *report, const bench_outcome *outcome)
{
    const bench_result *results = outcome->results;
    bench_contender best = BENCH_NCCL;

    for (bench_contender setting = best; report->timed && bench_is_nccl(setting); setting++)
        if (results[setting].ran && results[setting].us.median < results[best].us.median)
            best = setting;
    return best;
}

bool bench_nccl_was_right(const bench_outcome *outcome)
{
    for (bench_contender setting = BENCH_NCCL; bench_is_nccl(setting); setting++)
        if (outcome->results[setting].wrong_ranks)
            return false;
    return true;
}

const char *bench_planned_path(const bench_report *report, const bench_row *row)
{
    if (!report->has_limits || row->shape.hidden_size)
        return NULL;
    return oh_path_name(oh_route(&report->routes, &row->shape));
}

double bench_algorithm_bandwidth(const bench_row *row, const bench_result *result)
{
    return (double)row->bytes / result->us.median / 1e3;
}

double bench_bus_bandwidth(const bench_row *row, const bench_result *result, int world_size)
{
    oh_collective collective = bench_kind(row);
    double passes = collective == OH_ALL_REDUCE || collective == BENCH_RMSNORM ? 2 : 1;

    return bench_algorithm_bandwidth(row, result) * passes * (world_size - 1) / world_size;
}

bench_cell bench_figure(bool known, int decimals, double value)
{
    bench_cell made = {"-"};

    if (known)
        snprintf(made.text, sizeof made.text, "%.*f", decimals, value);
    return made;
}
