/* The statistics of a row's samples. Pure. */
#ifndef BENCH_SUMMARY_H
#define BENCH_SUMMARY_H

typedef struct {
    double least, lower_quartile, median, upper_quartile, p99, most;
    double mean, deviation_percent; /* the population's standard deviation, over the mean */
} bench_summary;

/* Sorts the times, of which there is at least one. Quartiles and p99 are by nearest rank. */
bench_summary bench_summarise(float *times, int count);

#endif
