/* A file that is written once a run has succeeded. */
#ifndef BENCH_REPORT_FILE_H
#define BENCH_REPORT_FILE_H

#include "onehop.h"

/* Before the run. Leaves nothing behind, and an existing file as it is. */
onehop_status bench_check_writable(const char *path);

/* A plain file changes whole or not at all. A link, pipe or device is written through. */
onehop_status bench_write_file(const char *path, const char *text);

#endif
