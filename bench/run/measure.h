/* One rank's part in a run: every row, sampled in step with the other ranks. Rank 0 reports. */
#ifndef BENCH_RUN_MEASURE_H
#define BENCH_RUN_MEASURE_H

#include "bench/run/device.h"

/* A failure gives the same last error on every rank. A wrong result is no failure: the run goes on,
 * and *right ends false on every rank. */
onehop_status bench_measure(const bench_options *options, const bench_device *device,
                            onehop_comm *comm, bool *right);

#endif
