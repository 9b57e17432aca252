// The kernels around a timed replay, and the empty ones.
#include "bench/cuda/wait.h"
#include "bench/run/tensor.h"

namespace
{

// The grid's y is the call. Visits whole vectors where the buffer and the pattern line up for them,
// and single elements elsewhere.
template <class OnVector, class OnElement>
OH_DEVICE void visit(const bench_tensor &tensor, OnVector on_vector, OnElement on_element)
{
    const uint64_t thread = blockIdx.x * blockDim.x + threadIdx.x;
    const uint64_t threads = gridDim.x * blockDim.x;
    const uint64_t data = reinterpret_cast<uint64_t>(tensor.data) + blockIdx.y * tensor.stride;
    const uint64_t pattern = reinterpret_cast<uint64_t>(tensor.pattern);
    const uint64_t start = bench_position(&tensor, blockIdx.y, 0);
    const bool lined_up =
        (data | pattern | start | tensor.period | tensor.part_bytes) % sizeof(Vector) == 0;
    const uint64_t vector_bytes = lined_up ? tensor.bytes / sizeof(Vector) * sizeof(Vector) : 0;

#pragma unroll 1
    for (uint64_t at = thread * sizeof(Vector); at < vector_bytes; at += threads * sizeof(Vector))
        on_vector(data + at, pattern + bench_position(&tensor, blockIdx.y, at), at);
#pragma unroll 1
    for (uint64_t at = vector_bytes + thread * tensor.element_bytes; at < tensor.bytes;
         at += threads * tensor.element_bytes)
        on_element(data + at, pattern + bench_position(&tensor, blockIdx.y, at), at);
}

} // namespace

extern "C" __global__ void bench_fill(const __grid_constant__ bench_tensor tensor)
{
    visit(
        tensor, [](uint64_t data, uint64_t from, uint64_t) { ptx::store(data, ptx::load(from)); },
        [&](uint64_t data, uint64_t from, uint64_t) {
#pragma unroll 1
            for (uint32_t i = 0; i < tensor.element_bytes; i++)
                ptx::store_byte(data + i, ptx::load_byte(from + i));
        });
}

// Any one of the wrong places ends up in *wrong.
extern "C" __global__ void bench_check(const __grid_constant__ bench_tensor tensor,
                                       volatile uint64_t *wrong)
{
    uint64_t place = 0;
    auto check_element = [&](uint64_t, uint64_t, uint64_t at) {
        if (!place && bench_is_wrong(&tensor, blockIdx.y, at))
            place = bench_place(blockIdx.y, at / tensor.element_bytes);
    };
    auto check_vector = [&](uint64_t data, uint64_t expected, uint64_t at) {
        Vector a = ptx::load(data);
        Vector b = ptx::load(expected);
        uint32_t difference = 0;
        for (int i = 0; i < 4; i++)
            difference |= a.words[i] ^ b.words[i];
        if (!difference)
            return;
#pragma unroll 1
        for (uint32_t i = 0; i < sizeof(Vector); i += tensor.element_bytes)
            check_element(0, 0, at + i);
    };

    visit(tensor, check_vector, check_element);
    if (place)
        *wrong = place;
}

// Holds the stream back until the host has enqueued what follows.
extern "C" __global__ void bench_gate(uint64_t gate, uint32_t ticket,
                                      const __grid_constant__ bench_timeout timeout)
{
    bench_wait(timeout, [&] { return ptx::poll_word(gate) == ticket; });
}

extern "C" __global__ void bench_empty() {}

// The least that a kernel does to take part in a chain of dependent launches.
extern "C" __global__ void bench_empty_dependent()
{
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
}
