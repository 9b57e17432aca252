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
#define FIRST_KEY 256 /* of the flags that have no letter */

/* What a word that is no option belongs to. */
typedef enum { NEXT_COLLECTIVE, NEXT_SIZE, NEXT_TUNING_FILE } next_word;

typedef struct {
    bench_options options;
    int rank;
    char name[32]; /* that messages start with */
    next_word next;
    const char *list; /* "--tokens" or "--elements", once one has been given */
    size_t min_bytes, max_bytes;
    int factor;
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

static int choose(const parser *self, const char *what, const char *text, const char *const *names,
                  int count)
{
    char known[512] = "";

    for (int i = 0; i < count; i++) {
        if (oh_is_one_of(oh_trim(text), names[i]))
            return i;
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%.*s", i ? ", " : "",
                 (int)strcspn(names[i], " "), names[i]);
    }
    refuse(self, "unknown %s '%s'; choose from %s", what, text, known);
}

static bool is_collective(const char *text)
{
    for (int i = 0; i < BENCH_COLLECTIVES; i++)
        if (oh_is_one_of(oh_trim(text), bench_collectives[i].name))
            return true;
    return false;
}

static void add_collective(parser *self, const char *text)
{
    bench_options *options = &self->options;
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
    if (!*text || strncmp(text, "--", 2) == 0 || (!strcmp(text, "-") && !strcmp(flag, "--tune")))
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
    bench_options *options = &self->options;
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

    if (self->list && self->options.unit != unit)
        refuse(self, "give sizes one way: --tokens, --elements or a byte range");
    self->list = flag;
    self->options.unit = unit;
    add_sizes(self, text);
}

static void expand_range(parser *self)
{
    bench_options *options = &self->options;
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
    bench_options *options = &self->options;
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
    bench_options *options = &self->options;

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
    const bench_options *options = &self->options;

    if (options->in_place && !what->in_place)
        refuse(self, "%s has no --in-place form", what->name);
    if (!bench_fuses_rows(what) && !what->has_parts)
        return;
    if (!oh_dtype_is(options->dtype, OH_MODEL_FLOAT))
        refuse(self, "%s takes bf16, fp16 or fp32, not %s", what->name,
               oh_dtype_name(options->dtype));
    if (options->op != ONEHOP_SUM)
        refuse(self, "%s always sums; it cannot take --op %s", what->name, oh_op_name(options->op));
    if (bench_fuses_rows(what) && options->hidden_size > ONEHOP_MAX_HIDDEN_SIZE)
        refuse(self, "%s takes a --hidden-size up to %d, not %d", what->name,
               ONEHOP_MAX_HIDDEN_SIZE, options->hidden_size);
    if (what->normalises && onehop_scales_bytes(options->format, ONEHOP_LAYOUT_LINEAR, 1,
                                                options->hidden_size, &(size_t){0}))
        refuse(self, "%s", onehop_last_error());
}

static void need_device(parser *self, bool given, const char *flag, bench_device_kind device)
{
    bench_options *options = &self->options;

    if (!given)
        return;
    if (options->device != BENCH_BEST_DEVICE && options->device != device)
        refuse(self, "%s needs --device %s", flag, device == BENCH_CPU ? "cpu" : "cuda");
    options->device = device;
}

static void settle_single_calls(parser *self)
{
    bench_options *options = &self->options;

    if (self->batch_flag)
        refuse(self, "%s times each call alone and %s times batches: give only one of them",
               self->single_flag, self->batch_flag);
    if (options->cache && options->in_place)
        refuse(self, "--cache needs inputs that last, and --in-place overwrites them");
    if (options->json && bench_prints_csv(options))
        refuse(self, "--json and --outfile - both want the standard output");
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
    bench_options *options = &self->options;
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
    bench_options *options = &self->options;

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
    bool has_parts = false;
    bool normalises = false;
    for (int i = 0; i < options->collective_count; i++) {
        check_collective(self, options->collectives[i]);
        has_parts |= options->collectives[i]->has_parts;
        normalises |= options->collectives[i]->normalises;
    }
    if (options->quantises && (!normalises || options->in_place))
        refuse(self, "--format is for the collectives with RMSNorm, and not --in-place");
    if (options->parts && !has_parts)
        refuse(self, "--parts is for all-reduce-partials");
    options->parts = options->parts ?: 2;
    if (options->parts & (options->parts - 1))
        refuse(self, "--parts takes a power of two, not %d", options->parts);
    if (options->baselines && (options->dtype != ONEHOP_BF16 || options->op != ONEHOP_SUM))
        refuse(self, "--baselines needs --dtype bf16 and --op sum");
}

/* Flags */

typedef enum { ANY_TIMING, IN_BATCHES, EACH_ALONE } timing;

typedef struct flag flag;
struct flag {
    const char *name;
    char letter;
    const char *argument;
    const char *help; /* NULL hides the flag; with no name, it is a heading */
    void (*take)(parser *self, const flag *given, const char *text);
    timing timing;
    size_t field; /* its offset in the parser */
    int least, most;
};

#define FIELD(type) (*(type *)((char *)self + given->field))
#define NAME(constant, name, ...) [ONEHOP_##constant] = (name),

static void take_switch(parser *self, const flag *given, const char *text)
{
    (void)text;
    FIELD(bool) = true;
}

static void take_number(parser *self, const flag *given, const char *text)
{
    FIELD(int) = (int)number(self, given->name, text, given->least, given->most);
}

static void take_bytes(parser *self, const flag *given, const char *text)
{
    if (oh_parse_bytes(given->name, text, &FIELD(size_t)))
        refuse(self, "%s", onehop_last_error());
    if (FIELD(size_t) < 1 || FIELD(size_t) > BENCH_MAX_BYTES)
        refuse(self, "%s takes 1 byte to 64 GiB, not '%s'", given->name, text);
}

/* --tune's file may be the next word, or none. */
static void take_file(parser *self, const flag *given, const char *text)
{
    FIELD(const char *) = text ? file_name(self, given->name, text) : "";
    if (!text)
        self->next = NEXT_TUNING_FILE;
}

static void take_sizes(parser *self, const flag *given, const char *text)
{
    start_list(self, given->name, strcmp(given->name, "--tokens") ? BENCH_ELEMENTS : BENCH_TOKENS,
               text);
}

static void take_device(parser *self, const flag *given, const char *text)
{
    const char *names[] = {"cpu", "cuda"};

    self->options.device = choose(self, given->name, text, names, 2) ? BENCH_CUDA : BENCH_CPU;
}

static void take_dtype(parser *self, const flag *given, const char *text)
{
    const char *names[] = {OH_EACH_DTYPE(NAME)};

    names[ONEHOP_BF16] = "bf16 bfloat16";
    names[ONEHOP_F16] = "fp16 float16 half f16";
    names[ONEHOP_F32] = "fp32 float32 float f32";
    names[ONEHOP_F64] = "fp64 float64 double f64";
    names[ONEHOP_F8E4M3] = "fp8e4m3 float8_e4m3fn";
    names[ONEHOP_F8E5M2] = "fp8e5m2 float8_e5m2";
    self->options.dtype = choose(self, given->name, text, names, OH_DTYPE_COUNT);
}

static void take_op(parser *self, const flag *given, const char *text)
{
    const char *names[] = {OH_EACH_OP(NAME)};

    self->options.op = choose(self, given->name, text, names, OH_OP_COUNT);
}

static void take_format(parser *self, const flag *given, const char *text)
{
    const char *names[] = {OH_EACH_FORMAT(NAME)};

    self->options.format = choose(self, given->name, text, names, OH_FORMAT_COUNT);
    self->options.quantises = true;
}

#define SETS(how, member) take_##how, .field = offsetof(parser, member)
#define NUMBER(member, from, to) SETS(number, member), .least = (from), .most = (to)

static const flag flags[] = {
    {"--ranks", 'n', "N", "Default: one per GPU, or per core up to 8",
     NUMBER(options.ranks, 1, ONEHOP_MAX_RANKS)},
    {"--device", 0, "cpu|cuda", "Default: cuda if there is a GPU", .take = take_device},
    {"--one-process", 0, NULL, "Keep GPU ranks in one process", SETS(switch, options.one_process)},
    {"--dtype", 0, "TYPE", "bf16 (default), fp16, fp32, fp8e4m3, int32, ...", .take = take_dtype},
    {"--op", 0, "OP", "sum (default), prod, max, min or avg", .take = take_op},
    {"--parts", 0, "N", "Partial sums on each rank (default: 2)",
     NUMBER(options.parts, 1, ONEHOP_MAX_PARTS)},
    {"--format", 0, "FORMAT", "Quantise RMSNorm's rows: fp8_token, nvfp4, ...",
     .take = take_format},
    {"--in-place", 0, NULL, "The output overwrites the input", SETS(switch, options.in_place)},
    {"--json", 0, NULL, "Print JSON in place of the table", SETS(switch, options.json)},
    {.help = "Sizes, of the whole message (default: --tokens 1 8 32 128):"},
    {"--tokens", 0, "N...", "Rows; sharded calls round up to the ranks", .take = take_sizes},
    {"--hidden-size", 0, "N", "Elements in a row (default: 7168)",
     NUMBER(options.hidden_size, 1, 1 << 30)},
    {"--elements", 0, "N...", "Element counts", .take = take_sizes},
    {"--min-bytes", 'b', "BYTES", "Start of a byte range (default: 8)", SETS(bytes, min_bytes)},
    {"--max-bytes", 'e', "BYTES", "End of a byte range (default: 1M)", SETS(bytes, max_bytes)},
    {"--step-factor", 'f', "N", "Ratio of the sizes in a byte range (default: 2)",
     NUMBER(factor, 2, 1024)},
    {.help = "Timing batches of calls, on a GPU as graphs beside NCCL's:"},
    {"--graph-repeats", 0, "N", "Calls in a batch (default: 20)", NUMBER(options.repeats, 1, 500),
     .timing = IN_BATCHES},
    {"--warmup-replays", 0, "N", "Batches that are not timed (default: 5)",
     NUMBER(options.warmups, 0, 1000), .timing = IN_BATCHES},
    {"--samples", 0, "N", "Batches that are timed (default: 15)", NUMBER(options.samples, 1, 1000),
     .timing = IN_BATCHES},
    {"--baselines", 0, NULL, "Add two plain all-reduces and an empty kernel",
     SETS(switch, options.baselines), .timing = IN_BATCHES},
    {"--no-nccl", 0, NULL, "Leave NCCL out", SETS(switch, options.no_nccl)},
    {"--tune", 0, "FILE", "Save switch points for ONEHOP_TUNING", SETS(file, options.tuning_file),
     .timing = IN_BATCHES},
    /* The closing text lists these. */
    {"--elementlist", 0, NULL, NULL, SETS(switch, element_list), .timing = EACH_ALONE},
    {"--nwarmup", 0, "N", NULL, NUMBER(options.warmups, 0, MOST_CALLS), .timing = EACH_ALONE},
    {"--count", 0, "N", NULL, NUMBER(options.samples, 1, MOST_CALLS), .timing = EACH_ALONE},
    {"--cache", 0, NULL, NULL, SETS(switch, options.cache), .timing = EACH_ALONE},
    {"--compute", 0, NULL, NULL, SETS(switch, options.compute), .timing = EACH_ALONE},
    {"--outfile", 0, "FILE", NULL, SETS(file, options.csv_file), .timing = EACH_ALONE},
    /* DeepSpeed's launcher adds it to every command. The environment says the same. */
    {"--local_rank", .argument = "N"},
};

#define FLAGS ((int)(sizeof flags / sizeof *flags))

static struct argp_option for_argp(int index)
{
    const flag *one = &flags[index];
    const bool is_optional = one->field == offsetof(parser, options.tuning_file);

    if (!one->name)
        return (struct argp_option){.doc = one->help};
    return (struct argp_option){
        one->name + strlen("--"), one->letter ?: FIRST_KEY + index, one->argument,
        (one->help ? 0 : OPTION_HIDDEN) | (is_optional ? OPTION_ARG_OPTIONAL : 0),
        .doc = one->help};
}

static error_t parse(int key, char *text, struct argp_state *state)
{
    parser *self = state->input;
    const next_word next = self->next;

    self->next = NEXT_COLLECTIVE;
    for (const flag *given = flags; given < flags + FLAGS; given++) {
        if (!given->name || key != for_argp((int)(given - flags)).key)
            continue;
        if (given->timing)
            *(given->timing == IN_BATCHES ? &self->batch_flag : &self->single_flag) = given->name;
        if (given->take)
            given->take(self, given, text);
        return 0;
    }
    /* Rank 0 alone prints help, and the hint to ask for it. */
    if (key == ARGP_KEY_INIT && self->rank) {
        state->out_stream = fopen("/dev/null", "we") ?: stdout;
        state->err_stream = NULL;
    }
    if (key == ARGP_KEY_FINI && state->out_stream != stdout)
        fclose(state->out_stream);
    if (key != ARGP_KEY_ARG)
        return ARGP_ERR_UNKNOWN;
    if (next == NEXT_SIZE && !isalpha((unsigned char)text[strspn(text, " ")]))
        add_sizes(self, text);
    else if (next == NEXT_TUNING_FILE && !is_collective(text))
        self->options.tuning_file = file_name(self, "--tune", text);
    else
        add_collective(self, text);
    return 0;
}

void bench_parse_options(int rank, int argc, char **argv, bench_options *options)
{
    struct argp_option table[FLAGS + 1] = {0};
    const struct argp program = {
        .options = table,
        .parser = parse,
        .args_doc = "[COLLECTIVE]...",
        .doc = "Time and check all-reduce, all-gather and reduce-scatter (the default), broadcast, "
               "all-to-all, all-gather-{v,many}, reduce-scatter-{v,rmsnorm}, "
               "all-reduce-{rmsnorm,partials,experts} or experts-rmsnorm.\v"
               "DeepSpeed's options time each call alone: --elementlist (1, 2, 4, ... up to "
               "--elements), --nwarmup=N, --count=N, --cache, --compute, --outfile=CSV|-.\n"
               "Examples:\n"
               "  onehop-bench -n 8 --tokens 8 32 128 --hidden-size 7168\n"
               "Exit status: 0 if all is right, 1 if not, 2 for a bad command line.",
    };
    parser self = {.options = {.hidden_size = 7168,
                               .dtype = ONEHOP_BF16,
                               .repeats = 20,
                               .warmups = -1,
                               .json_fd = STDOUT_FILENO},
                   .rank = rank,
                   .name = "onehop-bench"};
    char *path = argv[0];

    for (int i = 0; i < FLAGS; i++)
        table[i] = for_argp(i);
    argp_program_version = "onehop-bench " OH_VERSION_TEXT;
    argp_err_exit_status = USAGE_ERROR;
    setenv("ARGP_HELP_FMT", "no-dup-args-note", 0); /* for --help to fit a screen */
    if (rank)
        snprintf(self.name, sizeof self.name, "onehop-bench: rank %d", rank);
    argv[0] = self.name; /* for getopt's messages */
    if (argp_parse(&program, argc, argv, ARGP_IN_ORDER, NULL, &self))
        exit(USAGE_ERROR);
    argv[0] = path;
    settle_modes(&self);
    settle_sizes(&self);
    *options = self.options;
}
