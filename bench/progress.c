#include "bench/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"

#define SECOND INT64_C(1000000000)
#define ERASE_LINE "\r\033[K"

void bench_progress_start(bench_progress *self, int rows)
{
    *self = (bench_progress){.rows = rows, .terminal = isatty(STDERR_FILENO)};
    self->start_ns = oh_now_ns();
    self->next_ns = self->start_ns + (self->terminal ? SECOND : 3 * SECOND);
}

void bench_progress_show(bench_progress *self, const bench_row *row, int done, int total)
{
    int64_t now = oh_now_ns();

    if (now < self->next_ns)
        return;
    self->next_ns = now + (self->terminal ? SECOND / 2 : 10 * SECOND);
    self->showing = self->terminal;
    dprintf(STDERR_FILENO, "%sonehop-bench: %d s: row %d of %d, %s of %zu bytes, %d%%%s",
            self->terminal ? ERASE_LINE : "", (int)((now - self->start_ns) / SECOND),
            self->rows_done + 1, self->rows, oh_shape_name(&row->shape), row->bytes,
            (int)(INT64_C(100) * done / total), self->terminal ? "" : "\n");
}

void bench_progress_end_row(bench_progress *self)
{
    if (self->showing)
        dprintf(STDERR_FILENO, ERASE_LINE);
    self->showing = false;
    self->rows_done++;
}
