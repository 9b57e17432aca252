#include "bench/options.h"

#include <argp.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "bench/words.h"
#include "tools/version.h"

enum {
    KEY_DEVICE = 256,
    KEY_ONE_PROCESS,
    KEY_TOKENS,
    KEY_HIDDEN_SIZE,
    KEY_ELEMENTS,
    KEY_DTYPE,
    KEY_OP,
    KEY_IN_PLACE,
    KEY_REPEATS,
    KEY_WARMUPS,
    KEY_SAMPLES,
    KEY_BASELINES,
    KEY_JSON
};

static const struct argp_option flags[] = {
    {NULL, 0, NULL, 0, "Where:", 1},
    {"ranks", 'n', "N", 0, "Ranks to start (default: one per GPU, or per core up to 8)", 0},
    {"device", KEY_DEVICE, "cpu|cuda", 0, "Default: cuda if there is a GPU", 0},
    {"one-process", KEY_ONE_PROCESS, NULL, 0, "Keep GPU ranks in one process", 0},
    {NULL, 0, NULL, 0, "Sizes, of the whole message (default: --tokens 1 8 32 128):", 2},
    {"tokens", KEY_TOKENS, "N...", 0, "Rows, padded up to a multiple of the ranks", 0},
    {"hidden-size", KEY_HIDDEN_SIZE, "N", 0, "Elements in a row (default: 7168)", 0},
    {"elements", KEY_ELEMENTS, "N...", 0, "Element counts", 0},
    {"min-bytes", 'b', "BYTES", 0, "Start of a byte range (default: 8)", 0},
    {"max-bytes", 'e', "BYTES", 0, "End of a byte range (default: 1M)", 0},
    {"step-factor", 'f', "N", 0, "Ratio of the sizes in a byte range (default: 2)", 0},
    {NULL, 0, NULL, 0, "The call:", 3},
    {"dtype", KEY_DTYPE, "TYPE", 0,
     "bf16 (default), fp16, fp32, fp64, fp8e4m3, fp8e5m2, int8, uint8, int32, uint32, int64 or "
     "uint64",
     0},
    {"op", KEY_OP, "OP", 0, "sum (default), prod, max, min or avg", 0},
    {"in-place", KEY_IN_PLACE, NULL, 0, "The output overwrites the input", 0},
    {NULL, 0, NULL, 0, "Timing and output:", 4},
    {"graph-repeats", KEY_REPEATS, "N", 0, "Calls in a graph, or a CPU sample (default: 20)", 0},
    {"warmup-replays", KEY_WARMUPS, "N", 0, "Replays that are not timed (default: 5)", 0},
    {"samples", KEY_SAMPLES, "N", 0, "Replays that are timed (default: 15)", 0},
    {"baselines", KEY_BASELINES, NULL, 0, "Also time two plain GPU all-reduces and an empty kernel",
     0},
    {"json", KEY_JSON, NULL, 0, "Print JSON in place of the table", 0},
    {0},
};

typedef struct {
    bench_options *options;
    const char *list; /* "--tokens" or "--elements", once one has been given */
    bool list_open;   /* nothing but its values has come since */
    size_t min_bytes, max_bytes, factor;
} parser;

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

static void add_sizes(struct argp_state *state, const char *text)
{
    parser *self = state->input;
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
    self->list_open = true;
}

static void start_list(struct argp_state *state, const char *flag, bench_unit unit, char *text)
{
    parser *self = state->input;

    if (self->list && self->options->unit != unit)
        argp_error(state, "give sizes one way: --tokens, --elements or a byte range");
    self->list = flag;
    self->options->unit = unit;
    add_sizes(state, text);
}

static void add_collective(struct argp_state *state, const char *text)
{
    bench_options *options = ((parser *)state->input)->options;
    oh_collective collective = bench_collective_named(state, text);

    for (int i = 0; i < options->collective_count; i++)
        if (options->collectives[i] == collective)
            return;
    options->collectives[options->collective_count++] = collective;
}

static void expand_range(struct argp_state *state)
{
    parser *self = state->input;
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

static void settle_sizes(struct argp_state *state)
{
    parser *self = state->input;
    bench_options *options = self->options;

    if (self->min_bytes || self->max_bytes || self->factor)
        expand_range(state);
    else if (!self->list)
        start_list(state, "--tokens", BENCH_TOKENS, "1 8 32 128");
    if (!options->size_count)
        argp_error(state, "%s has no values", self->list);

    bool tokens = options->unit == BENCH_TOKENS;
    size_t unit_bytes = oh_dtype_bytes(options->dtype) * (tokens ? options->hidden_size : 1);
    for (int i = 0; i < options->size_count; i++)
        if (options->sizes[i] > BENCH_MAX_BYTES / unit_bytes)
            argp_error(state, "%zu %s of %zu bytes are more than 64 GiB, the largest message",
                       options->sizes[i], tokens ? "tokens" : "elements", unit_bytes);
}

static void check_rmsnorm(struct argp_state *state, const bench_options *options)
{
    onehop_dtype dtype = options->dtype;

    if (dtype != ONEHOP_BF16 && dtype != ONEHOP_F16 && dtype != ONEHOP_F32)
        argp_error(state, "all-reduce-rmsnorm takes bf16, fp16 or fp32, not %s",
                   oh_dtype_name(dtype));
    if (options->op != ONEHOP_SUM)
        argp_error(state, "all-reduce-rmsnorm always sums; it cannot take --op %s",
                   oh_op_name(options->op));
    if (options->hidden_size > ONEHOP_MAX_HIDDEN_SIZE)
        argp_error(state, "all-reduce-rmsnorm takes a --hidden-size up to %d, not %zu",
                   ONEHOP_MAX_HIDDEN_SIZE, options->hidden_size);
}

static void finish(struct argp_state *state)
{
    bench_options *options = ((parser *)state->input)->options;

    settle_sizes(state);
    if (!options->collective_count)
        for (oh_collective plain = OH_ALL_REDUCE; plain <= OH_REDUCE_SCATTER; plain++)
            options->collectives[options->collective_count++] = plain;
    for (int i = 0; i < options->collective_count; i++)
        if (options->collectives[i] == OH_RMSNORM)
            check_rmsnorm(state, options);
    if (options->baselines && (options->dtype != ONEHOP_BF16 || options->op != ONEHOP_SUM))
        argp_error(state, "--baselines needs --dtype bf16 and --op sum");
    if (options->baselines || options->one_process) {
        if (options->device == BENCH_CPU)
            argp_error(state, "%s needs --device cuda",
                       options->baselines ? "--baselines" : "--one-process");
        options->device = BENCH_CUDA;
    }
}

static error_t parse_value(int key, char *text, struct argp_state *state)
{
    parser *self = state->input;
    bench_options *options = self->options;

    switch (key) {
    case 'n':
        options->ranks = bench_number(state, "--ranks", text, 1, ONEHOP_MAX_RANKS);
        return 0;
    case KEY_DEVICE:
        options->device = bench_device_named(state, text);
        return 0;
    case KEY_HIDDEN_SIZE:
        options->hidden_size = bench_number(state, "--hidden-size", text, 1, 1 << 30);
        return 0;
    case 'b':
        self->min_bytes = bench_bytes(state, "--min-bytes", text);
        return 0;
    case 'e':
        self->max_bytes = bench_bytes(state, "--max-bytes", text);
        return 0;
    case 'f':
        self->factor = bench_number(state, "--step-factor", text, 2, 1024);
        return 0;
    case KEY_DTYPE:
        options->dtype = bench_dtype_named(state, text);
        return 0;
    case KEY_OP:
        options->op = bench_op_named(state, text);
        return 0;
    case KEY_REPEATS:
        options->repeats = bench_number(state, "--graph-repeats", text, 1, 500);
        return 0;
    case KEY_WARMUPS:
        options->warmups = bench_number(state, "--warmup-replays", text, 0, 1000);
        return 0;
    case KEY_SAMPLES:
        options->samples = bench_number(state, "--samples", text, 1, BENCH_MAX_SAMPLES);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static error_t parse(int key, char *text, struct argp_state *state)
{
    parser *self = state->input;
    bench_options *options = self->options;
    bool list_open = self->list_open;

    self->list_open = false;
    switch (key) {
    case KEY_TOKENS:
        start_list(state, "--tokens", BENCH_TOKENS, text);
        return 0;
    case KEY_ELEMENTS:
        start_list(state, "--elements", BENCH_ELEMENTS, text);
        return 0;
    case ARGP_KEY_ARG:
        if (list_open && !isalpha((unsigned char)text[strspn(text, " ")]))
            add_sizes(state, text);
        else
            add_collective(state, text);
        return 0;
    case KEY_ONE_PROCESS:
        options->one_process = true;
        return 0;
    case KEY_IN_PLACE:
        options->in_place = true;
        return 0;
    case KEY_BASELINES:
        options->baselines = true;
        return 0;
    case KEY_JSON:
        options->json = true;
        return 0;
    case ARGP_KEY_END:
        finish(state);
        return 0;
    default:
        return parse_value(key, text, state);
    }
}

void bench_parse_options(int argc, char **argv, bench_options *options)
{
    static const struct argp program = {
        .options = flags,
        .parser = parse,
        .args_doc = "[all-reduce|all-gather|reduce-scatter|all-reduce-rmsnorm]...",
        .doc =
            "Time onehop's collectives (by default the first three) and check every result.\v"
            "Under a launcher, the ranks are the launcher's. The exit status is 0 if all results "
            "were right, 1 after a wrong result or a failure, and 2 for a bad command line.",
    };
    parser self = {.options = options};

    *options = (bench_options){
        .hidden_size = 7168, .dtype = ONEHOP_BF16, .repeats = 20, .warmups = 5, .samples = 15};
    argp_program_version = "onehop-bench " OH_VERSION_TEXT;
    argp_err_exit_status = 2;
    argp_parse(&program, argc, argv, ARGP_IN_ORDER, NULL, &self);
}
