/* Runs each named call once on 8 simulated ranks, checks its result, and prints the meter's counts
 * and the host's time as JSON. report.py makes the table. */
#include "base/clock.h"
#include "bench/baselines/baselines.h"
#include "driver/cuda.h"
#include "test/sim/ptx/meter.h"

#include <dlfcn.h>
#include <err.h>
#include <jansson.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS = 8, COUNT = 7168, BYTES = COUNT * 2, MAX_LAUNCHES = 8 * RANKS };
enum { TIMED_BATCHES = 101, TIMED_CALLS = 1000 };

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, RMSNORM, PULL, FLAGS, CALLS } call;

static const char *const call_names[CALLS] = {"all-reduce", "all-gather", "reduce-scatter",
                                              "rmsnorm",    "pull",       "flags"};

typedef struct {
    onehop_comm *comm;
    CUcontext context;
    CUstream stream;
    CUdeviceptr input, output, residual, normed;
    bench_baselines *baselines;
} rank_state;

static rank_state ranks[RANKS];

static void require(onehop_status status)
{
    if (status != ONEHOP_OK)
        errx(1, "%s", onehop_last_error());
}

/* Whole numbers whose sums bf16 holds exactly. */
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
    return number.bits >> 16;
}

static void *set_up_rank(void *argument)
{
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
        ranks[i].comm = comms[i];
        if (pthread_create(&threads[i], NULL, set_up_rank, &ranks[i]))
            errx(1, "cannot start a thread");
    }
    for (int i = 0; i < RANKS; i++)
        pthread_join(threads[i], NULL);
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
    case RMSNORM: {
        onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;
        norm.rows = 1;
        norm.hidden_size = COUNT;
        norm.input = norm.weight = input;
        norm.residual_in = (void *)rank->residual;
        norm.residual_out = output;
        norm.output = (void *)rank->normed;
        return onehop_all_reduce_rmsnorm(&norm, rank->comm, rank->stream);
    }
    default:
        return bench_baselines_launch(rank->baselines,
                                      which == PULL ? BENCH_BASELINE_PULL : BENCH_BASELINE_FLAGS,
                                      input, output, COUNT, rank->stream);
    }
}

static int expected_value(call which, int rank, int index)
{
    if (which == ALL_GATHER)
        return input_value(index / COUNT, index % COUNT);
    int sum = 0;
    for (int sender = 0; sender < RANKS; sender++)
        sum += input_value(sender, which == REDUCE_SCATTER ? rank * COUNT + index : index);
    return sum;
}

/* The counts of a kernel that skipped its work would look very good. */
static void check_result(call which, int index)
{
    const rank_state *rank = &ranks[index];
    uint16_t output[RANKS * COUNT];
    require(OH_CU(CtxSetCurrent, rank->context));
    require(OH_CU(MemcpyDtoHAsync, output, rank->output, sizeof output, rank->stream));
    require(OH_CU(StreamSynchronize, rank->stream));
    require(onehop_comm_status(rank->comm));
    for (int i = 0; i < (which == ALL_GATHER ? RANKS * COUNT : COUNT); i++)
        if (output[i] != bf16_of(expected_value(which, index, i)))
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

static long launches_skipped;

static CUresult skip_launch(const CUlaunchConfig *config, CUfunction kernel, void **parameters,
                            void **extra)
{
    (void)config, (void)kernel, (void)parameters, (void)extra;
    launches_skipped++;
    return CUDA_SUCCESS;
}

static CUresult give_context(CUcontext *context)
{
    *context = ranks[0].context;
    return CUDA_SUCCESS;
}

static int by_value(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The median over batches of calls whose two driver functions return at once. */
static double host_nanoseconds(call which)
{
    const oh_cuda_table driver = oh_cu;
    int64_t batches[TIMED_BATCHES];
    oh_cu.LaunchKernelEx = skip_launch;
    oh_cu.CtxGetCurrent = give_context;
    launches_skipped = 0;
    for (int batch = 0; batch < TIMED_BATCHES; batch++) {
        int64_t began = oh_now_ns();
        for (int i = 0; i < TIMED_CALLS; i++)
            require(enqueue(which, &ranks[0]));
        batches[batch] = oh_now_ns() - began;
    }
    oh_cu.LaunchKernelEx = driver.LaunchKernelEx;
    oh_cu.CtxGetCurrent = driver.CtxGetCurrent;
    if (launches_skipped < TIMED_BATCHES * TIMED_CALLS)
        errx(1, "some timed calls launched nothing");
    qsort(batches, TIMED_BATCHES, sizeof *batches, by_value);
    const int middle = TIMED_BATCHES / 2;
    return (double)batches[middle] / TIMED_CALLS;
}

static call call_named(const char *name)
{
    for (call which = 0; which < CALLS; which++)
        if (strcmp(name, call_names[which]) == 0)
            return which;
    errx(2, "unknown call '%s': use all-reduce, all-gather, reduce-scatter, rmsnorm, pull or flags",
         name);
}

int main(int argc, char **argv)
{
    json_t *calls = json_object();
    simulator_function("ptx_meter_start");
    set_up();
    for (int i = 1; i < argc; i++) {
        call which = call_named(argv[i]);
        json_t *result =
            json_pack("{siso}", "payload_bytes", BYTES, "launches", count_launches(which));
        if (which < PULL)
            json_object_set_new(result, "host_ns", json_real(host_nanoseconds(which)));
        json_object_set_new(calls, argv[i], result);
    }
    return json_dumpf(calls, stdout, JSON_INDENT(1)) != 0;
}
