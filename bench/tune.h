/* --tune: a run of one-shot, two-shot and NCCL, whose switch points go into a tuning file. */
#ifndef BENCH_TUNE_H
#define BENCH_TUNE_H

#include "bench/report.h"

/* Before the process has threads. Its first communicator is then always one-shot. */
void bench_tune_set_environment(void);

/* Collective, and fails on all ranks or none. Refuses a run that could give no file; otherwise
 * makes rank->two_shot, which the caller destroys. */
onehop_status bench_tune_start(bench_rank *rank, const bench_machine *machine);

/* On rank 0: sets report->tuned from the rows, and saves it. */
onehop_status bench_tune_finish(bench_report *report, const oh_machine *machine);

#endif
