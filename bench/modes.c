/* Which flags go together, and the defaults that follow from them. */
#include "base/settings.h"
#include "bench/parser.h"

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

static void need_device(struct argp_state *state, bool given, const char *flag,
                        bench_device_kind device)
{
    bench_options *options = ((bench_parser *)state->input)->options;

    if (!given)
        return;
    if (options->device != BENCH_BEST_DEVICE && options->device != device)
        argp_error(state, "%s needs --device %s", flag, device == BENCH_CPU ? "cpu" : "cuda");
    options->device = device;
}

static void settle_single_calls(struct argp_state *state)
{
    bench_parser *self = state->input;
    bench_options *options = self->options;
    const char *other = options->tuning_file ? "--tune"
                        : options->baselines ? "--baselines"
                                             : self->batch_flag;

    if (other)
        argp_error(state, "%s times each call alone and %s times batches: give only one of them",
                   self->single_flag, other);
    if (options->cache && options->in_place)
        argp_error(state, "--cache needs inputs that last, and --in-place overwrites them");
    need_device(state, options->cache, "--cache", BENCH_CPU);
    need_device(state, options->compute, "--compute", BENCH_CPU);
    if (options->device == BENCH_BEST_DEVICE)
        options->device = BENCH_CPU;
    if (!options->collective_count)
        options->collectives[options->collective_count++] = OH_ALL_REDUCE;
    options->single_calls = options->no_nccl = true;
    options->repeats = 1;
}

static void settle_tuning(struct argp_state *state)
{
    bench_options *options = ((bench_parser *)state->input)->options;
    const char *in_use = oh_environment("ONEHOP_TUNING");

    if (options->device == BENCH_CPU)
        argp_error(state, "--tune needs --device cuda: CPU ranks never hand a call to NCCL");
    if (options->collective_count || options->dtype != ONEHOP_BF16 || options->op != ONEHOP_SUM)
        argp_error(state, "--tune measures bf16 sums of all three plain collectives, so it takes "
                          "no collective, --dtype or --op");
    if (options->no_nccl)
        argp_error(state, "--tune measures against NCCL, which --no-nccl leaves out");
    if (!*options->tuning_file)
        options->tuning_file = in_use ? in_use : "onehop-tuning.txt";
    options->device = BENCH_CUDA;
}

void bench_settle_modes(struct argp_state *state)
{
    bench_parser *self = state->input;
    bench_options *options = self->options;

    need_device(state, options->baselines, "--baselines", BENCH_CUDA);
    need_device(state, options->one_process, "--one-process", BENCH_CUDA);
    if (self->single_flag)
        settle_single_calls(state);
    if (options->tuning_file)
        settle_tuning(state);
    if (options->warmups < 0)
        options->warmups = options->single_calls ? 16 : 5;
    if (!options->samples)
        options->samples = options->single_calls ? 1000 : 15;
    if (!options->collective_count)
        for (oh_collective plain = OH_ALL_REDUCE; plain <= OH_REDUCE_SCATTER; plain++)
            options->collectives[options->collective_count++] = plain;
    for (int i = 0; i < options->collective_count; i++)
        if (options->collectives[i] == BENCH_RMSNORM)
            check_rmsnorm(state, options);
    if (options->baselines && (options->dtype != ONEHOP_BF16 || options->op != ONEHOP_SUM))
        argp_error(state, "--baselines needs --dtype bf16 and --op sum");
}
