/* The sizes on the command line: lists, ranges and defaults. */
#include <stdio.h>
#include <string.h>

#include "bench/parser.h"
#include "bench/words.h"

/* Whether it reads as one number with commas between its thousands. */
static bool has_thousands(const char *text)
{
    int end = 0;
    int groups = 0;

    if (sscanf(text, " %*3[0-9]%n", &end) < 0 || !end)
        return false;
    for (text += end; *text == ',' && strspn(text + 1, "0123456789") == 3; text += 4)
        groups++;
    return groups && !text[strspn(text, " \t\r\n")];
}

void bench_add_sizes(struct argp_state *state, const char *text)
{
    bench_parser *self = state->input;
    bench_options *options = self->options;
    char *copy = strdupa(text);
    char *rest = NULL;

    for (char *item = strtok_r(copy, ", \t\r\n", &rest); item;
         item = strtok_r(NULL, ", \t\r\n", &rest)) {
        /* Short lists of tokens, such as 32,128, are too common to refuse. */
        if ((item[0] == '0' && item[1]) || (options->unit == BENCH_ELEMENTS && has_thousands(text)))
            argp_error(state,
                       "%s '%s' could be one number or several: write a number with no separators "
                       "or leading zeros, and a list with spaces",
                       self->list, text);
        if (options->size_count == BENCH_MAX_SIZES)
            argp_error(state, "%s takes at most %d values", self->list, BENCH_MAX_SIZES);
        options->sizes[options->size_count++] =
            bench_number(state, self->list, item, 1, BENCH_MAX_BYTES);
    }
    self->next = BENCH_NEXT_SIZE;
}

void bench_start_list(struct argp_state *state, const char *flag, bench_unit unit, const char *text)
{
    bench_parser *self = state->input;

    if (self->list && self->options->unit != unit)
        argp_error(state, "give sizes one way: --tokens, --elements or a byte range");
    self->list = flag;
    self->options->unit = unit;
    bench_add_sizes(state, text);
}

static void expand_range(struct argp_state *state)
{
    bench_parser *self = state->input;
    bench_options *options = self->options;
    size_t element_bytes = oh_dtype_bytes(options->dtype);
    size_t least = self->min_bytes ? self->min_bytes : 8;
    size_t most = self->max_bytes ? self->max_bytes : 1 << 20;

    if (self->list)
        argp_error(state, "give sizes one way: --tokens, --elements or a byte range");
    if (least > most && self->min_bytes && self->max_bytes)
        argp_error(state, "--min-bytes (%zu) is above --max-bytes (%zu)", least, most);
    if (least > most)
        least = most = self->min_bytes ? least : most;
    options->unit = BENCH_ELEMENTS;
    for (size_t bytes = least; bytes <= most; bytes *= self->factor ? self->factor : 2)
        options->sizes[options->size_count++] = (bytes + element_bytes - 1) / element_bytes;
}

static void expand_element_list(struct argp_state *state)
{
    bench_options *options = ((bench_parser *)state->input)->options;
    size_t most = options->sizes[0];

    if (options->unit != BENCH_ELEMENTS || options->size_count != 1)
        argp_error(state, "--elementlist needs one size to end at: --elements N");
    options->size_count = 0;
    for (size_t elements = 1; elements < most; elements *= 2)
        options->sizes[options->size_count++] = elements;
    options->sizes[options->size_count++] = most;
}

/* 1 KiB to 64 MiB of bf16. Halfway steps put a switch point within a third of its place. */
static void list_tuning_sizes(bench_options *options)
{
    options->unit = BENCH_ELEMENTS;
    for (size_t elements = 512; elements <= 32 << 20; elements *= 2) {
        if (elements > 8 << 10)
            options->sizes[options->size_count++] = elements / 4 * 3;
        options->sizes[options->size_count++] = elements;
    }
}

void bench_settle_sizes(struct argp_state *state)
{
    bench_parser *self = state->input;
    bench_options *options = self->options;

    if (self->min_bytes || self->max_bytes || self->factor)
        expand_range(state);
    else if (!self->list && options->tuning_file)
        list_tuning_sizes(options);
    else if (!self->list && options->single_calls)
        bench_start_list(state, "--elements", BENCH_ELEMENTS, "16384");
    else if (!self->list)
        bench_start_list(state, "--tokens", BENCH_TOKENS, "1 8 32 128");
    if (!options->size_count)
        argp_error(state, "%s has no values", self->list);
    if (self->element_list)
        expand_element_list(state);

    bool tokens = options->unit == BENCH_TOKENS;
    size_t unit_bytes = oh_dtype_bytes(options->dtype) * (tokens ? options->hidden_size : 1);
    for (int i = 0; i < options->size_count; i++)
        if (options->sizes[i] > BENCH_MAX_BYTES / unit_bytes)
            argp_error(state, "%zu %s of %zu bytes are more than 64 GiB, the largest message",
                       options->sizes[i], tokens ? "tokens" : "elements", unit_bytes);
}
