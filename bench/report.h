/* Rank 0's output: a table, a row at a time, or JSON at the end. */
#ifndef BENCH_REPORT_H
#define BENCH_REPORT_H

#include <jansson.h>

#include "bench/device.h"

typedef struct {
    bool ran;
    double median_us, least_us, most_us; /* over the samples, of the slowest rank in each */
    int wrong_ranks;
} bench_result;

typedef struct {
    const bench_row *row;
    char path[OH_PATH_BYTES];
    bench_result results[BENCH_CONTENDERS];
} bench_outcome;

typedef struct {
    const bench_options *options;
    int world_size;
    bool timed;       /* false on a simulated device */
    json_t *document; /* with --json */
} bench_report;

const char *bench_contender_name(bench_contender contender);

void bench_report_start(bench_report *report, const bench_rank *self, const bench_device *device,
                        const bench_machine *machine);
void bench_report_row(bench_report *report, const bench_outcome *outcome);
/* Ends the output of a run that came to its end. */
onehop_status bench_report_finish(bench_report *report, bool right);
void bench_report_free(bench_report *report);

#endif
