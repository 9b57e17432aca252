#include "bench/run/patterns.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "bench/run/numbers.h"

#define VECTOR_BYTES 16
#define PERIOD_VECTORS 4099
#define PERIOD_ROWS 31

/* Sources of random values besides the ranks. */
enum { RESIDUAL_SOURCE = ONEHOP_MAX_RANKS, WEIGHT_SOURCE };

typedef struct {
    const bench_row *row;
    int rank;
    bench_patterns *patterns;
} maker;

static void put_as(const maker *self, onehop_dtype dtype, int pattern, size_t index, uint64_t bits)
{
    size_t bytes = oh_dtype_bytes(dtype);

    memcpy(self->patterns->data + pattern * self->patterns->stride + index * bytes, &bits, bytes);
}

static void put(const maker *self, int pattern, size_t index, uint64_t bits)
{
    put_as(self, self->row->dtype, pattern, index, bits);
}

/* Writes this rank's element of an input pattern, and returns the reduction over all ranks. */
static uint64_t contribute(const maker *self, int pattern, size_t index)
{
    const bench_row *row = self->row;
    uint64_t elements[ONEHOP_MAX_RANKS];

    for (int rank = 0; rank < row->world_size; rank++)
        elements[rank] =
            pattern == BENCH_INPUT
                ? bench_random(row->dtype, row->shape.op, rank, index)
                : bench_exact_random(row->dtype, row->shape.op, rank, row->world_size, index);
    put(self, pattern, index, elements[self->rank]);
    return bench_reduce(row->dtype, row->shape.op, elements, row->world_size);
}

/* A rank's parts are windows of its one pattern, a jump apart. */
static uint64_t contribute_parts(const maker *self, size_t index)
{
    const bench_patterns *patterns = self->patterns;
    uint64_t elements[ONEHOP_MAX_RANKS * ONEHOP_MAX_PARTS];
    int count = 0;

    for (int rank = 0; rank < self->row->world_size; rank++)
        for (size_t part = 0; part < self->row->shape.parts; part++)
            elements[count++] =
                bench_random(ONEHOP_F32, ONEHOP_SUM, rank,
                             (index + part * BENCH_JUMP_STEPS * patterns->step) % patterns->period);
    put_as(self, ONEHOP_F32, BENCH_INPUT, index,
           bench_random(ONEHOP_F32, ONEHOP_SUM, self->rank, index));
    return bench_encode(
        self->row->dtype,
        bench_decode(ONEHOP_F32, bench_reduce(ONEHOP_F32, ONEHOP_SUM, elements, count)));
}

static void make_rmsnorm_row(const maker *self, size_t first, double *sums)
{
    onehop_dtype dtype = self->row->dtype;
    size_t hidden_size = self->row->shape.hidden_size;
    double squares = 0;

    for (size_t i = 0; i < hidden_size; i++) {
        const uint64_t terms[] = {contribute(self, BENCH_INPUT, first + i),
                                  bench_random(dtype, ONEHOP_SUM, RESIDUAL_SOURCE, first + i)};
        uint64_t sum = bench_reduce(dtype, ONEHOP_SUM, terms, 2);
        put(self, BENCH_RESIDUAL_IN, first + i, terms[1]);
        put(self, BENCH_RESIDUAL_OUT, first + i, sum);
        sums[i] = bench_decode(dtype, sum);
        squares += sums[i] * sums[i];
    }
    double root = sqrt(squares / (double)hidden_size + BENCH_EPSILON);
    for (size_t i = 0; i < hidden_size; i++) {
        uint64_t weight = bench_random(dtype, ONEHOP_SUM, WEIGHT_SOURCE, i);
        put(self, BENCH_WEIGHT, i, weight);
        put(self, BENCH_OUTPUT, first + i,
            bench_encode(dtype, sums[i] / root * bench_decode(dtype, weight)));
    }
}

static void make_rmsnorm(const maker *self)
{
    double sums[ONEHOP_MAX_HIDDEN_SIZE];

    for (size_t row = 0; row < PERIOD_ROWS; row++)
        make_rmsnorm_row(self, row * self->row->shape.hidden_size, sums);
}

/* Where nothing is reduced, the ranks share one pattern, and each sends its own window of it. */
static void make_element(const maker *self, size_t index)
{
    const bench_row *row = self->row;

    if (row->what->has_parts) {
        put(self, BENCH_OUTPUT, index, contribute_parts(self, index));
    } else if (oh_reduces(row->what->collective)) {
        put(self, BENCH_OUTPUT, index, contribute(self, BENCH_INPUT, index));
        put(self, BENCH_EXACT_OUTPUT, index, contribute(self, BENCH_EXACT_INPUT, index));
    } else {
        for (int pattern = BENCH_INPUT; pattern <= BENCH_EXACT_OUTPUT; pattern++)
            put(self, pattern, index,
                bench_random(row->dtype, ONEHOP_SUM, pattern >= BENCH_EXACT_INPUT, index));
    }
}

onehop_status bench_make_patterns(const bench_row *row, int rank, bench_patterns *patterns)
{
    const maker self = {row, rank, patterns};
    const bool normalises = row->what->normalises;
    const size_t widest = oh_dtype_bytes(row->what->has_parts ? ONEHOP_F32 : row->dtype);

    patterns->step =
        normalises ? row->shape.hidden_size : VECTOR_BYTES / oh_dtype_bytes(row->dtype);
    patterns->period = patterns->step * (normalises ? PERIOD_ROWS : PERIOD_VECTORS);
    patterns->stride = patterns->period * widest;
    patterns->bytes = BENCH_WEIGHT * patterns->stride + patterns->step * widest;
    patterns->data = calloc(1, patterns->bytes);
    if (!patterns->data)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for the expected results");
    if (normalises)
        make_rmsnorm(&self);
    for (size_t i = 0; !normalises && i < patterns->period; i++)
        make_element(&self, i);
    return ONEHOP_OK;
}
