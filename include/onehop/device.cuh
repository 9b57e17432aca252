// Collectives inside a kernel of your own, in C++17. docs/device.md has an example.
//
// Kernels.  The first parameter is a Handle, and onehop::launch starts the kernel. It is one call
//           of the communicator, and all that onehop.h says of calls holds for it.
// Lanes.    Block x exchanges only with block x of the other ranks. Those blocks make the same
//           calls in the same order, and at least one. Counts may differ from block to block.
// Blocks.   A block has one dimension, and 1 to 32 whole warps. All its threads make each call
//           together, as they would __syncthreads(). No shared memory or named barrier is taken.
// Grids.    A block waits for its peers, so all those that make calls must be resident at once:
//           x is at most onehop_info.max_blocks. A grid may have further blocks in y and z. Of
//           those with the same x, exactly one makes the calls, and none may wait for another.
// Checks.   A launch that breaks a rule of size is refused. Ranks that differ in x, threads, calls,
//           counts or types get ONEHOP_ERR_MISMATCH.
// Releases. These names are stable, and the protocol is not: rebuild for each release. A library
//           refuses a kernel that was built with another one's header.
//
// onehop::detail, and names that start with oh_ or OH_, are not for users.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <onehop/detail/digest.h>

#include "detail/steps.cuh"

namespace onehop
{

// Code that was built with two different headers shares no symbol.
inline namespace OH_PROTOCOL_NAMESPACE
{

// A kernel takes it by value, and passes it on by reference.
class Handle
{
    friend class Block;
    oh_handle state;
};

class Block
{
  public:
    // For all threads. Make it at the kernel's start, so that its loads are over by the first call.
    OH_DEVICE explicit Block(Handle &handle) : state(handle.state), lane(after_earlier_calls()) {}
    Block(const Block &) = delete;

    OH_DEVICE ~Block()
    {
        if (lane.has_failed())
            detail::end_without_result(state.call);
    }

    OH_DEVICE int rank() const
    {
        return state.call.rank;
    }

    OH_DEVICE int world_size() const
    {
        return state.call.world_size;
    }

    // After a call, the same in all threads. Results are then bytes of 0xff, which is a NaN, and
    // onehop_comm_status tells the host why. Later calls must still be made, and fail at once.
    OH_DEVICE bool has_failed() const
    {
        return lane.has_failed();
    }

    // Replaces each of a thread's values with its sum over the ranks. T is float, __half or
    // __nv_bfloat16. The bits are those of onehop_all_reduce, under --use_fast_math too.
    template <class T, int N>
    OH_DEVICE void all_reduce(T (&values)[N])
    {
        static_assert(sizeof values <= 128, "a thread can sum up to 128 bytes in one call");
        Vector vectors[(sizeof values + sizeof(Vector) - 1) / sizeof(Vector)] = {};

        start_call(ONEHOP_ALL_REDUCE, dtype_of<T>(), N * blockDim.x, N);
        memcpy(vectors, values, sizeof values);
        sum<T>(vectors, blockDim.x);
        memcpy(static_cast<void *>(values), vectors, sizeof values);
    }

    // For each i below `count`, one thread calls load(i) once, and then store(i, the sum) once.
    // `load` returns one of those types. The call starts and ends with a block barrier, so both may
    // use shared memory. It takes one hop for each 16 bytes per thread.
    template <class Load, class Store>
    OH_DEVICE void all_reduce(uint32_t count, Load load, Store store)
    {
        using T = std::decay_t<decltype(load(count))>;

        start_call(ONEHOP_ALL_REDUCE, dtype_of<T>(), count, 0);
        each_pass<T>(count, load, [&](Vector(&own)[1], uint32_t threads, auto unpack) {
            sum<T>(own, threads);
            unpack(own[0], store);
        });
    }

    // Likewise, with store(rank, i, that rank's value) for every rank, and any type of 1, 2, 4, 8
    // or 16 bytes. If the call fails, a value may be stored again, as bytes of 0xff.
    template <class Load, class Store>
    OH_DEVICE void all_gather(uint32_t count, Load load, Store store)
    {
        using T = std::decay_t<decltype(load(count))>;

        start_call(ONEHOP_ALL_GATHER, ONEHOP_U8, count, sizeof(T));
        each_pass<T>(count, load, [&](Vector(&own)[1], uint32_t threads, auto unpack) {
            auto keep = [&](int from, const Vector &v) {
                unpack(v, [&](uint32_t i, const T &value) { store(from, i, value); });
            };
            exchange(own, threads,
                     [&](Vector &v, uint32_t index) { detail::collect(lane, index, v, keep); });
            OH_NO_UNROLL
            for (int from = 0; has_failed() && from < world_size(); from++)
                keep(from, detail::splat(~0u));
        });
    }

  private:
    using Vector = detail::Vector;

    oh_handle &state;
    detail::Lane lane;

    // A thread of an earlier Block has written the epoch that this one loads.
    OH_DEVICE const oh_arguments &after_earlier_calls() const
    {
        if (state.has_exchanged)
            __syncthreads();
        return state.call;
    }

    template <class T>
    static OH_DEVICE constexpr onehop_dtype dtype_of()
    {
        constexpr bool is_f16 = std::is_same_v<T, __half>;
        constexpr bool is_bf16 = std::is_same_v<T, __nv_bfloat16>;
        static_assert(is_f16 || is_bf16 || std::is_same_v<T, float>,
                      "all_reduce takes float, __half and __nv_bfloat16");
        return is_f16 ? ONEHOP_F16 : is_bf16 ? ONEHOP_BF16 : ONEHOP_F32;
    }

    // The host has put the grid in the header. The library's describe_call_in_kernel reads it all.
    OH_DEVICE void start_call(onehop_collective collective, onehop_dtype dtype, uint32_t count,
                              uint32_t width)
    {
        uint32_t(&words)[4] = state.call.header.words;

        words[0] = count % (1u << 30);
        words[1] = (words[1] & ~3u) | count >> 30;
        words[2] = dtype | collective << 4 | width << 7 | ++state.calls % (1u << 15) << 14;
    }

    // The block's first `threads` push their vectors, and run take(vector, its index in the slot).
    // That is one round, unless max_buffer_bytes has made the slots small.
    template <int N, class Take>
    OH_DEVICE void exchange(Vector (&vectors)[N], uint32_t threads, Take take)
    {
        const uint32_t most = state.call.round_vectors / N;
        uint32_t first = 0;

        OH_NO_UNROLL
        do {
            const uint32_t taking_part = ::min(most, threads - first), place = threadIdx.x - first;
            auto each = [&](auto use) {
                OH_UNROLL
                for (int i = 0; i < N; i++)
                    use(vectors[i], i * taking_part + place);
            };
            auto send = [&] {
                const auto peers = lane.all_peers();
                each([&](const Vector &v, uint32_t index) { lane.push_to_all(peers, index, v); });
            };
            lane.round_of_all(!state.has_exchanged, place < taking_part, send, [&] { each(take); });
            state.has_exchanged = true;
            first += most;
        } while (first < threads);
    }

    template <class T, int N>
    OH_DEVICE void sum(Vector (&vectors)[N], uint32_t threads)
    {
        using Format = std::conditional_t<
            dtype_of<T>() == ONEHOP_F32, detail::F32,
            std::conditional_t<dtype_of<T>() == ONEHOP_F16, detail::F16, detail::BF16>>;

        OH_UNROLL
        for (Vector &v : vectors)
            v = detail::as_term(v);
        exchange(vectors, threads, [&](Vector &v, uint32_t index) {
            v = detail::reduce<detail::Sum<Format, OH_STACK_LEVELS>>(lane, index, v);
        });
        OH_UNROLL
        for (Vector &v : vectors)
            v = has_failed() ? detail::splat(~0u) : v;
    }

    // Loads a vector for each thread at a time, and runs pass(it, the threads that have one,
    // unpack). unpack(vector, use) calls use(i, value) for those elements that the thread loaded.
    template <class T, class Load, class Pass>
    OH_DEVICE void each_pass(uint32_t count, Load &load, Pass pass)
    {
        static_assert(sizeof(Vector) % sizeof(T) == 0, "a value has 1, 2, 4, 8 or 16 bytes");
        constexpr uint32_t each = sizeof(Vector) / sizeof(T);
        using Values = detail::Values<T, each>;
        uint32_t first = 0;

        __syncthreads();
        OH_NO_UNROLL
        do {
            const uint32_t length = ::min(count - first, each * blockDim.x);
            const uint32_t start = each * threadIdx.x;
            Values loaded = {};
            Vector own[1];

            OH_UNROLL
            for (uint32_t i = 0; i < each; i++)
                if (start + i < length)
                    loaded.at[i] = load(first + start + i);
            memcpy(own, &loaded, sizeof own);
            pass(own, (length + each - 1) / each, [&](const Vector &v, auto &&use) {
                Values values;
                memcpy(static_cast<void *>(&values), &v, sizeof v);
                OH_UNROLL
                for (uint32_t i = 0; i < each; i++)
                    if (start + i < length)
                        use(first + start + i, values.at[i]);
            });
            first += length;
        } while (first < count);
        __syncthreads();
    }
};

// Like kernel<<<grid, threads, shared_bytes, stream>>>(a handle, arguments...), with the
// communicator's device current. The arguments may take up to ONEHOP_MAX_ARGUMENT_BYTES.
template <class... Parameters>
onehop_status launch(void (*kernel)(Handle, Parameters...), dim3 grid, unsigned threads,
                     size_t shared_bytes, onehop_comm *comm, cudaStream_t stream,
                     const std::remove_cv_t<Parameters> &...arguments)
{
    const void *const addresses[] = {&arguments..., nullptr};
    const size_t sizes[] = {sizeof(Parameters)..., 0};
    cudaFunction_t function = nullptr;

    // If this fails, the library refuses the null function, so that the call still takes its turn.
    if (cudaGetFuncBySymbol(&function, reinterpret_cast<const void *>(kernel)) != cudaSuccess)
        function = nullptr;
    const onehop_kernel call = {sizeof call,
                                OH_PROTOCOL_DIGEST,
                                function,
                                {grid.x, grid.y, grid.z},
                                threads,
                                shared_bytes,
                                sizeof...(Parameters),
                                addresses,
                                sizes};
    return onehop_launch(&call, comm, stream);
}

} // namespace OH_PROTOCOL_NAMESPACE
} // namespace onehop
