// The four steps that the collectives are made of, and the all-reduces made of them.
//
// Small: the round has at most one vector per data thread and is the kernel's only one, so no loop
// stands between the kernel's start and its first push.
#pragma once

#include "lane.cuh"
#include "reduce.cuh"

template <bool Small, class Use>
OH_DEVICE void each_vector(const oh_arguments &args, uint32_t count, Use use)
{
    OH_NO_UNROLL
    for (uint32_t i = threadIdx.x; i < count; i += args.data_threads) {
        use(i);
        if (Small)
            break;
    }
}

// Sends `count` vectors of `source` to every peer, with the next load in flight during each push.
template <bool Small, class Source>
OH_DEVICE void broadcast(Lane &lane, const Source &source, uint32_t count)
{
    if (threadIdx.x >= count)
        return;
    Vector next = source.load(threadIdx.x);
    each_vector<Small>(lane.args, count, [&](uint32_t i) {
        Vector v = next;
        if (!Small && i + lane.args.data_threads < count)
            next = source.load(i + lane.args.data_threads);
        lane.push_to_all(i, v);
    });
}

// Sends load(peer) to each peer, as vector `index`.
template <int Batch, class Load>
OH_DEVICE void scatter(Lane &lane, uint32_t index, Load load)
{
    const uint32_t world_size = lane.args.world_size;
    auto load_at = [&](uint32_t distance) {
        uint32_t peer = lane.args.rank + 1 + distance;
        return load(min(peer, peer - world_size));
    };
    // Whether the batch was plain data, and has been sent.
    auto push_batch = [&](uint32_t first) {
        Vector vectors[Batch] = {};
        OH_UNROLL
        for (int i = 0; i < Batch; i++)
            if (first + i + 1 < world_size)
                vectors[i] = load_at(first + i);
        return lane.push_if_plain<Batch>(first, index, [&](int i) { return vectors[i]; });
    };

    // Outside a loop, the first loads cannot be made to wait for the epoch.
    uint32_t sent = 0;
    if (push_batch(0)) {
        OH_NO_UNROLL
        for (sent = Batch; sent + 1 < world_size && push_batch(sent); sent += Batch)
            continue;
    }
    OH_NO_UNROLL
    for (; sent + 1 < world_size; sent++)
        lane.push(sent, index, load_at(sent));
}

// Hands use(first rank, vectors, how many) every rank's vector `index`, a batch at a time.
template <int Batch, class Use>
OH_DEVICE void receive(Lane &lane, uint32_t index, const Vector &own, Use use)
{
    uint32_t first = 0;
    OH_NO_UNROLL
    do {
        Vector vectors[Batch];
        Lane::Taken taken = lane.await(first, index, own, vectors);
        if (first + Batch >= lane.args.world_size)
            lane.heard_from_all();
        lane.clear<Batch>(taken);
        use(first, vectors, min(lane.args.world_size - first, Batch));
        first += Batch;
    } while (first < lane.args.world_size);
}

template <class Reducer>
OH_DEVICE Vector reduce(Lane &lane, uint32_t index, const Vector &own)
{
    Reducer reducer(lane.args);
    receive<Reducer::batch>(lane, index, own, [&](uint32_t, auto &vectors, uint32_t present) {
        reducer.fold(vectors, present);
    });
    return reducer.result();
}

// Hands store(rank, vector) every rank's vector `index`.
template <int Batch, class Store>
OH_DEVICE void collect(Lane &lane, uint32_t index, const Vector &own, Store store)
{
    receive<Batch>(lane, index, own, [&](uint32_t first, auto &vectors, uint32_t present) {
        OH_UNROLL
        for (int i = 0; i < Batch; i++)
            if (i < present && !lane.has_failed())
                store(first + i, vectors[i]);
    });
}

template <class Reducer, bool Small, class Source, class Sink>
OH_DEVICE void one_shot(Lane &lane, const Source &source, const Sink &sink, uint32_t count)
{
    broadcast<Small>(lane, source, count);
    each_vector<Small>(lane.args, count, [&](uint32_t i) {
        Vector result = reduce<Reducer>(lane, i, source.load(i));
        if (!lane.has_failed())
            sink.store(i, result);
    });
}

// Each rank reduces one shard of the round's vectors, and then all gather. The two halves use
// different parts of a slot, so nothing has to be ordered between them.
template <class Reducer, bool Small, class Source, class Sink>
OH_DEVICE void two_shot(Lane &lane, const Source &source, const Sink &sink, uint32_t count)
{
    const oh_arguments &args = lane.args;
    const uint32_t shard = __umulhi(2 * (count + args.world_size - 1), args.shard_factor);
    auto load = [&](uint32_t rank, uint32_t i) {
        return rank * shard + i < count ? source.load(rank * shard + i) : splat(0);
    };
    auto store = [&](uint32_t rank, uint32_t i, const Vector &v) {
        if (rank * shard + i < count && !lane.has_failed())
            sink.store(rank * shard + i, v);
    };

    each_vector<Small>(args, shard, [&](uint32_t i) {
        scatter<Reducer::batch>(lane, i, [&](uint32_t peer) { return load(peer, i); });
    });
    each_vector<Small>(args, shard, [&](uint32_t i) {
        Vector result = reduce<Reducer>(lane, i, load(args.rank, i));
        lane.push_to_all(args.half_slot + i, result);
        store(args.rank, i, result);
    });
    each_vector<Small>(args, shard, [&](uint32_t i) {
        collect<Reducer::batch>(lane, args.half_slot + i, splat(0),
                                [&](uint32_t rank, const Vector &v) {
                                    if (rank != args.rank)
                                        store(rank, i, v);
                                });
    });
}

// A plain collective's kernel: runs exchange(lane, input, output, count) on each round's stretch of
// this lane's share. The output has `parts` parts of args.bytes each.
template <bool Whole, bool Small, class Exchange>
OH_DEVICE void run_rounds(const oh_arguments &args, uint32_t parts, Exchange exchange)
{
    using Index = std::conditional_t<Small, uint32_t, uint64_t>;
    const Span<Whole> input{args.input, args.bytes}, output{args.output, args.bytes};
    const Index total = (static_cast<Index>(args.bytes) + OH_VECTOR_BYTES - 1) / OH_VECTOR_BYTES;
    const Index begin = blockIdx.x * static_cast<Index>(args.lane_vectors);
    const Index end = min(begin + static_cast<Index>(args.lane_vectors), total);
    Lane lane(args);

    for (Index at = begin;; at += args.round_vectors) {
        bool is_last = Small || end - at <= args.round_vectors;
        uint32_t count = is_last ? end - at : args.round_vectors;
        lane.round(at == begin, is_last,
                   [&] { exchange(lane, input.from(at), output.from(at), count); });
        if (is_last || lane.has_failed())
            break;
    }

    if (lane.has_failed() && is_floating_point(args.dtype)) {
        uint64_t bytes = min(output.from(begin).bytes, args.lane_vectors * OH_VECTOR_BYTES);
        OH_NO_UNROLL
        for (uint32_t part = 0; part < parts; part++)
            fill_with_nan(output.from(begin).part(part, args.bytes).address, bytes);
    }
}

// One block of the largest size on an SM leaves 96 registers a thread.
#define OH_KERNEL(name, ...)                                                                       \
    extern "C" __global__ void __launch_bounds__(OH_MAX_BLOCK_THREADS, 1)                          \
        oh_##name(const __grid_constant__ oh_arguments args)                                       \
    {                                                                                              \
        __VA_ARGS__(args);                                                                         \
    }

// The kernels of OH_REDUCING_KERNELS, from body<Reducer, Whole, Small>.
#define OH_DEFINE_REDUCING_KERNELS(family, body)                                                   \
    OH_KERNEL(family##_any, body<AnyReduction, false, false>)                                      \
    OH_KERNEL(family##_f16, body<Sum<F16>, true, false>)                                           \
    OH_KERNEL(family##_f32, body<Sum<F32>, true, false>)                                           \
    OH_KERNEL(family##_bf16, body<Sum<BF16>, true, false>)                                         \
    OH_KERNEL(family##_f16_small, body<Sum<F16>, true, true>)                                      \
    OH_KERNEL(family##_f32_small, body<Sum<F32>, true, true>)                                      \
    OH_KERNEL(family##_bf16_small, body<Sum<BF16>, true, true>)
