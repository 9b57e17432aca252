/* Bad input: a clear error, the output untouched, and the communicator still usable. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "test/conformance/suite.h"

#define REFUSED(expression, ...) CHECK_STATUS(self, expression, ONEHOP_ERR_ARGUMENT, __VA_ARGS__)

/* Only rank 0 errs, so a refused call that reached its peers would put it out of step. */
static void refuse_then_run(rank *self, call one, void (*err)(const rank *, const call *))
{
    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    if (self->number == 0)
        err(self, &one);
    call_check_untouched(self, &one);
    calls_submit(self, &one, 1);
    calls_check(self, &one, 1);
}

static void make_bad_plain_calls(const rank *self, const call *one)
{
    char *in = call_buffer(one, INPUT);
    char *out = call_buffer(one, OUTPUT);
    onehop_comm *comm = self->comm;
    void *stream = self->stream;
    const onehop_dtype f32 = ONEHOP_F32;
    const onehop_op sum = ONEHOP_SUM;

    REFUSED(onehop_all_reduce(NULL, out, 4, f32, sum, comm, stream), "send", "null");
    REFUSED(onehop_all_gather(in, NULL, 4, f32, comm, stream), "recv", "null");
    REFUSED(onehop_reduce_scatter(NULL, NULL, 4, f32, sum, comm, stream), "null");
    REFUSED(onehop_all_reduce(in, out, 4, f32, sum, NULL, stream), "communicator");

    REFUSED(onehop_all_reduce(out + 4, out, 4, f32, sum, comm, stream), "overlap");
    REFUSED(onehop_all_reduce(out, out + 15, 4, f32, sum, comm, stream), "overlap");
    REFUSED(onehop_all_gather(out + 1, out, 4, f32, comm, stream), "overlap");
    REFUSED(onehop_reduce_scatter(out, out + 1, 4, f32, sum, comm, stream), "overlap");
    if (self->world_size > 1) {
        /* In place, but as rank 1 would be. */
        REFUSED(onehop_all_gather(out + 16, out, 4, f32, comm, stream), "overlap");
        REFUSED(onehop_reduce_scatter(out, out + 16, 4, f32, sum, comm, stream), "overlap");
        REFUSED(onehop_all_gather(in, out, SIZE_MAX / 2 + 1, ONEHOP_U8, comm, stream), "overflow");
    }

    REFUSED(onehop_all_reduce(in, out, 4, (onehop_dtype)12, sum, comm, stream), "type 12");
    REFUSED(onehop_all_gather(in, out, 0, (onehop_dtype)-1, comm, stream), "type -1");
    REFUSED(onehop_reduce_scatter(in, out, 4, f32, (onehop_op)5, comm, stream), "operation 5");
    REFUSED(onehop_all_reduce(in, out, SIZE_MAX / 4 + 2, f32, sum, comm, stream), "overflow");
    REFUSED(onehop_reduce_scatter(in, out, SIZE_MAX, ONEHOP_U8, sum, comm, stream), "overflow");
    if (!self->cuda)
        REFUSED(onehop_all_reduce(in, out, 4, f32, sum, comm, in), "stream");
}

static void bad_calls_are_refused_and_change_nothing(rank *self)
{
    refuse_then_run(self, (call){ALL_REDUCE, 512, ONEHOP_F32}, make_bad_plain_calls);
}

#define NORM_REFUSED(change, status, ...)                                                          \
    do {                                                                                           \
        onehop_rmsnorm norm = call_rmsnorm(one);                                                   \
        change;                                                                                    \
        CHECK_STATUS(self, onehop_all_reduce_rmsnorm(&norm, self->comm, self->stream), status,     \
                     __VA_ARGS__);                                                                 \
    } while (0)

static void make_bad_norms(const rank *self, const call *one)
{
    const onehop_status bad = ONEHOP_ERR_ARGUMENT;

    REFUSED(onehop_all_reduce_rmsnorm(NULL, self->comm, self->stream), "null");
    NORM_REFUSED(norm.size = 0, bad, "ONEHOP_RMSNORM_INIT");
    NORM_REFUSED(norm.hidden_size = 0, bad, "hidden size");
    NORM_REFUSED(norm.hidden_size = ONEHOP_MAX_HIDDEN_SIZE + 1, bad, "16385");
    NORM_REFUSED(norm.hidden_size += (size_t)1 << 32, bad, "hidden size");
    NORM_REFUSED(norm.rows = SIZE_MAX / 64, bad, "overflow");
    NORM_REFUSED(norm.dtype = ONEHOP_I32, ONEHOP_ERR_UNSUPPORTED, "int32");
    NORM_REFUSED(norm.fp8_dtype = ONEHOP_F16, bad, "fp8_dtype");
    NORM_REFUSED(norm.epsilon = -1, bad, "epsilon");
    NORM_REFUSED(norm.epsilon = NAN, bad, "epsilon");
    NORM_REFUSED(norm.weight_bias = INFINITY, bad, "weight_bias");
    NORM_REFUSED(norm.input = NULL, bad, "input", "null");
    NORM_REFUSED(norm.weight = NULL, bad, "weight", "null");
    NORM_REFUSED(norm.fp8_scale = NULL, bad, "fp8_scale", "null");
    NORM_REFUSED(norm.output = norm.output_fp8 = NULL, bad, "output", "null");
    NORM_REFUSED(norm.output = norm.residual_out, bad, "output", "residual_out", "overlap");
    NORM_REFUSED(norm.output = (char *)norm.input + 2, bad, "input", "overlap");
    NORM_REFUSED(norm.output_fp8 = (void *)norm.input, bad, "output_fp8", "overlap");
    NORM_REFUSED(norm.weight = norm.output, bad, "weight", "overlap");
}

static void bad_norms_are_refused_and_change_nothing(rank *self)
{
    call one = {RMSNORM, 2, ONEHOP_BF16, .norm = {64, .fp8_dtype = ONEHOP_F8E5M2, .fp8_scale = 2}};

    refuse_then_run(self, one, make_bad_norms);
}

static onehop_config config_alone(const rank *self)
{
    onehop_config config = ONEHOP_CONFIG_INIT;

    config.rank = 0;
    config.world_size = 1;
    config.device = self->device;
    return config;
}

static onehop_status failed_creation(const rank *self, onehop_config config)
{
    onehop_comm *comm = self->comm;
    onehop_status status = onehop_comm_create(&config, &comm);

    CHECK(self, status == ONEHOP_OK || comm == NULL);
    return status;
}

#define CONFIG_REFUSED(change, ...)                                                                \
    do {                                                                                           \
        onehop_config config = config_alone(self);                                                 \
        change;                                                                                    \
        REFUSED(failed_creation(self, config), __VA_ARGS__);                                       \
    } while (0)

static void bad_configs_are_refused(rank *self)
{
    const int on_the_cpu[] = {ONEHOP_DEVICE_CPU};
    onehop_comm *comm;

    if (self->number != 0)
        return;
    CONFIG_REFUSED(config.size = 0, "ONEHOP_CONFIG_INIT");
    CONFIG_REFUSED(config.rank = 1, "rank 1", "range");
    CONFIG_REFUSED(config.rank = -7, "rank -7", "range");
    CONFIG_REFUSED(config.world_size = 0, "world size");
    CONFIG_REFUSED(config.world_size = ONEHOP_MAX_RANKS + 1, "73");
    CONFIG_REFUSED(config.device = ONEHOP_DEVICE_UNSET, "no device");
    CONFIG_REFUSED(config.device = -9, "device -9");
    CONFIG_REFUSED(config.timeout_ms = -2, "timeout_ms");
    CONFIG_REFUSED(config.fallback = (onehop_fallback)9, "fallback");
    CONFIG_REFUSED(config.max_buffer_bytes = 1, "max_buffer_bytes");
    if (self->cuda)
        CONFIG_REFUSED(config.device = 4096, "4096");
    REFUSED(onehop_comm_create(NULL, &comm), "null");
    REFUSED(onehop_comm_create_all(NULL, 0, NULL, &comm), "count");
    REFUSED(onehop_comm_create_all(NULL, 1, on_the_cpu, &comm), "CPU");
    REFUSED(onehop_comm_status(NULL), "null");
    REFUSED(onehop_comm_abort(NULL), "null");
    REFUSED(onehop_barrier(NULL), "null");
    REFUSED(onehop_comm_info(self->comm, NULL), "ONEHOP_INFO_INIT");
    CHECK_OK(self, onehop_comm_destroy(NULL));
}

static void bad_settings_are_refused_by_name(rank *self)
{
    static const char *const settings[][2] = {
        {"ONEHOP_TIMEOUT", "soon"},      {"ONEHOP_FALLBACK", "maybe"},
        {"ONEHOP_ALGORITHM", "ring"},    {"ONEHOP_MAX_BUFFER_BYTES", "-4K"},
        {"ONEHOP_SHARING", "telepathy"}, {"ONEHOP_FIRST_EPOCH", "4294967296"},
        {"ONEHOP_MULTICAST", "2x"},      {"ONEHOP_CPU_ISA", "mmx"},
    };

    for (int i = 0; i < LENGTH(settings); i++) {
        char *before = swap_setting(self, settings[i][0], settings[i][1]);
        REFUSED(failed_creation(self, config_alone(self)), settings[i][0], settings[i][1]);
        restore_setting(self, settings[i][0], before);
    }
}

/* A CPU rank's process has not opened the driver, so every GPU can still be hidden from it. */
static void a_cuda_device_with_no_driver_or_gpu_is_an_error(rank *self)
{
    onehop_config config = config_alone(self);

    rank_setenv(self, "CUDA_VISIBLE_DEVICES", "");
    config.device = 0;
#ifdef OH_WITH_CUDA
    CHECK_STATUS(self, failed_creation(self, config), ONEHOP_ERR_CUDA, "CUDA");
#else
    CHECK_STATUS(self, failed_creation(self, config), ONEHOP_ERR_UNSUPPORTED, "nvcc");
#endif
}

const suite_test input_tests[] = {
    TEST(bad_calls_are_refused_and_change_nothing, 0),
    TEST(bad_norms_are_refused_and_change_nothing, 0),
    TEST(bad_configs_are_refused, 0),
    TEST(bad_settings_are_refused_by_name, 0),
    TEST(a_cuda_device_with_no_driver_or_gpu_is_an_error, NEEDS_CPU),
    {0},
};
