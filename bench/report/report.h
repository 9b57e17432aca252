/* What rank 0 knows of a run, and the forms in which it is printed. */
#ifndef BENCH_REPORT_REPORT_H
#define BENCH_REPORT_REPORT_H

#include "bench/options/options.h"
#include "plan/routes.h"
#include "tools/origin.h"
#include "transport/transport.h"

/* What is timed, in the order in which they take turns. */
typedef enum {
    BENCH_ONEHOP,
    BENCH_TWO_SHOT, /* for --tune, under which the first is always one-shot */
    BENCH_PLAIN,    /* beside a fusion: the sum alone */
    BENCH_SEPARATE, /* and the sum with kernels of their own for the rest */
    BENCH_PULL,
    BENCH_FLAGS,
    BENCH_NCCL, /* at its defaults */
    BENCH_NCCL_WINDOWS,
    BENCH_NCCL_NOWIN,
    BENCH_EMPTY,
    BENCH_EMPTY_DEPENDENT,
    BENCH_CONTENDERS
} bench_contender;

static inline bool bench_has_result(bench_contender contender)
{
    return contender < BENCH_EMPTY;
}

static inline bool bench_is_nccl(bench_contender contender)
{
    return contender >= BENCH_NCCL && contender <= BENCH_NCCL_NOWIN;
}

typedef struct {
    int version;  /* 0 if none was found */
    bool checked; /* whether its results can be held to the bit */
    /* Why a contender does not run, by its distance from BENCH_NCCL; "" if it does. */
    char absent[BENCH_NCCL_NOWIN - BENCH_NCCL + 1][OH_MESSAGE_BYTES];
} bench_nccl_facts;

typedef struct {
    char name[128];
    char placement[160]; /* how the ranks are spread, in words */
    bool shared;         /* some ranks have no core or GPU of their own */
    /* Of a GPU */
    char uuid[OH_UUID_TEXT_BYTES];
    int driver_version;
    bench_nccl_facts nccl;
} bench_machine;

typedef struct {
    double least, lower_quartile, median, upper_quartile, p99, most;
    double mean, deviation_percent; /* the population's standard deviation, over the mean */
} bench_summary;

/* Sorts the times, of which there is at least one. Quartiles and p99 are by nearest rank. */
bench_summary bench_summarise(float *times, int count);

typedef struct {
    bool ran;
    bench_summary us; /* over the samples, of the slowest rank in each */
    int wrong_ranks;
} bench_result;

typedef struct {
    bench_row row;
    char path[OH_PATH_BYTES];
    bench_result results[BENCH_CONTENDERS];
    bool cross_checked, agrees; /* onehop with NCCL, on the same inputs */
} bench_outcome;

typedef struct {
    char host[OH_HOST_BYTES];
    char uuid[OH_UUID_TEXT_BYTES];
} bench_location;

typedef struct {
    const bench_options *options;
    bool on_gpus;
    bench_machine machine;
    int world_size;
    bench_location locations[ONEHOP_MAX_RANKS];
    bool timed; /* false on a simulated device */
    bool right;
    bool has_limits, has_tuned;
    oh_routes routes; /* with has_limits: those of a communicator that may fall back */
    oh_limits tuned;  /* with has_tuned: what --tune saved */
    int count;
    bench_outcome outcomes[BENCH_COLLECTIVES * BENCH_MAX_SIZES];
} bench_report;

typedef struct {
    void (*start)(const bench_report *report);                             /* optional */
    void (*row)(const bench_report *report, const bench_outcome *outcome); /* optional */
    onehop_status (*finish)(const bench_report *report);
} bench_format;

extern const bench_format bench_format_table, bench_format_single_calls, bench_format_csv,
    bench_format_json;

/* Writes the report in bench_format_csv to options->csv_file. */
onehop_status bench_write_csv(const bench_report *report);

const char *bench_contender_name(bench_contender contender);

/* The setting in which NCCL ran fastest, with BENCH_NCCL if it did not run or has no times. */
bench_contender bench_best_nccl(const bench_report *report, const bench_outcome *outcome);
bool bench_nccl_was_right(const bench_outcome *outcome);

/* "one-shot", "two-shot" or "NCCL"; NULL where the planner has no choice to make. */
const char *bench_planned_path(const bench_report *report, const bench_row *row);

/* The two bandwidths are nccl-tests', in GB/s. */
double bench_algorithm_bandwidth(const bench_row *row, const bench_result *result);
double bench_bus_bandwidth(const bench_row *row, const bench_result *result);

/* A table's cell, which is "-" unless the value is known. */
typedef struct {
    char text[24];
} bench_cell;
bench_cell bench_figure(bool known, int decimals, double value);

#endif
