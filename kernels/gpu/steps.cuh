// The four steps that the collectives are made of, the all-reduce, and a kernel's loop of rounds.
//
// Small: the round has at most one vector per data thread and is the kernel's only one, so no loop
// stands between the kernel's start and its first push.
//
// A source has load(i) and a sink store(i, vector). A source `is_computed` if a load is much code
// and many registers; the steps then make one at a time.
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

// Which ranks take part in a step, unless the call is uneven.
struct Everyone {
    OH_DEVICE bool operator()(uint32_t) const
    {
        return true;
    }
};

// Sends `count` vectors of `source` to every peer, with the next load in flight during each push.
template <bool Small, class Source>
OH_DEVICE void send_to_all(Lane &lane, const Source &source, uint32_t count)
{
    if (threadIdx.x >= count)
        return;
    const auto peers = lane.all_peers();
    Vector next = Source::is_computed ? Vector() : source.load(threadIdx.x);
    each_vector<Small>(lane.args, count, [&](uint32_t i) {
        Vector v = Source::is_computed ? source.load(i) : next;
        if (!Small && !Source::is_computed && i + lane.args.data_threads < count)
            next = source.load(i + lane.args.data_threads);
        lane.push_to_all(peers, i, v);
    });
}

// Sends load(peer), as vector `index`, to each peer that wants one.
template <bool Whole, class Load, class Wants = Everyone>
OH_DEVICE void scatter(Lane &lane, uint32_t index, Load load, Wants wants = {})
{
    // A load that may be unaligned is long code.
    constexpr int batch = Whole ? OH_BATCH : OH_BATCH / 2;
    const uint32_t world_size = lane.args.world_size;
    auto rank_at = [&](uint32_t distance) {
        uint32_t peer = lane.args.rank + 1 + distance;
        return min(peer, peer - world_size);
    };
    auto is_sent = [&](uint32_t distance) {
        return distance + 1 < world_size && wants(rank_at(distance));
    };
    // Whether the batch was plain data, and has been sent.
    auto push_batch = [&](uint32_t first) {
        const auto peers = lane.peers<batch>(first);
        Vector vectors[batch] = {};
        OH_UNROLL
        for (int i = 0; i < batch; i++)
            if (is_sent(first + i))
                vectors[i] = load(rank_at(first + i));
        return lane.push_if_plain<batch>(
            peers.at, index, [&](int i) { return is_sent(first + i); },
            [&](int i) { return vectors[i]; });
    };

    // Outside a loop, the first loads cannot be made to wait for the epoch.
    uint32_t sent = 0;
    if (push_batch(0)) {
        OH_NO_UNROLL
        for (sent = batch; sent + 1 < world_size && push_batch(sent); sent += batch)
            continue;
    }
    OH_NO_UNROLL
    for (; sent + 1 < world_size; sent++)
        if (is_sent(sent))
            lane.push(lane.peer(sent), index, load(rank_at(sent)));
}

// Hands use(first rank, vectors, a bit for each sender) vector `index` of every rank that sends
// one, a batch at a time.
template <class Use, class Sends = Everyone>
OH_DEVICE void receive(Lane &lane, uint32_t index, const Vector &own, Use use, Sends sends = {})
{
    constexpr bool hears_all = std::is_same_v<Sends, Everyone>;
    uint32_t first = 0;
    OH_NO_UNROLL
    do {
        Vector vectors[OH_BATCH];
        uint32_t sending = hears_all ? ~0u : 0;
        OH_UNROLL
        for (int i = 0; i < OH_BATCH; i++)
            sending |= sends(first + i) << i;
        Lane::Taken taken = lane.await(first, index, own, vectors, sending);
        if (hears_all && first + OH_BATCH >= lane.args.world_size)
            lane.heard_from_all();
        lane.clear<OH_BATCH>(taken);
        use(first, vectors, sending);
        first += OH_BATCH;
    } while (first < lane.args.world_size);
}

template <class Reducer>
OH_DEVICE Vector reduce(Lane &lane, uint32_t index, const Vector &own)
{
    Reducer reducer(lane.args);
    receive(lane, index, own, [&](uint32_t first, auto &vectors, uint32_t) {
        reducer.fold(vectors, first, lane.args.world_size);
    });
    return reducer.result();
}

// Hands store(rank, vector) vector `index` of every rank that sends one.
template <class Store, class Sends = Everyone>
OH_DEVICE void collect(Lane &lane, uint32_t index, const Vector &own, Store store, Sends sends = {})
{
    auto store_batch = [&](uint32_t first, auto &vectors, uint32_t sending) {
        const uint32_t present = min(lane.args.world_size - first, OH_BATCH);
        OH_UNROLL
        for (int i = 0; i < OH_BATCH; i++)
            if (i < present && sending >> i & 1 && !lane.has_failed())
                store(first + i, vectors[i]);
    };
    receive(lane, index, own, store_batch, sends);
}

// In one shot, every rank reduces all of the round's vectors. In two, each reduces one shard of
// them, and then all gather; the two halves use different parts of a slot, so nothing has to be
// ordered between them. A kernel that has both algorithms has one copy of the reducer's code.
template <class Reducer, bool Small, class Source, class Sink>
OH_DEVICE void all_reduce_round(Lane &lane, bool is_two_shot, const Source &source,
                                const Sink &sink, uint32_t count)
{
    const oh_arguments &args = lane.args;
    const uint32_t shard =
        is_two_shot ? __umulhi(2 * (count + args.world_size - 1), args.shard_factor) : count;
    const uint32_t own_shard = is_two_shot ? args.rank : 0;
    auto load = [&](uint32_t rank, uint32_t i) {
        return rank * shard + i < count ? source.load(rank * shard + i) : splat(0);
    };
    auto store = [&](uint32_t rank, uint32_t i, const Vector &v) {
        if (rank * shard + i < count && !lane.has_failed())
            sink.store(rank * shard + i, v);
    };

    if (!is_two_shot) {
        send_to_all<Small>(lane, source, count);
    } else if constexpr (Source::is_computed) {
        each_vector<false>(args, shard * (args.world_size - 1), [&](uint32_t vector) {
            const uint32_t distance = vector / shard, i = vector % shard;
            const uint32_t rank = args.rank + 1 + distance;
            const uint64_t peer = lane.peer(distance);
            lane.push(peer, i, load(min(rank, rank - args.world_size), i));
        });
    } else {
        each_vector<Small>(args, shard, [&](uint32_t i) {
            scatter<Source::is_always_whole>(lane, i, [&](uint32_t peer) { return load(peer, i); });
        });
    }
    each_vector<Small>(args, shard, [&](uint32_t i) {
        // Only a small kernel has the registers to keep the addresses through the wait.
        const AllPeers kept = Small && is_two_shot ? lane.all_peers() : AllPeers();
        Vector result = reduce<Reducer>(lane, i, load(own_shard, i));
        if (is_two_shot)
            lane.push_to_all(Small ? kept : lane.all_peers(), args.half_slot + i, result);
        store(own_shard, i, result);
    });
    if (!is_two_shot)
        return;
    each_vector<Small>(args, shard, [&](uint32_t i) {
        collect(lane, args.half_slot + i, splat(0), [&](uint32_t rank, const Vector &v) {
            if (rank != args.rank)
                store(rank, i, v);
        });
    });
}

// A kernel: runs exchange(lane, first vector, count) on each round's stretch of this lane's share
// of the message. If that fails, it runs spoil(vector) on the whole share.
template <bool Small, class Exchange, class Spoil>
OH_DEVICE void run_rounds(const oh_arguments &args, Exchange exchange, Spoil spoil)
{
    using Index = std::conditional_t<Small, uint32_t, uint64_t>;
    const Index total = (static_cast<Index>(args.bytes) + OH_VECTOR_BYTES - 1) / OH_VECTOR_BYTES;
    const Index begin = blockIdx.x * static_cast<Index>(args.lane_vectors);
    const Index end = min(begin + static_cast<Index>(args.lane_vectors), total);
    Lane lane(args);

    for (Index at = begin;; at += args.round_vectors) {
        bool is_last = Small || end - at <= args.round_vectors;
        uint32_t count = is_last ? end - at : args.round_vectors;
        lane.round(at == begin, is_last, [&] { exchange(lane, at, count); });
        if (is_last || lane.has_failed())
            break;
    }

    if (lane.has_failed()) {
        OH_NO_UNROLL
        for (Index vector = begin + threadIdx.x; vector < end; vector += blockDim.x)
            spoil(vector);
        end_without_result(args);
    }
}

// The same for plain buffers, with exchange(lane, input, output, count). The output has `parts`
// parts of args.bytes each.
template <bool Whole, bool Small, class Exchange>
OH_DEVICE void run_even(const oh_arguments &args, uint32_t parts, Exchange exchange)
{
    const Span<Whole> input{args.input, args.bytes}, output{args.output, args.bytes};

    run_rounds<Small>(
        args,
        [&](Lane &lane, auto at, uint32_t count) {
            exchange(lane, input.from(at), output.from(at), count);
        },
        [&](uint64_t vector) {
            OH_NO_UNROLL
            for (uint32_t part = 0; part < parts; part++)
                output.from(vector).part(part, args.bytes).store(0, repeated(args.poison));
        });
}

// A row of list.h. One block of the largest size on an SM leaves 96 registers a thread.
#define OH_KERNEL(name, features, Arguments, ...)                                                  \
    extern "C" __global__ void __launch_bounds__(OH_MAX_BLOCK_THREADS, 1)                          \
        oh_##name(const __grid_constant__ Arguments args)                                          \
    {                                                                                              \
        __VA_ARGS__(args);                                                                         \
    }
