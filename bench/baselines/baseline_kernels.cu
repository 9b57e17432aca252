// Block b talks only to block b of the peers, and which block owns a byte never depends on the
// message's size. So each block keeps an epoch of its own.
#include <stddef.h>

#include "bench/baselines/arguments.h"

namespace
{

constexpr int peers_at_once = 8;

// Sums of pairs of bf16, in fp32. Adding to -0 changes no value.
template <int Words>
struct Sum {
    float low[Words], high[Words];

    OH_DEVICE Sum()
    {
        for (int i = 0; i < Words; i++)
            low[i] = high[i] = -0.0F;
    }

    OH_DEVICE void add(int i, uint32_t pair)
    {
        low[i] += __uint_as_float(pair << 16);
        high[i] += __uint_as_float(pair & 0xffff0000);
    }

    OH_DEVICE uint32_t rounded(int i) const
    {
        return ptx::to_bf16_pair(low[i], high[i]);
    }
};

template <uint32_t Bytes, class Body>
OH_DEVICE void for_each_offset(const baseline_arguments &call, Body body)
{
#pragma unroll 1
    for (uint32_t at = (blockIdx.x * BASELINE_THREADS + threadIdx.x) * Bytes; at < call.bytes;
         at += gridDim.x * BASELINE_THREADS * Bytes)
        body(at);
}

// One thread for each peer. The first barrier publishes the inputs; the second only says that they
// have been read, so it needs no fence.
template <bool First>
OH_DEVICE void barrier(const baseline_arguments &call, uint32_t epoch)
{
    const uint32_t arrivals = offsetof(baseline_control, arrivals) +
                              (First * BASELINE_MAX_BLOCKS + blockIdx.x) * ONEHOP_MAX_RANKS * 4;

    __syncthreads();
    if (threadIdx.x < call.world_size) {
        const uint64_t theirs = call.buffers[threadIdx.x] + arrivals + call.rank * 4;
        const uint64_t ours = call.buffers[call.rank] + arrivals + threadIdx.x * 4;
        if (First)
            ptx::push_release(theirs, epoch);
        else
            ptx::push(theirs, epoch);
        bench_wait(call.timeout, [&] {
            return (First ? ptx::acquire_word(ours) : ptx::poll_word(ours)) == epoch;
        });
    }
    if (First)
        __syncthreads();
}

OH_DEVICE Vector pull_and_sum(const baseline_arguments &call, uint32_t offset)
{
    Sum<4> sum;
#pragma unroll 1
    for (uint32_t first = 0; first < call.world_size; first += peers_at_once) {
        Vector pulled[peers_at_once];
#pragma unroll
        for (int i = 0; i < peers_at_once; i++)
            if (first + i < call.world_size)
                pulled[i] = ptx::load(call.buffers[first + i] + offset);
#pragma unroll
        for (int i = 0; i < peers_at_once; i++)
            if (first + i < call.world_size)
                for (int word = 0; word < 4; word++)
                    sum.add(word, pulled[i].words[word]);
    }
    return {{sum.rounded(0), sum.rounded(1), sum.rounded(2), sum.rounded(3)}};
}

// Two words of data, each in the low half of a pair whose high half is the epoch.
struct Line {
    uint64_t pairs[2];
};

// `lines` is this thread's line in rank 0's slot.
OH_DEVICE Sum<2> await_and_sum(const baseline_arguments &call, uint64_t lines, const Line &own,
                               uint32_t epoch)
{
    Sum<2> sum;
#pragma unroll 1
    for (uint32_t first = 0; first < call.world_size; first += peers_at_once) {
        Line got[peers_at_once];
#pragma unroll
        for (int i = 0; i < peers_at_once; i++)
            got[i] = own;
        bench_wait(call.timeout, [&] {
#pragma unroll
            for (int i = 0; i < peers_at_once; i++)
                if (first + i < call.world_size && first + i != call.rank)
                    ptx::poll_pairs(lines + uint64_t{first + i} * (2 * call.capacity),
                                    got[i].pairs[0], got[i].pairs[1]);
            uint32_t stale = 0;
#pragma unroll
            for (int i = 0; i < peers_at_once; i++)
                for (uint64_t pair : got[i].pairs)
                    stale |= static_cast<uint32_t>(pair >> 32) ^ epoch;
            return !stale;
        });
#pragma unroll
        for (int i = 0; i < peers_at_once; i++)
            if (first + i < call.world_size)
                for (int word = 0; word < 2; word++)
                    sum.add(word, static_cast<uint32_t>(got[i].pairs[word]));
    }
    return sum;
}

} // namespace

extern "C" __global__ void __launch_bounds__(BASELINE_THREADS)
    baseline_pull(const __grid_constant__ baseline_arguments call)
{
    const uint64_t own = call.buffers[call.rank];
    const uint64_t counter = own + offsetof(baseline_control, pull_epochs) + blockIdx.x * 4;
    const uint32_t epoch = ptx::load_word(counter) + 1;

    for_each_offset<BASELINE_PULL_BYTES>(call, [&](uint32_t at) {
        ptx::store(own + sizeof(baseline_control) + at, ptx::load(call.send + at));
    });
    barrier<true>(call, epoch);
    for_each_offset<BASELINE_PULL_BYTES>(call, [&](uint32_t at) {
        ptx::store(call.recv + at, pull_and_sum(call, sizeof(baseline_control) + at));
    });
    barrier<false>(call, epoch);
    if (threadIdx.x == 0)
        ptx::store_word(counter, epoch);
}

// Two stages are enough: a peer reuses one only after it has heard from us in the call between.
extern "C" __global__ void __launch_bounds__(BASELINE_THREADS)
    baseline_flags(const __grid_constant__ baseline_arguments call)
{
    const uint64_t own = call.buffers[call.rank];
    const uint64_t counter = own + offsetof(baseline_control, flags_epochs) + blockIdx.x * 4;
    const uint32_t epoch = ptx::load_word(counter) + 1;
    const uint64_t slot_bytes = 2 * call.capacity;

    for_each_offset<BASELINE_FLAGS_BYTES>(call, [&](uint32_t at) {
        const uint2 data = *reinterpret_cast<const uint2 *>(call.send + at);
        const Line line = {{uint64_t{epoch} << 32 | data.x, uint64_t{epoch} << 32 | data.y}};
        const uint64_t lines = sizeof(baseline_control) + call.capacity +
                               (epoch & 1) * call.world_size * slot_bytes + 2 * at;
        for (uint32_t step = 1; step < call.world_size; step++) {
            uint32_t peer = call.rank + step;
            peer -= peer < call.world_size ? 0 : call.world_size;
            ptx::push_pairs(call.buffers[peer] + lines + call.rank * slot_bytes, line.pairs[0],
                            line.pairs[1]);
        }
        const Sum<2> sum = await_and_sum(call, own + lines, line, epoch);
        ptx::store_pair(call.recv + at, sum.rounded(0), sum.rounded(1));
    });
    __syncthreads();
    if (threadIdx.x == 0)
        ptx::store_word(counter, epoch);
}
