#include "bench/patterns.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "bench/numbers.h"

#define VECTOR_BYTES 16
#define PERIOD_VECTORS 4099
#define PERIOD_ROWS 31

/* Sources of random values besides the ranks. */
enum { RESIDUAL_SOURCE = ONEHOP_MAX_RANKS, WEIGHT_SOURCE };

typedef struct {
    const oh_shape *shape;
    int rank, world_size;
    bench_patterns *patterns;
} maker;

static void put(const maker *self, int pattern, size_t index, uint64_t bits)
{
    size_t bytes = oh_dtype_bytes(self->shape->dtype);

    memcpy(self->patterns->data + pattern * self->patterns->period + index * bytes, &bits, bytes);
}

/* Writes this rank's input element, and returns the reduction over all ranks. */
static uint64_t contribute(const maker *self, size_t index)
{
    const oh_shape *shape = self->shape;
    uint64_t elements[ONEHOP_MAX_RANKS];

    for (int rank = 0; rank < self->world_size; rank++)
        elements[rank] = bench_random(shape->dtype, shape->op, rank, index);
    put(self, BENCH_INPUT, index, elements[self->rank]);
    return bench_reduce(shape->dtype, shape->op, elements, self->world_size);
}

static uint64_t contribute_exactly(const maker *self, size_t index)
{
    const oh_shape *shape = self->shape;
    uint64_t elements[ONEHOP_MAX_RANKS];

    for (int rank = 0; rank < self->world_size; rank++)
        elements[rank] = bench_exact_random(shape->dtype, shape->op, rank, self->world_size, index);
    put(self, BENCH_EXACT_INPUT, index, elements[self->rank]);
    return bench_reduce(shape->dtype, shape->op, elements, self->world_size);
}

static void make_rmsnorm_row(const maker *self, size_t first, double *sums)
{
    onehop_dtype dtype = self->shape->dtype;
    size_t hidden_size = self->shape->hidden_size;
    double squares = 0;

    for (size_t i = 0; i < hidden_size; i++) {
        const uint64_t terms[] = {contribute(self, first + i),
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
        make_rmsnorm_row(self, row * self->shape->hidden_size, sums);
}

/* For all-gather the ranks share one pattern, and each sends its own window of it. */
static void make_plain(const maker *self)
{
    const oh_shape *shape = self->shape;

    for (size_t i = 0; i < self->patterns->period / oh_dtype_bytes(shape->dtype); i++) {
        if (shape->collective == OH_ALL_GATHER) {
            uint64_t element = bench_random(shape->dtype, ONEHOP_SUM, 0, i);
            put(self, BENCH_INPUT, i, element);
            put(self, BENCH_OUTPUT, i, element);
            element = bench_random(shape->dtype, ONEHOP_SUM, 1, i);
            put(self, BENCH_EXACT_INPUT, i, element);
            put(self, BENCH_EXACT_OUTPUT, i, element);
        } else {
            put(self, BENCH_OUTPUT, i, contribute(self, i));
            put(self, BENCH_EXACT_OUTPUT, i, contribute_exactly(self, i));
        }
    }
}

onehop_status bench_make_patterns(const oh_shape *shape, int rank, int world_size,
                                  bench_patterns *patterns)
{
    const maker self = {shape, rank, world_size, patterns};
    bool rmsnorm = shape->hidden_size;

    patterns->step = rmsnorm ? shape->hidden_size * oh_dtype_bytes(shape->dtype) : VECTOR_BYTES;
    patterns->period = patterns->step * (rmsnorm ? PERIOD_ROWS : PERIOD_VECTORS);
    patterns->bytes = BENCH_WEIGHT * patterns->period + (rmsnorm ? patterns->step : 0);
    patterns->data = malloc(patterns->bytes);
    if (!patterns->data)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for the expected results");
    if (rmsnorm)
        make_rmsnorm(&self);
    else
        make_plain(&self);
    return ONEHOP_OK;
}
