/* Times contenders in batches that alternate, so that all meet the machine in the same state. */
#ifndef COMPARE_ROUNDS_H
#define COMPARE_ROUNDS_H

#include "bench/compare/work.h"

#define MOST_CONTENDERS 8
#define MOST_ROUNDS 21

typedef struct {
    const char *name; /* NULL if it gives no result to check */
    void (*call)(const work *);
    work job;
    /* Results: nanoseconds a call, less the rewriting. */
    int rounds;
    double times[MOST_ROUNDS];
    int64_t p99_ns; /* of single calls, on the rank where it is highest */
} contender;

/* Collective. Checks the whole of each batch's last result. */
void run_rounds(contender *contenders, int count, bool rewrite);

double median_us(const contender *one);
/* The median of the rounds' own ratios. */
double median_ratio(const contender *over, const contender *under);

#endif
