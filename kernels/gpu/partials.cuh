// Partial sums as the source of an all-reduce. A rank adds its own pairwise, and a vector of four
// fp32 sums travels. A rank has a power of two of parts, so its sum is a subtree of the whole.
#pragma once

#include "reduce.cuh"

// The sums of `count` elements from `element` on, which may be 0 to 4. Zeros follow them.
OH_DEVICE Vector sum_parts(const oh_arguments &args, uint64_t element, uint32_t count)
{
    const uint32_t size = args.parts_dtype == ONEHOP_F32 ? 4 : 2;
    uint64_t address = args.input + element * size;
    const bool is_whole = count == 4 && ((address | args.part_bytes) & (4 * size - 1)) == 0;
    Sum<F32> sum(args);
    uint32_t first = 0;

    OH_NO_UNROLL
    do {
        Vector vectors[OH_BATCH] = {};
        const uint32_t present = min(args.parts - first, OH_BATCH);
        auto each_part = [&](auto use) {
            OH_UNROLL
            for (int i = 0; i < OH_BATCH && i < present; i++)
                use(vectors[i], address + i * args.part_bytes);
        };

        if (!is_whole) {
            OH_NO_UNROLL
            for (uint32_t part = present; part-- > 0;) {
                OH_UNROLL
                for (int i = OH_BATCH - 1; i > 0; i--)
                    vectors[i] = vectors[i - 1];
                vectors[0] = load_bytes(address + part * args.part_bytes, count * size);
            }
        } else if (size == 4) {
            each_part([](Vector &v, uint64_t at) { v = ptx::load(at); });
        } else {
            each_part([](Vector &v, uint64_t at) { v = ptx::load_pair(at); });
        }
        if (args.parts_dtype == ONEHOP_BF16)
            each_part([](Vector &v, uint64_t) { v = bit_cast<Vector>(widen<BF16, 4>(v)); });
        else if (args.parts_dtype == ONEHOP_F16)
            each_part([](Vector &v, uint64_t) { v = bit_cast<Vector>(widen<F16, 4>(v)); });
        sum.fold(vectors, first, args.parts);
        address += OH_BATCH * args.part_bytes;
        first += OH_BATCH;
    } while (first < args.parts);
    return sum.result();
}

// Both are the message from its vector `first` on.

struct PartialSums {
    static constexpr bool is_computed = true;
    const oh_arguments &args;
    uint64_t first;

    OH_DEVICE Vector load(uint32_t i) const
    {
        return sum_parts(args, 4 * (first + i),
                         Span<false>{0, args.bytes}.from(first).bytes_in(i) / 4);
    }
};

struct RoundedSums {
    const oh_arguments &args;
    uint64_t first;

    OH_DEVICE void store(uint32_t i, const Vector &sums) const
    {
        const Span<false> wide = Span<false>{args.output, args.bytes}.from(first);
        if (args.dtype == ONEHOP_F32)
            return wide.store(i, sums);

        const auto values = widen<F32, 4>(sums);
        const uint64_t address = args.output + (first + i) * (OH_VECTOR_BYTES / 2);
        const uint32_t bytes = wide.bytes_in(i) / 2;
        Vector rounded = {};
        OH_UNROLL
        for (int w = 0; w < 2; w++)
            rounded.words[w] =
                args.dtype == ONEHOP_F16 ? F16::narrow(values.at, w) : BF16::narrow(values.at, w);
        if (bytes == 8 && address % 8 == 0)
            ptx::store_pair(address, rounded.words[0], rounded.words[1]);
        else
            store_bytes(address, rounded, bytes);
    }
};
