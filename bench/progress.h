/* A line on stderr that says how far a long run is. A terminal's is redrawn in place. */
#ifndef BENCH_PROGRESS_H
#define BENCH_PROGRESS_H

#include "bench/options.h"

typedef struct {
    int rows, rows_done;
    bool terminal, showing;
    int64_t start_ns, next_ns;
} bench_progress;

void bench_progress_start(bench_progress *self, int rows);

/* Cheap while no line is due. */
void bench_progress_show(bench_progress *self, const bench_row *row, int done, int total);

/* Makes room for whatever is printed next. */
void bench_progress_end_row(bench_progress *self);

#endif
