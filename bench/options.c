#include "bench/options.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/parser.h"
#include "bench/words.h"
#include "tools/version.h"

#define MOST_CALLS 10000000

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
    KEY_NO_NCCL,
    KEY_ELEMENT_LIST,
    KEY_NWARMUP,
    KEY_COUNT,
    KEY_CACHE,
    KEY_COMPUTE,
    KEY_OUTFILE,
    KEY_LOCAL_RANK,
    KEY_TUNE,
    KEY_JSON
};

static const struct argp_option flags[] = {
    {"ranks", 'n', "N", 0, "Default: one per GPU, or per core up to 8", 0},
    {"device", KEY_DEVICE, "cpu|cuda", 0, "Default: cuda if there is a GPU", 0},
    {"one-process", KEY_ONE_PROCESS, NULL, 0, "Keep GPU ranks in one process", 0},
    {"dtype", KEY_DTYPE, "TYPE", 0, "bf16 (default), fp16, fp32, fp8e4m3, int32, ...", 0},
    {"op", KEY_OP, "OP", 0, "sum (default), prod, max, min or avg", 0},
    {"in-place", KEY_IN_PLACE, NULL, 0, "The output overwrites the input", 0},
    {"json", KEY_JSON, NULL, 0, "Print JSON in place of the table", 0},
    {NULL, 0, NULL, 0, "Sizes, of the whole message (default: --tokens 1 8 32 128):", 2},
    {"tokens", KEY_TOKENS, "N...", 0, "Rows, padded up to a multiple of the ranks", 0},
    {"hidden-size", KEY_HIDDEN_SIZE, "N", 0, "Elements in a row (default: 7168)", 0},
    {"elements", KEY_ELEMENTS, "N...", 0, "Element counts", 0},
    {"min-bytes", 'b', "BYTES", 0, "Start of a byte range (default: 8)", 0},
    {"max-bytes", 'e', "BYTES", 0, "End of a byte range (default: 1M)", 0},
    {"step-factor", 'f', "N", 0, "Ratio of the sizes in a byte range (default: 2)", 0},
    {NULL, 0, NULL, 0, "Timing batches of calls, on a GPU as graphs beside NCCL's:", 3},
    {"graph-repeats", KEY_REPEATS, "N", 0, "Calls in a batch (default: 20)", 0},
    {"warmup-replays", KEY_WARMUPS, "N", 0, "Batches that are not timed (default: 5)", 0},
    {"samples", KEY_SAMPLES, "N", 0, "Batches that are timed (default: 15)", 0},
    {"baselines", KEY_BASELINES, NULL, 0, "Add two plain all-reduces and an empty kernel", 0},
    {"no-nccl", KEY_NO_NCCL, NULL, 0, "Leave NCCL out", 0},
    {"tune", KEY_TUNE, "FILE", OPTION_ARG_OPTIONAL, "Save switch points for ONEHOP_TUNING", 0},
    /* The closing text lists these. */
    {"elementlist", KEY_ELEMENT_LIST, NULL, OPTION_HIDDEN, NULL, 0},
    {"nwarmup", KEY_NWARMUP, "N", OPTION_HIDDEN, NULL, 0},
    {"count", KEY_COUNT, "N", OPTION_HIDDEN, NULL, 0},
    {"cache", KEY_CACHE, NULL, OPTION_HIDDEN, NULL, 0},
    {"compute", KEY_COMPUTE, NULL, OPTION_HIDDEN, NULL, 0},
    {"outfile", KEY_OUTFILE, "FILE", OPTION_HIDDEN, NULL, 0},
    /* DeepSpeed's launcher adds it to every command. The environment says the same. */
    {"local_rank", KEY_LOCAL_RANK, "N", OPTION_HIDDEN, NULL, 0},
    {0},
};

static void add_collective(struct argp_state *state, const char *text)
{
    bench_options *options = ((bench_parser *)state->input)->options;
    oh_collective collective = bench_collective_named(state, text);

    for (int i = 0; i < options->collective_count; i++)
        if (options->collectives[i] == collective)
            return;
    options->collectives[options->collective_count++] = collective;
}

static const char *file_name(struct argp_state *state, const char *flag, const char *text)
{
    if (!*text || strncmp(text, "--", 2) == 0)
        argp_error(state, "%s takes the name of a file, not '%s'", flag, text);
    return text;
}

static error_t parse_single_calls(int key, char *text, struct argp_state *state)
{
    bench_parser *self = state->input;
    bench_options *options = self->options;

    switch (key) {
    case KEY_ELEMENT_LIST:
        self->single_flag = "--elementlist";
        self->element_list = true;
        return 0;
    case KEY_NWARMUP:
        self->single_flag = "--nwarmup";
        options->warmups = bench_number(state, self->single_flag, text, 0, MOST_CALLS);
        return 0;
    case KEY_COUNT:
        self->single_flag = "--count";
        options->samples = bench_number(state, self->single_flag, text, 1, MOST_CALLS);
        return 0;
    case KEY_CACHE:
        self->single_flag = "--cache";
        options->cache = true;
        return 0;
    case KEY_COMPUTE:
        self->single_flag = "--compute";
        options->compute = true;
        return 0;
    case KEY_OUTFILE:
        self->single_flag = "--outfile";
        options->csv_file = file_name(state, self->single_flag, text);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static error_t parse_batches(int key, char *text, struct argp_state *state)
{
    bench_parser *self = state->input;
    bench_options *options = self->options;

    switch (key) {
    case KEY_REPEATS:
        self->batch_flag = "--graph-repeats";
        options->repeats = bench_number(state, self->batch_flag, text, 1, 500);
        return 0;
    case KEY_WARMUPS:
        self->batch_flag = "--warmup-replays";
        options->warmups = bench_number(state, self->batch_flag, text, 0, 1000);
        return 0;
    case KEY_SAMPLES:
        self->batch_flag = "--samples";
        options->samples = bench_number(state, self->batch_flag, text, 1, 1000);
        return 0;
    case KEY_BASELINES:
        options->baselines = true;
        return 0;
    case KEY_NO_NCCL:
        options->no_nccl = true;
        return 0;
    case KEY_TUNE:
        options->tuning_file = text ? file_name(state, "--tune", text) : "";
        self->next = text ? BENCH_NEXT_COLLECTIVE : BENCH_NEXT_TUNING_FILE;
        return 0;
    default:
        return parse_single_calls(key, text, state);
    }
}

static error_t parse_value(int key, char *text, struct argp_state *state)
{
    bench_parser *self = state->input;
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
    case KEY_LOCAL_RANK:
        return 0;
    default:
        return parse_batches(key, text, state);
    }
}

static error_t parse(int key, char *text, struct argp_state *state)
{
    bench_parser *self = state->input;
    bench_options *options = self->options;
    bench_next_word next = self->next;

    self->next = BENCH_NEXT_COLLECTIVE;
    switch (key) {
    case KEY_TOKENS:
        bench_start_list(state, "--tokens", BENCH_TOKENS, text);
        return 0;
    case KEY_ELEMENTS:
        bench_start_list(state, "--elements", BENCH_ELEMENTS, text);
        return 0;
    case ARGP_KEY_ARG:
        if (next == BENCH_NEXT_SIZE && !isalpha((unsigned char)text[strspn(text, " ")]))
            bench_add_sizes(state, text);
        else if (next == BENCH_NEXT_TUNING_FILE && !bench_is_collective(text))
            options->tuning_file = file_name(state, "--tune", text);
        else
            add_collective(state, text);
        return 0;
    case KEY_ONE_PROCESS:
        options->one_process = true;
        return 0;
    case KEY_IN_PLACE:
        options->in_place = true;
        return 0;
    case KEY_JSON:
        options->json = true;
        return 0;
    case ARGP_KEY_END:
        bench_settle_modes(state);
        bench_settle_sizes(state);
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
        .args_doc = "[COLLECTIVE]...",
        .doc = "Time all-reduce, all-gather, reduce-scatter (these three by default) or "
               "all-reduce-rmsnorm, and check every result.\v"
               "Any of DeepSpeed's options times each call alone: --elementlist (1, 2, 4, ... "
               "up to --elements), --nwarmup=N, --count=N, --cache (reuse the buffers), --compute "
               "(multiply a matrix between calls), --outfile=CSV.\n\n"
               "Examples:\n"
               "  onehop-bench -n 8 --tokens 8 32 128 --hidden-size 7168\n"
               "  mpirun -n 2 onehop-bench --elementlist --outfile out.csv\n"
               "Exit status: 0 if all is right, 1 if not, 2 for a bad command line.",
    };
    bench_parser self = {.options = options};

    *options = (bench_options){.hidden_size = 7168,
                               .dtype = ONEHOP_BF16,
                               .repeats = 20,
                               .warmups = -1,
                               .json_fd = STDOUT_FILENO};
    argp_program_version = "onehop-bench " OH_VERSION_TEXT;
    argp_err_exit_status = 2;
    setenv("ARGP_HELP_FMT", "no-dup-args-note", 0); /* for --help to fit a screen */
    argp_parse(&program, argc, argv, ARGP_IN_ORDER, NULL, &self);
}
