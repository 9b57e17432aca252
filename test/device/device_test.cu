// Kernels that use onehop/device.cuh, built with --use_fast_math. One thread drives all the ranks.
//
//     device-test RANKS [PATTERN]
#include <cmath>
#include <csetjmp>
#include <cstdarg>
#include <cstring>
#include <random>
#include <string>
#include <thread>
#include <vector>

extern "C" {
#include <cmocka.h>
}

// A user may have names that the protocol has too, before the header and after it.
struct Vector;
struct Sum;
template <class To, class From>
To bit_cast(const From &);
template <class... Any>
void collect(Any &&...);

#include <onehop/device.cuh>

namespace ptx
{
struct Lane;
}
using namespace ptx;
struct Lane;
struct F32;

using bf16 = __nv_bfloat16;

// Kernels

// Block b has `count` values, or one fewer in block `short_block`.
template <class T>
__global__ void sum(onehop::Handle handle, const T *input, T *output, int count, int short_block)
{
    onehop::Block block(handle);
    const int first = blockIdx.x * count;

    block.all_reduce(
        count - (blockIdx.x == short_block), [&](int i) { return input[first + i]; },
        [&](int i, T value) { output[first + i] = value; });
}

template <class T>
__global__ void gather(onehop::Handle handle, const T *input, T *output, int count)
{
    onehop::Block block(handle);
    const int first = blockIdx.x * count;

    block.all_gather(
        count, [&](int i) { return input[first + i]; },
        [&](int rank, int i, T value) { output[rank * gridDim.x * count + first + i] = value; });
}

// Each thread has `calls` times N values. Every second call is made through a new Block.
template <class T, int N>
__global__ void sum_registers(onehop::Handle handle, const T *input, T *output, int calls)
{
    int at = (blockIdx.x * blockDim.x + threadIdx.x) * calls * N;

    for (int call = 0; call < calls;) {
        onehop::Block block(handle);
        do {
            T values[N];
            for (int i = 0; i < N; i++)
                values[i] = input[at + i];
            block.all_reduce(values);
            for (T value : values)
                output[at++] = value;
        } while (++call < calls && call % 2);
    }
}

// The blocks with one x each copy a value for each thread, and the last to finish sums them all.
__global__ void last_block_sums(onehop::Handle handle, const float *input, float *output,
                                unsigned *finished)
{
    onehop::Block block(handle);
    const int count = gridDim.y * blockDim.x, first = blockIdx.x * count;
    const int ours = first + blockIdx.y * blockDim.x + threadIdx.x;

    output[ours] = input[ours];
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(!threadIdx.x && atomicAdd(finished + blockIdx.x, 1) == gridDim.y - 1))
        return;
    __threadfence();
    block.all_reduce(
        count, [&](int i) { return output[first + i]; },
        [&](int i, float value) { output[first + i] = value; });
}

// The ranks

constexpr size_t buffer_bytes = 1 << 20;

struct Rank {
    int number, device;
    onehop_comm *comm;
    cudaStream_t stream;
    void *input, *output, *spare;
};

static std::vector<Rank> ranks;
static std::mt19937 generator;
static int blocks; // up to 3

#define assert_ok(call) assert_int_equal(call, 0)
#define assert_error(call, status, text)                                                           \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        if (!std::strstr(onehop_last_error(), text))                                               \
            fail_msg("\"%s\" lacks \"%s\"", onehop_last_error(), text);                            \
    } while (0)

template <class Use>
static void each_rank(Use use)
{
    for (Rank &rank : ranks) {
        assert_ok(cudaSetDevice(rank.device));
        use(rank);
    }
}

static int join(void **)
{
    std::vector<onehop_comm *> comms(ranks.size());
    std::vector<int> devices;
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_info info = ONEHOP_INFO_INIT;
    int gpus;

    assert_ok(cudaGetDeviceCount(&gpus));
    while (devices.size() < ranks.size())
        devices.push_back(devices.size() % gpus);
    config.fallback = ONEHOP_FALLBACK_NEVER;
    config.timeout_ms = 60000;
    assert_ok(onehop_comm_create_all(&config, ranks.size(), devices.data(), comms.data()));
    assert_ok(onehop_comm_info(comms[0], &info));
    blocks = std::min(info.max_blocks, ranks.size() > 8 ? 1 : 3);
    for (size_t i = 0; i < ranks.size(); i++)
        ranks[i] = {int(i), devices[i], comms[i]};
    each_rank([](Rank &rank) {
        assert_ok(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
        for (void **buffer : {&rank.input, &rank.output, &rank.spare})
            assert_ok(cudaMalloc(buffer, buffer_bytes));
    });
    return 0;
}

static int leave(void **)
{
    each_rank([](Rank &rank) { onehop_comm_destroy(rank.comm); });
    each_rank([](Rank &rank) {
        for (void *buffer : {rank.input, rank.output, rank.spare})
            assert_ok(cudaFree(buffer));
        assert_ok(cudaStreamDestroy(rank.stream));
    });
    return 0;
}

template <class T, class... More>
static onehop_status launch(const Rank &rank,
                            void (*kernel)(onehop::Handle, const T *, T *, More...), dim3 grid,
                            unsigned threads, More... more)
{
    return onehop::launch(kernel, grid, threads, 0, rank.comm, rank.stream,
                          static_cast<T *>(rank.input), static_cast<T *>(rank.output), more...);
}

template <class T>
static std::vector<T> read(const Rank &rank, const void *buffer, size_t count)
{
    std::vector<T> values(count + 1);

    assert_ok(cudaMemcpyAsync(values.data(), buffer, count * sizeof(T), cudaMemcpyDeviceToHost,
                              rank.stream));
    assert_ok(cudaStreamSynchronize(rank.stream));
    values.pop_back();
    return values;
}

// Inputs, and the reference

template <class T>
using Inputs = std::vector<std::vector<T>>;

// In turn: values of similar size, whose sum depends on the order; subnormals; and any bits, with
// the words that the protocol reserves.
template <class T>
static Inputs<T> give_inputs(size_t count)
{
    Inputs<T> inputs;

    each_rank([&](Rank &rank) {
        std::vector<uint32_t> words(count * sizeof(T) / 4 + 1);
        for (size_t i = 0; i < words.size(); i++) {
            const uint32_t bits = generator();
            words[i] = i % 3 == 0   ? (bits & 0x83ff83ff) | 0x3c003c00
                       : i % 3 == 1 ? bits & 0x801f801f
                       : bits % 16  ? bits
                                    : 0x7fffffff - (bits >> 31);
        }
        inputs.emplace_back(count + 1);
        std::memcpy(static_cast<void *>(inputs.back().data()), words.data(), count * sizeof(T));
        inputs.back().pop_back();
        assert_ok(cudaMemcpy(rank.input, words.data(), 4 * words.size(), cudaMemcpyHostToDevice));
        assert_ok(cudaMemset(rank.output, 0x11, count * sizeof(T) + 16));
        assert_ok(cudaDeviceSynchronize());
    });
    return inputs;
}

template <class T>
static float pairwise(const Inputs<T> &inputs, size_t at, size_t first, size_t count)
{
    size_t left = 1;

    if (count == 1)
        return inputs[first][at];
    while (2 * left < count)
        left *= 2;
    return pairwise(inputs, at, first, left) + pairwise(inputs, at, first + left, count - left);
}

template <class T>
static void assert_same(T found, T expected)
{
    if (std::isnan(float(expected)))
        assert_true(std::isnan(float(found)));
    else
        assert_memory_equal(&found, &expected, sizeof(T));
}

// The output holds the sums, and nothing after them has been touched.
template <class T>
static void assert_sums(const Inputs<T> &inputs)
{
    const size_t count = inputs[0].size();

    each_rank([&](Rank &rank) {
        const auto output = read<T>(rank, rank.output, count + 1);
        assert_ok(onehop_comm_status(rank.comm));
        for (size_t i = 0; i < count; i++)
            assert_same(output[i], T(pairwise(inputs, i, 0, inputs.size())));
        assert_memory_equal(&output[count], "\x11\x11\x11\x11", sizeof(T));
    });
}

static void assert_failed_output(const Rank &rank, size_t first, size_t count)
{
    for (uint32_t word : read<uint32_t>(rank, static_cast<float *>(rank.output) + first, count))
        assert_int_equal(word, UINT32_MAX);
}

// Data

template <class T>
static void check_sums(onehop_dtype dtype)
{
    const std::pair<int, int> shapes[] = {{64, 0}, {32, 1}, {96, 383}, {32, 600}};

    for (auto [threads, count] : shapes) {
        const auto inputs = give_inputs<T>(blocks * count);
        const size_t total = blocks * count;

        each_rank([&, threads = threads, count = count](Rank &rank) {
            assert_ok(launch(rank, sum<T>, blocks, threads, count, -1));
        });
        each_rank([&](Rank &rank) {
            assert_ok(onehop_all_reduce(rank.input, rank.spare, total, dtype, ONEHOP_SUM, rank.comm,
                                        rank.stream));
        });
        assert_sums(inputs);
        each_rank([&](Rank &rank) {
            const auto ours = read<T>(rank, rank.output, total);
            const auto librarys = read<T>(rank, rank.spare, total);
            for (size_t i = 0; i < total; i++)
                assert_same(ours[i], librarys[i]);
        });
    }
}

static void data_is_summed_to_the_bits_of_the_reference_and_the_library(void **)
{
    check_sums<float>(ONEHOP_F32);
    check_sums<__half>(ONEHOP_F16);
    check_sums<bf16>(ONEHOP_BF16);
}

template <class T, int N>
static void check_registers(int threads, int calls)
{
    const auto inputs = give_inputs<T>(blocks * threads * calls * N);

    each_rank(
        [&](Rank &rank) { assert_ok(launch(rank, sum_registers<T, N>, blocks, threads, calls)); });
    assert_sums(inputs);
}

static void data_of_several_calls_in_a_kernel_is_summed_in_registers(void **)
{
    check_registers<bf16, 3>(64, 5);
    check_registers<float, 9>(32, 3);
}

template <class T>
static void check_gather(int threads, int count)
{
    const auto inputs = give_inputs<T>(blocks * count);
    const size_t part = blocks * count;

    each_rank([&](Rank &rank) { assert_ok(launch(rank, gather<T>, blocks, threads, count)); });
    each_rank([&](Rank &rank) {
        const auto output = read<T>(rank, rank.output, ranks.size() * part);
        for (size_t from = 0; from < ranks.size(); from++)
            assert_memory_equal(&output[from * part], inputs[from].data(), part * sizeof(T));
    });
}

static void data_is_gathered_unchanged(void **)
{
    check_gather<uint32_t>(64, 301);
    check_gather<uint8_t>(32, 101);
}

static void data_is_summed_by_one_block_of_several(void **)
{
    each_rank([](Rank &rank) { assert_ok(cudaMemset(rank.spare, 0, blocks * sizeof(unsigned))); });
    const auto inputs = give_inputs<float>(blocks * 4 * 32);

    each_rank([](Rank &rank) {
        assert_ok(launch(rank, last_block_sums, dim3(blocks, 4), 32,
                         static_cast<unsigned *>(rank.spare)));
    });
    assert_sums(inputs);
}

// A kernel is a call

static onehop_status sum_floats(const Rank &rank, int short_block = -1)
{
    return launch(rank, sum<float>, blocks, 64, 10, short_block);
}

static void kernels_keep_their_order_across_streams_and_in_a_group(void **)
{
    const auto inputs = give_inputs<float>(blocks * 10);
    std::vector<cudaStream_t> others(ranks.size());

    each_rank([&](Rank &rank) {
        assert_ok(cudaStreamCreateWithFlags(&others[rank.number], cudaStreamNonBlocking));
    });
    for (bool is_grouped : {false, true}) {
        assert_ok(is_grouped ? onehop_group_start() : ONEHOP_OK);
        each_rank([&](Rank &rank) {
            Rank elsewhere = rank;
            elsewhere.stream = others[rank.number];
            elsewhere.output = rank.spare;
            assert_ok(sum_floats(elsewhere));
            assert_ok(sum_floats(rank));
        });
        assert_ok(is_grouped ? onehop_group_end() : ONEHOP_OK);
        assert_sums(inputs);
        each_rank([&](Rank &rank) {
            assert_same(read<float>(rank, rank.spare, 1)[0], pairwise(inputs, 0, 0, ranks.size()));
            assert_ok(cudaMemset(rank.spare, 0, sizeof(float)));
            assert_ok(cudaMemset(rank.output, 0, sizeof(float)));
            assert_ok(cudaDeviceSynchronize());
        });
    }
    each_rank([&](Rank &rank) { assert_ok(cudaStreamDestroy(others[rank.number])); });
}

static void a_graph_is_counted_and_outlasts_a_suspend(void **)
{
    std::vector<cudaGraphExec_t> graphs(ranks.size());
    std::vector<std::thread> resuming;
    char address[ONEHOP_ADDRESS_BYTES];
    auto replay = [&] {
        auto inputs = give_inputs<float>(blocks * 32 * 3 * 9);
        each_rank(
            [&](Rank &rank) { assert_ok(cudaGraphLaunch(graphs[rank.number], rank.stream)); });
        return inputs;
    };

    each_rank([&](Rank &rank) {
        cudaGraph_t graph;
        assert_ok(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeGlobal));
        assert_ok(launch(rank, sum_registers<float, 9>, blocks, 32, 3));
        assert_ok(cudaStreamEndCapture(rank.stream, &graph));
        assert_ok(cudaGraphInstantiate(&graphs[rank.number], graph));
        assert_ok(cudaGraphDestroy(graph));
    });
    assert_sums(replay());
    assert_sums(replay());
    each_rank([](Rank &rank) {
        onehop_info info = ONEHOP_INFO_INIT;
        assert_ok(onehop_comm_info(rank.comm, &info));
        assert_int_equal(info.calls, 1);
        assert_int_equal(info.path_calls[ONEHOP_PATH_ONE_SHOT], 2);
        assert_ok(onehop_comm_suspend(rank.comm));
        assert_int_equal(sum_floats(rank), ONEHOP_ERR_SUSPENDED);
    });
    replay();
    each_rank([](Rank &rank) { assert_failed_output(rank, 0, blocks * 32 * 3 * 9); });

    assert_ok(onehop_make_local_address(address));
    for (const Rank &rank : ranks)
        resuming.emplace_back(onehop_comm_resume, rank.comm, address);
    for (std::thread &thread : resuming)
        thread.join();
    assert_sums(replay());
    each_rank([&](Rank &rank) { assert_ok(cudaGraphExecDestroy(graphs[rank.number])); });
}

static void a_mismatch_in_the_last_block_alone_is_named(void **)
{
    give_inputs<float>(blocks * 10);
    each_rank([](Rank &rank) { assert_ok(sum_floats(rank, rank.number == 1 ? blocks - 1 : -1)); });
    each_rank([](Rank &rank) {
        assert_failed_output(rank, (blocks - 1) * 10, 9);
        assert_error(onehop_comm_status(rank.comm), ONEHOP_ERR_MISMATCH,
                     "rank 1 called all-reduce (count 9, fp32) as call 1 of a kernel with 3 x 64");
    });
}

static void a_call_too_many_is_not_taken_for_the_next_kernels(void **)
{
    each_rank([](Rank &rank) {
        assert_ok(launch(rank, sum_registers<float, 9>, 1, 32, rank.number == 1 ? 2 : 1));
    });
    each_rank([](Rank &rank) {
        if (rank.number != 1)
            assert_ok(launch(rank, sum_registers<float, 9>, 1, 32, 1));
    });
    each_rank([](Rank &rank) {
        assert_ok(cudaStreamSynchronize(rank.stream));
        assert_error(onehop_comm_status(rank.comm), ONEHOP_ERR_MISMATCH,
                     "rank 1 called all-reduce (count 288, fp32, 9 in each thread) as call 2");
    });
}

static void a_kernel_is_not_taken_for_one_of_the_librarys(void **)
{
    // Loading it later would wait for the kernels of ranks that share the GPU.
    each_rank([](Rank &rank) { assert_ok(launch(rank, gather<uint32_t>, 1, 32, 0)); });
    each_rank([](Rank &rank) {
        assert_ok(rank.number ? onehop_all_gather(rank.input, rank.output, 4, ONEHOP_U32, rank.comm,
                                                  rank.stream)
                              : launch(rank, gather<uint32_t>, 1, 32, 4));
    });
    each_rank([](Rank &rank) {
        assert_failed_output(rank, 0, 4 * ranks.size());
        assert_error(onehop_comm_status(rank.comm), ONEHOP_ERR_MISMATCH,
                     "rank 0 called all-gather (count 4, 4 bytes each) as call 1 of a kernel");
    });
}

static void a_rank_that_never_comes_is_named(void **)
{
    each_rank([](Rank &rank) {
        assert_ok(onehop_comm_set_timeout(rank.comm, 1500));
        assert_ok(rank.number == 1 ? ONEHOP_OK : sum_floats(rank));
    });
    assert_ok(cudaSetDevice(ranks[0].device));
    assert_failed_output(ranks[0], 0, blocks * 10);
    assert_error(onehop_comm_status(ranks[0].comm), ONEHOP_ERR_TIMEOUT, "rank 1");
}

static void a_launch_that_breaks_a_rule_is_refused_and_does_no_harm(void **)
{
    const auto inputs = give_inputs<float>(blocks * 10);

    each_rank([](Rank &rank) {
        auto with = [&](dim3 grid, unsigned threads, size_t shared_bytes) {
            return onehop::launch(sum<float>, grid, threads, shared_bytes, rank.comm, rank.stream,
                                  nullptr, nullptr, 0, -1);
        };
        onehop_info info = ONEHOP_INFO_INIT;
        onehop_kernel other = {sizeof other, OH_PROTOCOL_DIGEST + 1};

        assert_ok(onehop_comm_info(rank.comm, &info));
        assert_error(with(info.max_blocks + 1, 32, 0), ONEHOP_ERR_ARGUMENT, "max_blocks");
        assert_error(with(dim3(1, 0), 32, 0), ONEHOP_ERR_ARGUMENT, "y and z");
        assert_error(with(1, 48, 0), ONEHOP_ERR_ARGUMENT, "48 threads");
        assert_error(with(1, 32, 1 << 20), ONEHOP_ERR_ARGUMENT, "shared memory");
        assert_error(onehop_launch(&other, rank.comm, rank.stream), ONEHOP_ERR_UNSUPPORTED,
                     "another onehop/device.cuh");
        assert_error(onehop_launch(nullptr, rank.comm, rank.stream), ONEHOP_ERR_ARGUMENT, "null");
    });
    each_rank([](Rank &rank) { assert_ok(sum_floats(rank)); });
    assert_sums(inputs);
}

static void a_refusal_on_one_rank_is_a_mismatch(void **)
{
    each_rank([](Rank &rank) {
        assert_int_equal(launch(rank, sum<float>, 1, rank.number == 1 ? 33 : 32, 4, -1),
                         rank.number == 1 ? ONEHOP_ERR_ARGUMENT : ONEHOP_OK);
    });
    assert_ok(cudaSetDevice(ranks[0].device));
    assert_failed_output(ranks[0], 0, 4);
    assert_error(onehop_comm_status(ranks[0].comm), ONEHOP_ERR_MISMATCH, "rank 1 had a call");
}

static void a_cpu_communicator_refuses(void **)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    Rank rank = {};

    config.device = ONEHOP_DEVICE_CPU;
    assert_ok(onehop_comm_create(&config, &rank.comm));
    assert_error(sum_floats(rank), ONEHOP_ERR_UNSUPPORTED, "cannot run a kernel");
    assert_ok(onehop_comm_destroy(rank.comm));
}

int main(int argc, char **argv)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, join, leave)
    const CMUnitTest tests[] = {
        TEST(data_is_summed_to_the_bits_of_the_reference_and_the_library),
        TEST(data_of_several_calls_in_a_kernel_is_summed_in_registers),
        TEST(data_is_gathered_unchanged),
        TEST(data_is_summed_by_one_block_of_several),
        TEST(kernels_keep_their_order_across_streams_and_in_a_group),
        TEST(a_graph_is_counted_and_outlasts_a_suspend),
        TEST(a_mismatch_in_the_last_block_alone_is_named),
        TEST(a_call_too_many_is_not_taken_for_the_next_kernels),
        TEST(a_kernel_is_not_taken_for_one_of_the_librarys),
        TEST(a_rank_that_never_comes_is_named),
        TEST(a_launch_that_breaks_a_rule_is_refused_and_does_no_harm),
        TEST(a_refusal_on_one_rank_is_a_mismatch),
        cmocka_unit_test(a_cpu_communicator_refuses),
    };

    ranks.resize(std::stoi(argv[1]));
    cmocka_set_test_filter(argc > 2 ? argv[2] : "*");
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
