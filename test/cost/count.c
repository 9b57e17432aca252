/* Runs each named call once on 8 simulated ranks, checks its result, and prints the meter's counts
 * and the host's share as JSON. report.py makes the table. */
#include "base/clock.h"
#include "bench/baselines/baselines.h"
#include "driver/cuda.h"
#include "test/cost/sums.h"
#include "test/sim/ptx/meter.h"

#include <dlfcn.h>
#include <err.h>
#include <jansson.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS = 8, COUNT = 7168, BYTES = COUNT * 2, MAX_LAUNCHES = 8 * RANKS };
enum { TIMED_BATCHES = 101, TIMED_CALLS = 1000 };

/* X(constant, name) */
#define EACH_CALL(X)                                                                               \
    X(ALL_REDUCE, "all-reduce")                                                                    \
    X(ALL_GATHER, "all-gather")                                                                    \
    X(REDUCE_SCATTER, "reduce-scatter")                                                            \
    X(RMSNORM, "rmsnorm")                                                                          \
    X(BROADCAST, "broadcast")                                                                      \
    X(ALL_TO_ALL, "all-to-all")                                                                    \
    X(ALL_GATHER_V, "all-gather-v")                                                                \
    X(REDUCE_SCATTER_V, "reduce-scatter-v")                                                        \
    X(ALL_GATHER_MANY, "all-gather-many")                                                          \
    X(PARTIALS, "partials")                                                                        \
    X(PARTIALS_RMSNORM, "partials-rmsnorm")                                                        \
    X(EXPERTS, "experts")                                                                          \
    X(EXPERTS_RMSNORM, "experts-rmsnorm")                                                          \
    X(SCATTER_RMSNORM, "scatter-rmsnorm")                                                          \
    X(FP8_STATIC, "rmsnorm-fp8-static")                                                            \
    X(FP8_TOKEN, "rmsnorm-fp8-token")                                                              \
    X(FP8_GROUP, "rmsnorm-fp8-group")                                                              \
    X(FP8_GROUP_POW2, "rmsnorm-fp8-group-pow2")                                                    \
    X(MXFP8, "rmsnorm-mxfp8")                                                                      \
    X(NVFP4, "rmsnorm-nvfp4")                                                                      \
    X(PULL, "pull")                                                                                \
    X(FLAGS, "flags")

#define CONSTANT(constant, name) constant,
#define NAME(constant, name) name,
typedef enum { EACH_CALL(CONSTANT) CALLS } call;
static const char *const call_names[CALLS] = {EACH_CALL(NAME)};

enum { ROOT = 3, PARTS = 2, TOP_K = 8, TENSORS = 3, MOST_ROWS = 4, ROW = COUNT / MOST_ROWS };

/* The uneven calls' parts. The tensors are a token's values, experts and weights. */
static const size_t rows_of[RANKS] = {4, 1, 3, 4, 2, 2, 4, 1};
static const int row_elements[TENSORS] = {ROW - 32, 16, 16};
static size_t counts_of[RANKS], first_rows[RANKS + 1];

typedef struct {
    onehop_comm *comm;
    CUcontext context;
    CUstream stream;
    CUdeviceptr input, output, residual, normed, scales, ones, indices;
    bench_baselines *baselines;
} rank_state;

static rank_state ranks[RANKS];

/* Whole numbers, so that their sums are exact in any order. */
static int input_value(int rank, int index)
{
    return (index * 7 + index / COUNT + rank * rank) % 31;
}

static uint16_t bf16_of(int value)
{
    union {
        float value;
        uint32_t bits;
    } number = {(float)value};
    return (number.bits + 0x7fff + (number.bits >> 16 & 1)) >> 16;
}

static void *set_up_rank(void *argument)
{
    static const int32_t indices[TOP_K] = {3, 0, 7, 1, 6, 2, 5, 4};
    rank_state *rank = argument;
    int index = (int)(rank - ranks);
    uint16_t input[RANKS * COUNT];
    CUdevice device;
    for (int i = 0; i < RANKS * COUNT; i++)
        input[i] = bf16_of(input_value(index, i));
    require(OH_CU(DeviceGet, &device, index));
    require(OH_CU(DevicePrimaryCtxRetain, &rank->context, device));
    require(OH_CU(CtxSetCurrent, rank->context));
    require(OH_CU(StreamCreate, &rank->stream, CU_STREAM_NON_BLOCKING));
    require(OH_CU(MemAlloc, &rank->input, sizeof input));
    require(OH_CU(MemAlloc, &rank->output, sizeof input));
    require(OH_CU(MemAlloc, &rank->residual, BYTES));
    require(OH_CU(MemAlloc, &rank->normed, BYTES));
    require(OH_CU(MemAlloc, &rank->scales, 128 * COUNT / 16));
    require(OH_CU(MemAlloc, &rank->ones, TOP_K * sizeof(float)));
    require(OH_CU(MemAlloc, &rank->indices, sizeof indices));
    require(OH_CU(MemsetD32Async, rank->ones, bf16_of(1) << 16, TOP_K, rank->stream));
    require(OH_CU(MemcpyHtoDAsync, rank->indices, indices, sizeof indices, rank->stream));
    require(OH_CU(MemcpyHtoDAsync, rank->input, input, sizeof input, rank->stream));
    require(OH_CU(MemsetD8Async, rank->residual, 0, BYTES, rank->stream));
    require(OH_CU(StreamSynchronize, rank->stream));
    require(bench_baselines_create(rank->comm, BYTES, rank->stream, &rank->baselines));
    return NULL;
}

static void set_up(void)
{
    onehop_comm *comms[RANKS];
    pthread_t threads[RANKS];
    require(onehop_comm_create_all(NULL, RANKS, NULL, comms));
    for (int i = 0; i < RANKS; i++) {
        counts_of[i] = rows_of[i] * ROW;
        first_rows[i + 1] = first_rows[i] + rows_of[i];
        ranks[i].comm = comms[i];
        if (pthread_create(&threads[i], NULL, set_up_rank, &ranks[i]))
            errx(1, "cannot start a thread");
    }
    for (int i = 0; i < RANKS; i++)
        pthread_join(threads[i], NULL);
}

/* Tensor t starts at element t * ROW of the input, and follows tensor t - 1 in the output. */
static onehop_status gather_many(const rank_state *rank)
{
    const void *send[TENSORS];
    void *recv[TENSORS];
    size_t row_bytes[TENSORS];
    CUdeviceptr output = rank->output;
    for (int t = 0; t < TENSORS; t++) {
        row_bytes[t] = row_elements[t] * sizeof(uint16_t);
        send[t] = (uint16_t *)rank->input + t * ROW;
        recv[t] = (void *)output;
        output += first_rows[RANKS] * row_bytes[t];
    }
    return onehop_all_gather_many(send, recv, row_bytes, TENSORS, rows_of, rank->comm,
                                  rank->stream);
}

/* The residual is zero, so the output that is checked is the sum. Each format has the layout that
 * its matrix kernels read. */
static onehop_status fuse(call which, const rank_state *rank)
{
    static const onehop_layout layouts[CALLS] = {[FP8_GROUP] = ONEHOP_LAYOUT_ALIGNED_COLUMNS,
                                                 [FP8_GROUP_POW2] = ONEHOP_LAYOUT_PACKED,
                                                 [MXFP8] = ONEHOP_LAYOUT_128X4,
                                                 [NVFP4] = ONEHOP_LAYOUT_128X4};
    onehop_experts experts = ONEHOP_EXPERTS_INIT;
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;
    experts.input_rows = experts.top_k = TOP_K;
    experts.indices = (void *)rank->indices;
    experts.weights = (void *)rank->ones;
    if (which == EXPERTS)
        return onehop_all_reduce_experts((void *)rank->input, (void *)rank->output, 1, COUNT,
                                         ONEHOP_BF16, &experts, rank->comm, rank->stream);
    norm.experts = which == EXPERTS_RMSNORM ? &experts : NULL;
    norm.parts = which == PARTIALS_RMSNORM ? PARTS : 0;
    norm.parts_dtype = ONEHOP_BF16;
    norm.rows = which == SCATTER_RMSNORM ? RANKS : 1;
    norm.hidden_size = COUNT;
    norm.input = norm.weight = (void *)rank->input;
    norm.residual_in = (void *)rank->residual;
    norm.residual_out = (void *)rank->output;
    *(which >= FP8_STATIC ? &norm.output_fp8 : &norm.output) = (void *)rank->normed;
    if (which >= FP8_STATIC) {
        norm.format = ONEHOP_FORMAT_FP8_STATIC + (which - FP8_STATIC);
        norm.layout = layouts[which];
        norm.scales = which == FP8_STATIC ? NULL : (void *)rank->scales;
        norm.fp8_scale = which == FP8_STATIC ? (void *)rank->ones : NULL;
        norm.global_scale = which == NVFP4 ? (void *)rank->ones : NULL;
    }
    return (which == SCATTER_RMSNORM ? onehop_reduce_scatter_rmsnorm
                                     : onehop_all_reduce_rmsnorm)(&norm, rank->comm, rank->stream);
}

static onehop_status enqueue(call which, const rank_state *rank)
{
    void *input = (void *)rank->input, *output = (void *)rank->output;
    switch (which) {
    case ALL_REDUCE:
        return onehop_all_reduce(input, output, COUNT, ONEHOP_BF16, ONEHOP_SUM, rank->comm,
                                 rank->stream);
    case ALL_GATHER:
        return onehop_all_gather(input, output, COUNT, ONEHOP_BF16, rank->comm, rank->stream);
    case REDUCE_SCATTER:
        return onehop_reduce_scatter(input, output, COUNT, ONEHOP_BF16, ONEHOP_SUM, rank->comm,
                                     rank->stream);
    case BROADCAST:
        return onehop_broadcast(input, output, COUNT, ONEHOP_BF16, ROOT, rank->comm, rank->stream);
    case ALL_TO_ALL:
        return onehop_all_to_all(input, output, COUNT, ONEHOP_BF16, rank->comm, rank->stream);
    case ALL_GATHER_V:
        return onehop_all_gather_v(input, output, counts_of, ONEHOP_BF16, rank->comm, rank->stream);
    case REDUCE_SCATTER_V:
        return onehop_reduce_scatter_v(input, output, counts_of, ONEHOP_BF16, ONEHOP_SUM,
                                       rank->comm, rank->stream);
    case ALL_GATHER_MANY:
        return gather_many(rank);
    case PARTIALS:
        return onehop_all_reduce_partials(input, output, COUNT, PARTS, ONEHOP_BF16, ONEHOP_BF16,
                                          rank->comm, rank->stream);
    case PULL:
    case FLAGS:
        return bench_baselines_launch(rank->baselines,
                                      which == PULL ? BENCH_BASELINE_PULL : BENCH_BASELINE_FLAGS,
                                      input, output, COUNT, rank->stream);
    default:
        return fuse(which, rank);
    }
}

static int *append(int *values, int sender, size_t first, size_t count)
{
    for (size_t i = 0; i < count; i++)
        *values++ = input_value(sender, (int)(first + i));
    return values;
}

static int *append_sums(int *values, size_t first, size_t count, int parts)
{
    for (size_t i = 0; i < count; i++, values++) {
        *values = 0;
        for (int term = 0; term < RANKS * parts; term++)
            *values += input_value(term / parts, (int)(first + i) + term % parts * COUNT);
    }
    return values;
}

/* Writes the output that `rank` should have, and returns its end. */
static int *expect(call which, int rank, int *values)
{
    switch (which) {
    case ALL_GATHER:
    case ALL_GATHER_V:
    case ALL_TO_ALL:
        for (int sender = 0; sender < RANKS; sender++)
            values = append(values, sender, which == ALL_TO_ALL ? rank * COUNT : 0,
                            which == ALL_GATHER_V ? counts_of[sender] : COUNT);
        return values;
    case ALL_GATHER_MANY:
        for (int t = 0; t < TENSORS; t++)
            for (int sender = 0; sender < RANKS; sender++)
                values = append(values, sender, t * ROW, rows_of[sender] * row_elements[t]);
        return values;
    case BROADCAST:
        return append(values, ROOT, 0, COUNT);
    case EXPERTS:
    case EXPERTS_RMSNORM:
        return append_sums(values, 0, COUNT, TOP_K);
    case REDUCE_SCATTER:
    case SCATTER_RMSNORM:
        return append_sums(values, rank * COUNT, COUNT, 1);
    case REDUCE_SCATTER_V:
        return append_sums(values, first_rows[rank] * ROW, counts_of[rank], 1);
    case PARTIALS:
    case PARTIALS_RMSNORM:
        return append_sums(values, 0, COUNT, PARTS);
    default:
        return append_sums(values, 0, COUNT, 1);
    }
}

/* The counts of a kernel that skipped its work would look very good. */
static void check_result(call which, int index)
{
    const rank_state *rank = &ranks[index];
    static int expected[RANKS * COUNT];
    uint16_t output[RANKS * COUNT];
    const int *end = expect(which, index, expected);
    require(OH_CU(CtxSetCurrent, rank->context));
    require(OH_CU(MemcpyDtoHAsync, output, rank->output, sizeof output, rank->stream));
    require(OH_CU(StreamSynchronize, rank->stream));
    require(onehop_comm_status(rank->comm));
    for (int i = 0; i < end - expected; i++)
        if (output[i] != bf16_of(expected[i]))
            errx(1, "%s gave a wrong element %d on rank %d", call_names[which], i, index);
}

static json_t *describe(const ptx_counts *counts)
{
    uint64_t peer_bytes = 0;
    for (int peer = 0; peer < PTX_METER_DEVICES; peer++)
        peer_bytes = counts->peer_bytes[peer] > peer_bytes ? counts->peer_bytes[peer] : peer_bytes;
    json_t *launch =
        json_pack("{sssI}", "kernel", counts->kernel, "peer_bytes", (json_int_t)peer_bytes);
#define ADD(field) json_object_set_new(launch, #field, json_integer((json_int_t)counts->field))
    ADD(device), ADD(blocks), ADD(threads), ADD(crossings), ADD(trips_before_push);
    ADD(grid_barriers), ADD(system_fences), ADD(poll_bits), ADD(polls_in_flight);
    ADD(remote_read_bytes), ADD(unscoped_bytes), ADD(multicast_bytes), ADD(host_bytes);
    ADD(warp_instructions), ADD(thread_instructions), ADD(longest_warp);
#undef ADD
    return launch;
}

static void *simulator_function(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW),
         *function = driver ? dlsym(driver, name) : NULL;
    if (!function)
        errx(1, "libcuda.so.1 is not the simulator: set LD_LIBRARY_PATH=build/sim");
    return function;
}

static json_t *count_launches(call which)
{
    __typeof__(ptx_meter_start) *start = simulator_function("ptx_meter_start");
    __typeof__(ptx_meter_stop) *stop = simulator_function("ptx_meter_stop");
    static ptx_counts counts[MAX_LAUNCHES];
    start();
    for (int i = 0; i < RANKS; i++) {
        require(OH_CU(CtxSetCurrent, ranks[i].context));
        require(OH_CU(MemsetD8Async, ranks[i].output, 0xFF, RANKS * BYTES, ranks[i].stream));
        require(enqueue(which, &ranks[i]));
    }
    for (int i = 0; i < RANKS; i++)
        check_result(which, i);
    size_t count = stop(counts, MAX_LAUNCHES);
    json_t *launches = json_array();
    for (size_t i = 0; i < count && i < MAX_LAUNCHES; i++)
        json_array_append_new(launches, describe(&counts[i]));
    return launches;
}

/* A driver whose every function returns at once. */

static long driver_calls;

static CUresult do_nothing(void)
{
    driver_calls++;
    return CUDA_SUCCESS;
}

static CUresult give_context(CUcontext *context)
{
    *context = ranks[0].context;
    return do_nothing();
}

static CUresult give_stream_id(CUstream stream, unsigned long long *id)
{
    *id = (uintptr_t)stream;
    return do_nothing();
}

static CUresult deny_capture(CUstream stream, CUstreamCaptureStatus *status)
{
    (void)stream;
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return do_nothing();
}

#define REPLACE(name, function) oh_cu.name = (__typeof__(oh_cu.name))(void (*)(void))(function);
#define SKIP(name, ...) REPLACE(name, do_nothing)

static void replace_driver(void)
{
    OH_CUDA_FUNCTIONS(SKIP)
    REPLACE(CtxGetCurrent, give_context)
    REPLACE(StreamGetId, give_stream_id)
    REPLACE(StreamGetCaptureInfo, deny_capture)
}

#ifdef __x86_64__
static volatile sig_atomic_t steps;

static void count_step(int signal)
{
    (void)signal;
    steps++;
}

/* With the trap flag set, the processor raises SIGTRAP after each instruction. */
static json_t *count_instructions(call which)
{
    const unsigned long long trap_flag = 0x100;
    signal(SIGTRAP, count_step);
    steps = 0;
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | trap_flag);
    const onehop_status status = enqueue(which, &ranks[0]);
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() & ~trap_flag);
    require(status);
    return json_integer(steps);
}
#else
#define count_instructions(which) json_string("-")
#endif

static int by_value(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The time is the median over batches. */
static void add_host_share(call which, json_t *result)
{
    const oh_cuda_table driver = oh_cu;
    int64_t batches[TIMED_BATCHES];
    replace_driver();
    for (int batch = 0; batch < TIMED_BATCHES; batch++) {
        int64_t began = oh_now_ns();
        for (int i = 0; i < TIMED_CALLS; i++)
            require(enqueue(which, &ranks[0]));
        batches[batch] = oh_now_ns() - began;
    }
    driver_calls = 0;
    require(enqueue(which, &ranks[0]));
    json_object_set_new(result, "driver_calls", json_integer(driver_calls));
    json_object_set_new(result, "host_instructions", count_instructions(which));
    oh_cu = driver;
    qsort(batches, TIMED_BATCHES, sizeof *batches, by_value);
    json_object_set_new(result, "host_ns", json_integer(batches[TIMED_BATCHES / 2] / TIMED_CALLS));
}

static call call_named(const char *name)
{
    for (call which = 0; which < CALLS; which++)
        if (strcmp(name, call_names[which]) == 0)
            return which;
#define LISTED(constant, name) " " name
    errx(2, "unknown call '%s'; the calls are:" EACH_CALL(LISTED), name);
}

int main(int argc, char **argv)
{
    json_t *calls = json_object();
    simulator_function("ptx_meter_start");
    set_up();
    for (int i = 1; i < argc; i++) {
        call which = call_named(argv[i]);
        const int payload = which == PARTIALS || which == PARTIALS_RMSNORM ? 2 * BYTES : BYTES;
        json_t *result =
            json_pack("{siso}", "payload_bytes", payload, "launches", count_launches(which));
        if (which != PULL && which != FLAGS)
            add_host_share(which, result);
        json_object_set_new(calls, argv[i], result);
    }
    return json_dumpf(calls, stdout, JSON_INDENT(1)) != 0;
}
