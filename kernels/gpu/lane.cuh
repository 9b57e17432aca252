// The lane protocol, as one thread sees it. docs/protocol.md gives the reasons, and test/model
// checks them. Every thread of the block goes through every round, whether or not it has failed.
#pragma once

#include "failure.cuh"

OH_DEVICE int32_t largest_word(const Vector &v)
{
    auto word = [&](int i) { return static_cast<int32_t>(v.words[i]); };
    return max(max(word(0), word(1)), max(word(2), word(3)));
}

// The buffers of N peers in a row.
template <int N>
struct Peers {
    uint64_t at[N];
};

// Where a push to all peers goes.
struct AllPeers {
    uint64_t multicast; // or 0
    Peers<OH_BATCH> nearest;
};

class Lane
{
  public:
    const oh_arguments &args;

    OH_DEVICE explicit Lane(const oh_arguments &arguments) : args(arguments)
    {
        ptx::wait_for_previous_kernel();
        epoch = ptx::load_on_device(state());
        failed = ptx::load_on_device(failed_flag(args));
        buffer = ptx::load_address<offsetof(oh_table, addresses.buffer)>(args.table);
    }

    // The same in all threads after a round.
    OH_DEVICE bool has_failed() const
    {
        return failed;
    }

    OH_DEVICE bool is_data_thread() const
    {
        return threadIdx.x < args.data_threads;
    }

    // One round, in which the data threads run `exchange`.
    template <class Exchange>
    OH_DEVICE void round(bool is_first, bool is_last, Exchange exchange)
    {
        if (__builtin_expect(is_data_thread(), 1))
            exchange();
        else
            control(is_first);
        // Our clears must land before a peer hears from us again. After the last round, the end of
        // the kernel sees to that, if they are in this GPU's memory.
        if (!is_last || args.in_host_memory)
            ptx::fence_system();
        failed = __syncthreads_or(failed) ? OH_FAILED : 0;
        epoch++;
        // The barrier has shown that every thread has read the old epoch.
        if (is_last && threadIdx.x == args.data_threads)
            ptx::store_pair(state(), epoch, epoch);
        heard_from_all();
    }

    // A dependent grid takes room while it is parked, which a peer's block might need. But a peer
    // that has pushed is running, so any thread that has heard from all may let the next grid in.
    OH_DEVICE void heard_from_all() const
    {
        ptx::let_next_kernel_start();
    }

    // The buffer of the peer that is `distance` + 1 ranks after us. Ask before the data is loaded,
    // so that both loads are in flight together with the epoch's.
    OH_DEVICE uint64_t peer(uint32_t distance) const
    {
        return ptx::load_address<peers_offset>(args.table + distance * sizeof(uint64_t));
    }

    // The same for N peers from `distance` on, which is a multiple of N.
    template <int N>
    OH_DEVICE Peers<N> peers(uint32_t distance) const
    {
        static_assert(N % 2 == 0 && ONEHOP_MAX_RANKS % N == 0);
        Peers<N> found;
        ptx::load_addresses<peers_offset, N>(args.table + distance * sizeof(uint64_t), found.at);
        return found;
    }

    OH_DEVICE AllPeers all_peers() const
    {
        return {multicast_address(), peers<OH_BATCH>(0)};
    }

    // Sends vector `index` of our slot to a peer.
    OH_DEVICE void push(uint64_t peer, uint32_t index, const Vector &v) const
    {
        send(index, v, [&](uint32_t at, auto value) { ptx::push(peer + at, value); });
    }

    // The same for those of N peers that want one, unless a vector needs an escape or the lane has
    // failed. One compare finds both, so no load can be put off until the failed flag has come.
    template <int N, class Wants, class VectorFor>
    OH_DEVICE bool push_if_plain(const uint64_t *peers, uint32_t index, Wants wants,
                                 VectorFor vector_for) const
    {
        int32_t largest = failed;
        each<N>(~0u, [&](int i) { largest = max(largest, largest_word(vector_for(i))); });
        each<N>(~0u, [&](int i) {
            ptx::push_if(largest < OH_ESCAPE & wants(i), peers[i] + offset(args.rank, index),
                         vector_for(i));
        });
        return largest < OH_ESCAPE;
    }

    OH_DEVICE void push_to_all(const AllPeers &all, uint32_t index, const Vector &v) const
    {
        constexpr int unrolled = OH_BATCH - 1;

        if (all.multicast)
            return send(index, v, [&](uint32_t at, auto value) {
                ptx::multicast(all.multicast + at, value);
            });
        const bool is_plain = push_if_plain<unrolled>(
            all.nearest.at, index, [&](int i) { return i + 1 < args.world_size; },
            [&](int) { return v; });
        const uint32_t sent = is_plain ? unrolled : 0;
        if (sent + 1 < args.world_size)
            send(index, v, [&](uint32_t at, auto value) {
                OH_NO_UNROLL
                for (uint32_t distance = sent; distance + 1 < args.world_size; distance++)
                    ptx::push(peer(distance) + at, value);
            });
    }

    // Slots that have been read: the address of the first, and a bit for each.
    struct Taken {
        uint64_t address;
        uint32_t senders;
    };

    // Waits for vector `index` from the N ranks from `first` on, or those of them with a bit in
    // `sending`. Our own slot, which multicast also writes, is not touched: that entry is `own`, as
    // are the others that have no sender.
    template <int N>
    OH_DEVICE Taken await(uint32_t first, uint32_t index, const Vector &own, Vector (&vectors)[N],
                          uint32_t sending = ~0u)
    {
        const uint32_t in_world = (1u << min(args.world_size - first, N)) - 1;
        const uint32_t us = __funnelshift_lc(0, 1, args.rank - first);
        const uint32_t senders = ptx::pinned(sending & in_world & ~us & ~failed);
        const uint64_t at = ptx::pinned(buffer + offset(first, index));
        const bool own_looks_empty = largest_word(own) == OH_EMPTY;
        Patience patience;
        Survey found = {~0u, 0, 0};

        each<N>(~0u, [&](int i) { vectors[i] = own; });
        for (;;) {
            int32_t largest = 0;
            each<N>(senders, [&](int i) { vectors[i] = ptx::poll(slot(at, i)); });
            each<N>(~0u, [&](int i) { largest = max(largest, largest_word(vectors[i])); });
            if (__builtin_expect(largest < OH_ESCAPE, 1))
                break;
            if (!found.missing) {
                restore(found, at, vectors);
                break;
            }
            bool is_due = patience.is_due();
            if (__builtin_expect(largest == OH_EMPTY && !own_looks_empty && !is_due, 1))
                continue;
            found = survey(senders, at);
            const bool gives_up =
                found.missing && is_due && !patience.look(args, epoch, first, found.missing);
            // They are polled again, so this frees their registers for the two steps above.
            each<N>(~0u, [&](int i) { vectors[i] = own; });
            if (gives_up) {
                failed = OH_FAILED;
                break;
            }
        }
        return {at, senders};
    }

    template <int N>
    OH_DEVICE void clear(Taken taken) const
    {
        each<N>(~0u, [&](int i) {
            ptx::push_if(taken.senders >> i & 1, slot(taken.address, i), splat(OH_EMPTY));
        });
    }

    // Waits until `has_come` says that `rank` has delivered.
    template <class HasCome>
    OH_DEVICE void await_from(uint32_t rank, HasCome has_come)
    {
        Patience patience;
        while (!failed && !has_come())
            if (patience.is_due() && !patience.look(args, epoch, rank, 1))
                failed = OH_FAILED;
    }

  private:
    static constexpr int peers_offset = offsetof(oh_table, addresses.peers);
    static constexpr uint32_t header_index = 0u - OH_LINE_VECTORS;

    uint32_t epoch;
    int32_t failed;
    uint64_t buffer;

    OH_DEVICE uint64_t state() const
    {
        return OH_TABLE(args, lanes) + blockIdx.x * sizeof(oh_table::lanes[0]);
    }

    OH_DEVICE uint64_t multicast_address() const
    {
        constexpr int at = offsetof(oh_table, addresses.multicast);
        return ptx::has_multicast ? ptx::load_address<at>(args.table) : 0;
    }

    // Where `sender`'s vector `index` of this round lies in any rank's buffer.
    OH_DEVICE uint32_t offset(uint32_t sender, uint32_t index) const
    {
        uint32_t line = (index + OH_LINE_VECTORS) / OH_LINE_VECTORS;
        uint32_t in_stage = (line * args.world_size + sender) * OH_LINE_BYTES +
                            index % OH_LINE_VECTORS * OH_VECTOR_BYTES;
        return (2 * blockIdx.x + (epoch & 1)) * args.stage_bytes + in_stage;
    }

    OH_DEVICE uint32_t side_offset(uint32_t at) const
    {
        return args.side_offset + at / 4;
    }

    // In our own buffer: the vector `i` senders on from the one at `at`, and its side word.
    static OH_DEVICE uint64_t slot(uint64_t at, uint32_t i)
    {
        return at + i * OH_LINE_BYTES;
    }

    OH_DEVICE uint64_t side_word(uint64_t at, uint32_t i) const
    {
        return buffer + side_offset(slot(at, i) - buffer);
    }

    template <int N, class Use>
    static OH_DEVICE void each(uint32_t set, Use use)
    {
        OH_UNROLL
        for (int i = 0; i < N; i++)
            if (set >> i & 1)
                use(i);
    }

    // A reserved word travels as ESCAPE; bit w of the side word says that word w was EMPTY.
    template <class Store>
    OH_DEVICE void send(uint32_t index, Vector v, Store store) const
    {
        const uint32_t at = offset(args.rank, index);

        if (__builtin_expect(max(largest_word(v), failed) >= OH_ESCAPE, 0)) {
            if (failed)
                return;
            uint32_t side = 0;
            OH_UNROLL
            for (int w = 0; w < 4; w++) {
                side |= (v.words[w] == OH_EMPTY) << w;
                v.words[w] = min(static_cast<int32_t>(v.words[w]), OH_ESCAPE);
            }
            store(side_offset(at), side);
        }
        store(at, v);
    }

    // A bit per sender, and each sender's side word in four bits.
    struct Survey {
        uint32_t missing, escaped, sides;
    };

    // A fresh look at the senders one by one, side words included.
    OH_DEVICE Survey survey(uint32_t senders, uint64_t at) const
    {
        Survey found = {};
        OH_NO_UNROLL
        for (; senders; senders &= senders - 1) {
            uint32_t i = __ffs(senders) - 1;
            int32_t word = largest_word(ptx::poll(slot(at, i)));
            if (word == OH_ESCAPE) {
                word = ptx::poll_word(side_word(at, i));
                found.escaped |= 1 << i;
                found.sides |= word << 4 * i;
            }
            found.missing |= (word == OH_EMPTY) << i;
        }
        return found;
    }

    // Undoes the escapes, after a survey with nothing missing.
    template <int N>
    OH_DEVICE void restore(const Survey &found, uint64_t at, Vector (&vectors)[N]) const
    {
        OH_NO_UNROLL
        for (uint32_t escaped = found.escaped; escaped; escaped &= escaped - 1)
            ptx::push(side_word(at, __ffs(escaped) - 1), OH_EMPTY);
        static_assert(OH_EMPTY == (OH_ESCAPE | 1));
        OH_UNROLL
        for (int w = 0; w < 4 * N; w++)
            vectors[w / 4].words[w % 4] |= found.sides >> w & 1;
    }

    // The control warp's round: swap and compare headers, a peer to a thread, and take the ticket.
    OH_DEVICE void control(bool is_first)
    {
        uint32_t thread = threadIdx.x - args.data_threads;
        bool takes_ticket = is_first && thread == 0;
        uint32_t ticket = takes_ticket ? ptx::add_on_device(state() + 4, 1u << 30) : 0;
        const uint64_t multicast = multicast_address(), first_peer = peer(thread);
        Vector ours = as_vector(args.header);

        if (multicast) {
            if (thread == 0 && !failed)
                ptx::multicast(multicast + offset(args.rank, header_index), ours);
        } else {
            OH_NO_UNROLL
            for (uint32_t i = thread; i + 1 < args.world_size && !failed; i += OH_WARP_THREADS)
                ptx::push((i == thread ? first_peer : peer(i)) + offset(args.rank, header_index),
                          ours);
        }
        if (takes_ticket && blockIdx.x == 0)
            ptx::count_on_device(OH_TABLE(args, calls) + sizeof(uint64_t) * args.counter);
        if (takes_ticket && ticket != epoch && !failed) {
            record_failure(args, OH_CAUSE_OVERLAP, args.rank);
            failed = OH_FAILED;
        }

        compare_headers(thread, ours);
    }

    // Every peer is heard before a mismatch is reported, so that the host can name the odd rank.
    // Only lane 0 reports it: every call has that lane, and the failed flag would cut it short.
    OH_DEVICE void compare_headers(uint32_t thread, const Vector &ours)
    {
        uint32_t differing = ONEHOP_MAX_RANKS;

        OH_NO_UNROLL
        for (uint32_t rank = thread; rank < args.world_size; rank += OH_WARP_THREADS) {
            if (rank == args.rank)
                continue;
            const uint64_t at = buffer + offset(rank, header_index);
            Vector theirs = ours;
            await_from(rank, [&] { return largest_word(theirs = ptx::poll(at)) != OH_EMPTY; });
            if (failed)
                break;
            ptx::push(at, splat(OH_EMPTY));
            uint32_t difference = 0;
            OH_UNROLL
            for (int w = 0; w < 4; w++)
                difference |= theirs.words[w] ^ ours.words[w];
            if (difference) {
                differing = min(differing, rank);
                if (blockIdx.x == 0)
                    record_other_header(args, rank, theirs);
            }
        }
        __syncwarp();
        heard_from_all();
        if (differing < ONEHOP_MAX_RANKS) {
            if (blockIdx.x == 0)
                record_failure(args, OH_CAUSE_MISMATCH, differing);
            failed = OH_FAILED;
        }
    }
};
