/* Both fail, with the reason, unless there is at least one GPU. */
#ifndef BENCH_COUNT_GPUS_H
#define BENCH_COUNT_GPUS_H

#include "onehop.h"

onehop_status bench_count_gpus(int *count);

/* Asks in a child process: the driver starts threads, and one that starts ranks must have none. */
onehop_status bench_count_gpus_apart(int *count);

#endif
