/* The command line, and the rows of the table that it asks for. */
#ifndef BENCH_OPTIONS_H
#define BENCH_OPTIONS_H

#include "core/call.h"

#define BENCH_MAX_SIZES 64
#define BENCH_MAX_BYTES (UINT64_C(64) << 30) /* of one message */
#define BENCH_RMSNORM ((oh_collective)(OH_REDUCE_SCATTER + 1))
#define BENCH_COLLECTIVES ((int)BENCH_RMSNORM + 1)

typedef enum { BENCH_BEST_DEVICE, BENCH_CPU, BENCH_CUDA } bench_device_kind;
typedef enum { BENCH_TOKENS, BENCH_ELEMENTS } bench_unit;

typedef struct {
    oh_collective collectives[BENCH_COLLECTIVES];
    int collective_count;
    size_t sizes[BENCH_MAX_SIZES]; /* a byte range has been turned into elements */
    int size_count;
    bench_unit unit;
    size_t hidden_size;
    onehop_dtype dtype;
    onehop_op op;
    bench_device_kind device;
    int ranks; /* 0 if not given */
    int repeats, warmups, samples;
    bool in_place, one_process, baselines, no_nccl, json;
    bool single_calls; /* a sample is one call, and the table is DeepSpeed's */
    bool cache, compute;
    const char *csv_file, *tuning_file; /* NULL unless asked for */
    int json_fd;
} bench_options;

/* Prints the cause and exits on a bad command line. */
void bench_parse_options(int argc, char **argv, bench_options *options);

typedef struct {
    oh_shape shape;
    size_t tokens;          /* after padding; 0 where the size is not in tokens */
    size_t elements, bytes; /* of the larger of the input and the output */
} bench_row;

static inline oh_collective bench_kind(const bench_row *row)
{
    return row->shape.hidden_size ? BENCH_RMSNORM : row->shape.collective;
}

static inline const char *bench_kind_name(oh_collective kind)
{
    return kind == BENCH_RMSNORM ? "all-reduce-rmsnorm" : oh_collective_name(kind);
}

/* The row for one of the options' sizes, padded for the world size. */
bench_row bench_make_row(const bench_options *options, oh_collective collective, int world_size,
                         size_t size);

/* One collective's rows, padded for the world size, each size once. Returns how many. */
int bench_make_rows(const bench_options *options, oh_collective collective, int world_size,
                    bench_row rows[BENCH_MAX_SIZES]);

#endif
