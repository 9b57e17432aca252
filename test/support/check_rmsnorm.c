/* The reference for the fused call: the residual exactly, and the norm in double precision. */
#include <math.h>
#include <stdlib.h>

#include "test/support/image.h"

/* An fp32 output shows the rounding errors of the sum of squares, the root and the products. */
#define FP32_TOLERANCE 8

static uint64_t found_at(const call *one, const char *image, buffer_role role, size_t element)
{
    return number_load(role == OUTPUT_FP8 ? one->norm.fp8_dtype : one->dtype,
                       image + one->buffers[role].offset, element);
}

static uint64_t quantised(const call *one, uint64_t output)
{
    return number_round(one->norm.fp8_dtype,
                        (float)number_value(one->dtype, output) / one->norm.fp8_scale);
}

/* With no output to go by, any output within the tolerance will do. */
static void check_fp8(const rank *self, const call *one, const char *image, size_t element,
                      uint64_t output, int tolerance)
{
    uint64_t found = found_at(one, image, OUTPUT_FP8, element);

    for (int step = -tolerance; step <= tolerance; step++) {
        uint64_t near = (output + step) & all_bits(one->dtype);
        if (number_distance(one->dtype, near, output) <= (uint64_t)tolerance &&
            number_same(one->norm.fp8_dtype, quantised(one, near), found))
            return;
    }
    fail_element(self, one, OUTPUT_FP8, element, quantised(one, output), found);
}

static void check_normalised(const rank *self, const call *one, const char *image, size_t element,
                             double exact)
{
    int tolerance = one->dtype == ONEHOP_F32 ? FP32_TOLERANCE : 1;
    uint64_t output = number_round(one->dtype, exact);

    if (one->buffers[OUTPUT].present) {
        uint64_t found = found_at(one, image, OUTPUT, element);
        if (number_distance(one->dtype, output, found) > (uint64_t)tolerance)
            fail_element(self, one, OUTPUT, element, output, found);
        output = found;
        tolerance = 0;
    }
    if (one->buffers[OUTPUT_FP8].present)
        check_fp8(self, one, image, element, output, tolerance);
}

/* The sums with the residual added, which repeat as the inputs do. */
static uint64_t *residual_period(const rank *self, const call *one)
{
    span input = input_span(self, one, INPUT, 0);
    span residual = input_span(self, one, RESIDUAL_IN, 0);
    uint64_t *period = calloc(VALUES_PERIOD, sizeof *period);

    CHECK(self, period);
    for (size_t i = 0; i < input.count && i < VALUES_PERIOD; i++) {
        const uint64_t terms[] = {
            value_reduced(&input.source, ONEHOP_SUM, one->dtype, input.first + i),
            span_element(one, &residual, i),
        };
        period[i] = number_reduce(one->dtype, ONEHOP_SUM, terms, one->norm.no_residual_in ? 1 : 2);
    }
    return period;
}

static void check_row(const rank *self, const call *one, const char *image, size_t start,
                      const uint64_t *period)
{
    size_t hidden_size = one->norm.hidden_size;
    span weights = input_span(self, one, WEIGHT, 0);
    double squares = 0;

    for (size_t at = start; at < start + hidden_size; at++) {
        uint64_t sum = period[at % VALUES_PERIOD];
        double value = number_value(one->dtype, sum);
        squares += value * value;
        if (one->buffers[RESIDUAL_OUT].present &&
            !number_same(one->dtype, sum, found_at(one, image, RESIDUAL_OUT, at)))
            fail_element(self, one, RESIDUAL_OUT, at, sum, found_at(one, image, RESIDUAL_OUT, at));
    }
    double root = sqrt(squares / (double)hidden_size + one->norm.epsilon);
    for (size_t column = 0; column < hidden_size; column++) {
        double value = number_value(one->dtype, period[(start + column) % VALUES_PERIOD]);
        double weight = number_value(one->dtype, span_element(one, &weights, column));
        check_normalised(self, one, image, start + column,
                         value / root * (weight + one->norm.weight_bias));
    }
}

void check_rmsnorm_outputs(const rank *self, const call *one, const char *image)
{
    uint64_t *period = residual_period(self, one);

    for (size_t row = 0; row < one->count; row++)
        check_row(self, one, image, row * one->norm.hidden_size, period);
    free(period);
}
