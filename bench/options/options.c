/* Names ignore letter case, spaces, '-' and '_'. A usage error ends the program. */
#include "bench/options/options.h"

#include <argp.h>
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/settings.h"
#include "base/text.h"
#include "tools/version.h"

#define MOST_CALLS 10000000
#define USAGE_ERROR 2

enum {
    KEY_DEVICE = 256,
    KEY_ONE_PROCESS,
    KEY_TOKENS,
    KEY_HIDDEN_SIZE,
    KEY_ELEMENTS,
    KEY_DTYPE,
    KEY_OP,
    KEY_PARTS,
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
    {"parts", KEY_PARTS, "N", 0, "Partial sums on each rank (default: 2)", 0},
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

/* What a word that is no option belongs to. */
typedef enum { NEXT_COLLECTIVE, NEXT_SIZE, NEXT_TUNING_FILE } next_word;

typedef struct {
    bench_options *options;
    int rank;
    char name[32]; /* that messages start with */
    next_word next;
    const char *list; /* "--tokens" or "--elements", once one has been given */
    size_t min_bytes, max_bytes, factor;
    bool element_list;
    /* A flag that was given, for each of the two ways of timing. */
    const char *batch_flag, *single_flag;
} parser;

__attribute__((format(printf, 2, 3), noreturn)) static void refuse(const parser *self,
                                                                   const char *format, ...)
{
    char cause[1024];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "%s: %s\n", self->name, cause);
    exit(USAGE_ERROR);
}

/* Values */

static size_t number(const parser *self, const char *flag, const char *text, size_t least,
                     size_t most)
{
    uint64_t value;

    if (!oh_parse_whole(oh_trim(text), most, &value) || value < least)
        refuse(self, "%s takes a whole number from %zu to %zu, not '%s'", flag, least, most, text);
    return value;
}

static size_t byte_count(const parser *self, const char *flag, const char *text)
{
    size_t bytes = 0;

    if (oh_parse_bytes(flag, text, &bytes))
        refuse(self, "%s", onehop_last_error());
    if (bytes < 1 || bytes > BENCH_MAX_BYTES)
        refuse(self, "%s takes 1 byte to 64 GiB, not '%s'", flag, text);
    return bytes;
}

static int choose(const parser *self, const char *what, const char *text, const char *const *names,
                  int count)
{
    char known[256] = "";

    for (int i = 0; i < count; i++) {
        if (oh_is_one_of(oh_trim(text), names[i]))
            return i;
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%.*s", i ? ", " : "",
                 (int)strcspn(names[i], " "), names[i]);
    }
    refuse(self, "unknown %s '%s'; choose from %s", what, text, known);
}

#define NAME(constant, name, ...) [ONEHOP_##constant] = (name),

static onehop_dtype dtype_named(const parser *self, const char *text)
{
    const char *names[] = {OH_EACH_DTYPE(NAME)};

    names[ONEHOP_BF16] = "bf16 bfloat16";
    names[ONEHOP_F16] = "fp16 float16 half f16";
    names[ONEHOP_F32] = "fp32 float32 float f32";
    names[ONEHOP_F64] = "fp64 float64 double f64";
    return choose(self, "--dtype", text, names, OH_DTYPE_COUNT);
}

static bool is_collective(const char *text)
{
    for (int i = 0; i < BENCH_COLLECTIVES; i++)
        if (oh_is_one_of(oh_trim(text), bench_collectives[i].name))
            return true;
    return false;
}

static void add_collective(const parser *self, const char *text)
{
    bench_options *options = self->options;
    const char *names[BENCH_COLLECTIVES];

    for (int i = 0; i < BENCH_COLLECTIVES; i++)
        names[i] = bench_collectives[i].name;
    const bench_collective *what =
        &bench_collectives[choose(self, "collective", text, names, BENCH_COLLECTIVES)];
    for (int i = 0; i < options->collective_count; i++)
        if (options->collectives[i] == what)
            return;
    options->collectives[options->collective_count++] = what;
}

static const char *file_name(parser *self, const char *flag, const char *text)
{
    if (!*text || strncmp(text, "--", 2) == 0)
        refuse(self, "%s takes the name of a file, not '%s'", flag, text);
    return text;
}

/* Sizes */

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

static void add_sizes(parser *self, const char *text)
{
    bench_options *options = self->options;
    char *copy = strdupa(text);
    char *rest = NULL;

    for (char *item = strtok_r(copy, ", \t\r\n", &rest); item;
         item = strtok_r(NULL, ", \t\r\n", &rest)) {
        /* Short lists of tokens, such as 32,128, are too common to refuse. */
        if ((item[0] == '0' && item[1]) || (options->unit == BENCH_ELEMENTS && has_thousands(text)))
            refuse(self,
                   "%s '%s' could be one number or several: write a number with no separators "
                   "or leading zeros, and a list with spaces",
                   self->list, text);
        if (options->size_count == BENCH_MAX_SIZES)
            refuse(self, "%s takes at most %d values", self->list, BENCH_MAX_SIZES);
        options->sizes[options->size_count++] = number(self, self->list, item, 1, BENCH_MAX_BYTES);
    }
    self->next = NEXT_SIZE;
}

static void start_list(parser *self, const char *flag, bench_unit unit, const char *text)
{

    if (self->list && self->options->unit != unit)
        refuse(self, "give sizes one way: --tokens, --elements or a byte range");
    self->list = flag;
    self->options->unit = unit;
    add_sizes(self, text);
}

static void expand_range(parser *self)
{
    bench_options *options = self->options;
    size_t element_bytes = oh_dtype_bytes(options->dtype);
    size_t least = self->min_bytes ? self->min_bytes : 8;
    size_t most = self->max_bytes ? self->max_bytes : 1 << 20;

    if (self->list)
        refuse(self, "give sizes one way: --tokens, --elements or a byte range");
    if (least > most && self->min_bytes && self->max_bytes)
        refuse(self, "--min-bytes (%zu) is above --max-bytes (%zu)", least, most);
    if (least > most)
        least = most = self->min_bytes ? least : most;
    options->unit = BENCH_ELEMENTS;
    for (size_t bytes = least; bytes <= most; bytes *= self->factor ? self->factor : 2)
        options->sizes[options->size_count++] = (bytes + element_bytes - 1) / element_bytes;
}

static void expand_element_list(parser *self)
{
    bench_options *options = self->options;
    size_t most = options->sizes[0];

    if (options->unit != BENCH_ELEMENTS || options->size_count != 1)
        refuse(self, "--elementlist needs one size to end at: --elements N");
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

static void settle_sizes(parser *self)
{
    bench_options *options = self->options;

    if (self->min_bytes || self->max_bytes || self->factor)
        expand_range(self);
    else if (!self->list && options->tuning_file)
        list_tuning_sizes(options);
    else if (!self->list && options->single_calls)
        start_list(self, "--elements", BENCH_ELEMENTS, "16384");
    else if (!self->list)
        start_list(self, "--tokens", BENCH_TOKENS, "1 8 32 128");
    if (!options->size_count)
        refuse(self, "%s has no values", self->list);
    if (self->element_list)
        expand_element_list(self);

    bool tokens = options->unit == BENCH_TOKENS;
    size_t unit_bytes = oh_dtype_bytes(options->dtype) * (tokens ? options->hidden_size : 1);
    for (int i = 0; i < options->size_count; i++)
        if (options->sizes[i] > BENCH_MAX_BYTES / unit_bytes)
            refuse(self, "%zu %s of %zu bytes are more than 64 GiB, the largest message",
                   options->sizes[i], tokens ? "tokens" : "elements", unit_bytes);
}

/* Which flags go together, and the defaults that follow from them */

static void check_collective(const parser *self, const bench_collective *what)
{
    const bench_options *options = self->options;

    if (options->in_place && !what->in_place)
        refuse(self, "%s has no --in-place form", what->name);
    if (!what->normalises && !what->has_parts)
        return;
    if (!oh_dtype_is(options->dtype, OH_MODEL_FLOAT))
        refuse(self, "%s takes bf16, fp16 or fp32, not %s", what->name,
               oh_dtype_name(options->dtype));
    if (options->op != ONEHOP_SUM)
        refuse(self, "%s always sums; it cannot take --op %s", what->name, oh_op_name(options->op));
    if (what->normalises && options->hidden_size > ONEHOP_MAX_HIDDEN_SIZE)
        refuse(self, "%s takes a --hidden-size up to %d, not %zu", what->name,
               ONEHOP_MAX_HIDDEN_SIZE, options->hidden_size);
}

static bool has_parts(const bench_options *options)
{
    for (int i = 0; i < options->collective_count; i++)
        if (options->collectives[i]->has_parts)
            return true;
    return false;
}

static void need_device(parser *self, bool given, const char *flag, bench_device_kind device)
{
    bench_options *options = self->options;

    if (!given)
        return;
    if (options->device != BENCH_BEST_DEVICE && options->device != device)
        refuse(self, "%s needs --device %s", flag, device == BENCH_CPU ? "cpu" : "cuda");
    options->device = device;
}

static void settle_single_calls(parser *self)
{
    bench_options *options = self->options;
    const char *other = options->tuning_file ? "--tune"
                        : options->baselines ? "--baselines"
                                             : self->batch_flag;

    if (other)
        refuse(self, "%s times each call alone and %s times batches: give only one of them",
               self->single_flag, other);
    if (options->cache && options->in_place)
        refuse(self, "--cache needs inputs that last, and --in-place overwrites them");
    need_device(self, options->cache, "--cache", BENCH_CPU);
    need_device(self, options->compute, "--compute", BENCH_CPU);
    if (options->device == BENCH_BEST_DEVICE)
        options->device = BENCH_CPU;
    if (!options->collective_count)
        options->collectives[options->collective_count++] = &bench_collectives[0];
    options->single_calls = options->no_nccl = true;
    options->repeats = 1;
}

static void settle_tuning(parser *self)
{
    bench_options *options = self->options;
    const char *in_use = oh_environment("ONEHOP_TUNING");

    if (options->device == BENCH_CPU)
        refuse(self, "--tune needs --device cuda: CPU ranks never hand a call to NCCL");
    if (options->collective_count || options->dtype != ONEHOP_BF16 || options->op != ONEHOP_SUM)
        refuse(self, "--tune measures bf16 sums of the three default collectives, so it takes "
                     "no collective, --dtype or --op");
    if (options->no_nccl)
        refuse(self, "--tune measures against NCCL, which --no-nccl leaves out");
    if (!*options->tuning_file)
        options->tuning_file = in_use ? in_use : "onehop-tuning.txt";
    options->device = BENCH_CUDA;
}

static void settle_modes(parser *self)
{
    bench_options *options = self->options;

    need_device(self, options->baselines, "--baselines", BENCH_CUDA);
    need_device(self, options->one_process, "--one-process", BENCH_CUDA);
    if (self->single_flag)
        settle_single_calls(self);
    if (options->tuning_file)
        settle_tuning(self);
    if (options->warmups < 0)
        options->warmups = options->single_calls ? 16 : 5;
    if (!options->samples)
        options->samples = options->single_calls ? 1000 : 15;
    if (!options->collective_count)
        for (int i = 0; i < OH_LIMITS; i++)
            options->collectives[options->collective_count++] = &bench_collectives[i];
    for (int i = 0; i < options->collective_count; i++)
        check_collective(self, options->collectives[i]);
    if (options->parts && !has_parts(options))
        refuse(self, "--parts is for all-reduce-partials");
    options->parts = options->parts ?: 2;
    if (options->baselines && (options->dtype != ONEHOP_BF16 || options->op != ONEHOP_SUM))
        refuse(self, "--baselines needs --dtype bf16 and --op sum");
}

/* Flags */

static error_t parse_single_calls(int key, char *text, parser *self)
{
    bench_options *options = self->options;

    switch (key) {
    case KEY_ELEMENT_LIST:
        self->single_flag = "--elementlist";
        self->element_list = true;
        return 0;
    case KEY_NWARMUP:
        self->single_flag = "--nwarmup";
        options->warmups = number(self, self->single_flag, text, 0, MOST_CALLS);
        return 0;
    case KEY_COUNT:
        self->single_flag = "--count";
        options->samples = number(self, self->single_flag, text, 1, MOST_CALLS);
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
        options->csv_file = file_name(self, self->single_flag, text);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static error_t parse_batches(int key, char *text, parser *self)
{
    bench_options *options = self->options;

    switch (key) {
    case KEY_REPEATS:
        self->batch_flag = "--graph-repeats";
        options->repeats = number(self, self->batch_flag, text, 1, 500);
        return 0;
    case KEY_WARMUPS:
        self->batch_flag = "--warmup-replays";
        options->warmups = number(self, self->batch_flag, text, 0, 1000);
        return 0;
    case KEY_SAMPLES:
        self->batch_flag = "--samples";
        options->samples = number(self, self->batch_flag, text, 1, 1000);
        return 0;
    case KEY_BASELINES:
        options->baselines = true;
        return 0;
    case KEY_NO_NCCL:
        options->no_nccl = true;
        return 0;
    case KEY_TUNE:
        options->tuning_file = text ? file_name(self, "--tune", text) : "";
        self->next = text ? NEXT_COLLECTIVE : NEXT_TUNING_FILE;
        return 0;
    default:
        return parse_single_calls(key, text, self);
    }
}

static error_t parse_value(int key, char *text, parser *self)
{
    bench_options *options = self->options;

    switch (key) {
    case 'n':
        options->ranks = number(self, "--ranks", text, 1, ONEHOP_MAX_RANKS);
        return 0;
    case KEY_DEVICE:
        options->device = choose(self, "--device", text, (const char *[]){"cpu", "cuda"}, 2)
                              ? BENCH_CUDA
                              : BENCH_CPU;
        return 0;
    case KEY_HIDDEN_SIZE:
        options->hidden_size = number(self, "--hidden-size", text, 1, 1 << 30);
        return 0;
    case 'b':
        self->min_bytes = byte_count(self, "--min-bytes", text);
        return 0;
    case 'e':
        self->max_bytes = byte_count(self, "--max-bytes", text);
        return 0;
    case 'f':
        self->factor = number(self, "--step-factor", text, 2, 1024);
        return 0;
    case KEY_DTYPE:
        options->dtype = dtype_named(self, text);
        return 0;
    case KEY_OP:
        options->op = choose(self, "--op", text, (const char *[]){OH_EACH_OP(NAME)}, OH_OP_COUNT);
        return 0;
    case KEY_PARTS:
        options->parts = number(self, "--parts", text, 1, ONEHOP_MAX_PARTS);
        if (options->parts & (options->parts - 1))
            refuse(self, "--parts takes a power of two, not '%s'", text);
        return 0;
    case KEY_LOCAL_RANK:
        return 0;
    default:
        return parse_batches(key, text, self);
    }
}

static error_t parse(int key, char *text, struct argp_state *state)
{
    parser *self = state->input;
    bench_options *options = self->options;
    next_word next = self->next;

    self->next = NEXT_COLLECTIVE;
    switch (key) {
    case ARGP_KEY_INIT:
        /* Rank 0 alone prints help, and the hint to ask for it. */
        if (self->rank) {
            state->out_stream = fopen("/dev/null", "we") ?: stdout;
            state->err_stream = NULL;
        }
        return 0;
    case ARGP_KEY_FINI:
        if (state->out_stream != stdout)
            fclose(state->out_stream);
        return 0;
    case KEY_TOKENS:
        start_list(self, "--tokens", BENCH_TOKENS, text);
        return 0;
    case KEY_ELEMENTS:
        start_list(self, "--elements", BENCH_ELEMENTS, text);
        return 0;
    case ARGP_KEY_ARG:
        if (next == NEXT_SIZE && !isalpha((unsigned char)text[strspn(text, " ")]))
            add_sizes(self, text);
        else if (next == NEXT_TUNING_FILE && !is_collective(text))
            options->tuning_file = file_name(self, "--tune", text);
        else
            add_collective(self, text);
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
        settle_modes(self);
        settle_sizes(self);
        return 0;
    default:
        return parse_value(key, text, self);
    }
}

void bench_parse_options(int rank, int argc, char **argv, bench_options *options)
{
    static const struct argp program = {
        .options = flags,
        .parser = parse,
        .args_doc = "[COLLECTIVE]...",
        .doc = "Time and check all-reduce, all-gather and reduce-scatter (the default), broadcast, "
               "all-to-all, all-gather-v, reduce-scatter-v, all-gather-many, all-reduce-rmsnorm or "
               "all-reduce-partials.\v"
               "DeepSpeed's options time each call alone: --elementlist (1, 2, 4, ... up to "
               "--elements), --nwarmup=N, --count=N, --cache, --compute, --outfile=CSV.\n\n"
               "Examples:\n"
               "  onehop-bench -n 8 --tokens 8 32 128 --hidden-size 7168\n"
               "Exit status: 0 if all is right, 1 if not, 2 for a bad command line.",
    };
    parser self = {options, rank, .name = "onehop-bench"};
    char *path = argv[0];

    *options = (bench_options){.hidden_size = 7168,
                               .dtype = ONEHOP_BF16,
                               .repeats = 20,
                               .warmups = -1,
                               .json_fd = STDOUT_FILENO};
    argp_program_version = "onehop-bench " OH_VERSION_TEXT;
    argp_err_exit_status = USAGE_ERROR;
    setenv("ARGP_HELP_FMT", "no-dup-args-note", 0); /* for --help to fit a screen */
    if (rank)
        snprintf(self.name, sizeof self.name, "onehop-bench: rank %d", rank);
    argv[0] = self.name; /* for getopt's messages */
    if (argp_parse(&program, argc, argv, ARGP_IN_ORDER, NULL, &self))
        exit(USAGE_ERROR);
    argv[0] = path;
}
