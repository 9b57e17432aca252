#include "bench/summary.h"

#include <math.h>
#include <stdlib.h>

static int ascending(const void *left, const void *right)
{
    float a = *(const float *)left;
    float b = *(const float *)right;

    return (a > b) - (a < b);
}

static double percentile(const float *sorted, int count, long long percent)
{
    return sorted[(count * percent + 99) / 100 - 1];
}

bench_summary bench_summarise(float *times, int count)
{
    double sum = 0;
    double squares = 0;

    qsort(times, count, sizeof *times, ascending);
    for (int i = 0; i < count; i++)
        sum += times[i];
    double mean = sum / count;
    for (int i = 0; i < count; i++)
        squares += (times[i] - mean) * (times[i] - mean);
    return (bench_summary){
        .least = times[0],
        .lower_quartile = percentile(times, count, 25),
        .median = ((double)times[(count - 1) / 2] + times[count / 2]) / 2,
        .upper_quartile = percentile(times, count, 75),
        .p99 = percentile(times, count, 99),
        .most = times[count - 1],
        .mean = mean,
        .deviation_percent = mean > 0 ? 100 * sqrt(squares / count) / mean : 0,
    };
}
