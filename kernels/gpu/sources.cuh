// A rank's term (its rows of the input, partial sums or experts), and the sum of the ranks' terms.
#pragma once

#include "fusion_ptx.cuh"
#include "fusions.h"
#include "sums.cuh"

// Of a reduce-scatter's input. In an all-reduce every rank has every row.

template <class Row = uint64_t>
OH_DEVICE Row first_row_of(const oh_rows_arguments &rows, uint32_t rank)
{
    return rank * static_cast<Row>(rows.rank_rows) + min(rank, rows.longer_ranks);
}

template <class Row>
OH_DEVICE bool has_row(const oh_rows_arguments &rows, uint32_t rank, Row row)
{
    return row < static_cast<Row>(rows.rank_rows) || rank < rows.longer_ranks || !rows.scatters;
}

// A rank adds its own partial sums pairwise, and a vector of four fp32 sums travels. A rank has a
// power of two of parts, so its sum is a subtree of the whole.

OH_DEVICE uint32_t part_element_bytes(const oh_source_arguments &source)
{
    return source.parts_dtype == ONEHOP_F32 ? 4 : 2;
}

// Of a batch of parts: the sums of the `count` elements at `address`, and then zeros.
OH_DEVICE Values<float, 4> sum_batch(const oh_source_arguments &source, uint64_t address,
                                     uint32_t count, bool is_whole)
{
    const uint32_t size = part_element_bytes(source);
    Vector vectors[OH_PART_BATCH] = {};
    auto each_part = [&](auto use) {
        OH_UNROLL
        for (int i = 0; i < OH_PART_BATCH && (i == 0 || i < source.parts); i++)
            use(vectors[i], address + i * source.part_bytes);
    };

    if (!is_whole)
        each_part([&](Vector &v, uint64_t at) { v = load_bytes(at, count * size); });
    else if (size == 4)
        each_part([](Vector &v, uint64_t at) { v = ptx::load(at); });
    else
        each_part([](Vector &v, uint64_t at) { v = ptx::load_pair(at); });
    if (source.parts_dtype == ONEHOP_BF16)
        each_part([](Vector &v, uint64_t) { v = bit_cast<Vector>(widen<BF16, 4>(v)); });
    else if (source.parts_dtype == ONEHOP_F16)
        each_part([](Vector &v, uint64_t) { v = bit_cast<Vector>(widen<F16, 4>(v)); });
    return pairwise<0, OH_PART_BATCH>(
        source.parts, [&](int i) { return widen<F32>(vectors[i]); }, add<4>);
}

// Of all the parts: the sums of `count` elements from `element` on, which may be 0 to 4.
OH_DEVICE Vector sum_parts(const oh_fused_arguments &args, uint64_t element, uint32_t count)
{
    using Totals = Values<float, 4>;
    constexpr int batch = OH_PART_BATCH, levels = 4;
    static_assert(batch << levels >= ONEHOP_MAX_PARTS);
    const uint32_t size = part_element_bytes(args.source);
    uint64_t address = args.call.input + element * size;
    const bool is_whole = count == 4 && ((address | args.source.part_bytes) & (4 * size - 1)) == 0;
    Totals stack[levels] = {};

    OH_NO_UNROLL
    for (uint32_t first = 0;; first += batch) {
        Totals total = sum_batch(args.source, address, count, is_whole);

        // The batch completes a subtree for each of the lowest bits that are set in its number.
        OH_NO_UNROLL
        for (uint32_t number = first / batch; number & 1; number >>= 1) {
            total = add(stack[0], total);
            OH_UNROLL
            for (int level = 1; level < levels; level++)
                stack[level - 1] = stack[level];
        }
        if (first + batch >= args.source.parts)
            return bit_cast<Vector>(total);
        OH_UNROLL
        for (int level = levels - 1; level > 0; level--)
            stack[level] = stack[level - 1];
        stack[0] = total;
        address += batch * args.source.part_bytes;
    }
}

// The `bytes` at `offset` in a token's expert sum, and then zeros. Batch rows are loaded at once.
template <class Format, bool Whole, int Batch>
OH_DEVICE Vector sum_experts(const oh_fused_arguments &args, uint64_t token, uint32_t offset,
                             uint32_t bytes)
{
    const oh_source_arguments &source = args.source;
    auto load = [&](uint64_t rows, uint64_t row) {
        return Span<Whole>{rows + row * args.rows.row_bytes + offset, bytes}.load(0);
    };
    const Vector shared = source.shared ? load(source.shared, token) : splat(0);
    Values<float, Format::count> sums = {};
    bool is_valid = true;

    OH_NO_UNROLL
    for (uint32_t first = 0; first < source.top_k; first += Batch) {
        const uint64_t number = token * source.top_k + first;
        uint32_t indices[Batch];
        float weights[Batch];
        Vector rows[Batch];

        // Past the last, the loads repeat it, so that none needs a branch.
        auto each_expert = [&](auto use) {
            OH_UNROLL
            for (int j = 0; j < Batch; j++)
                use(j, min(j, source.top_k - 1 - first));
        };

        each_expert([&](int j, uint32_t at) {
            const uint32_t index = ptx::load_word(source.indices + 4 * number + 4 * at);
            indices[j] = j < source.top_k - first ? index : ~0u;
        });
        if (!source.weights)
            each_expert([&](int j, uint32_t) { weights[j] = 1; });
        else if (source.weights_dtype == ONEHOP_F32)
            each_expert([&](int j, uint32_t at) {
                weights[j] = __uint_as_float(ptx::load_word(source.weights + 4 * number + 4 * at));
            });
        else
            each_expert([&](int j, uint32_t at) {
                const Vector half = splat(ptx::load_half(source.weights + 2 * number + 2 * at));
                weights[j] =
                    source.weights_dtype == ONEHOP_F16 ? F16::widen(half, 0) : BF16::widen(half, 0);
            });
        OH_UNROLL
        for (int j = 0; j < Batch; j++) {
            rows[j] = indices[j] < source.input_rows ? load(args.call.input, indices[j]) : splat(0);
            is_valid &= indices[j] + 1 <= source.input_rows;
        }
        // A sum that starts from +0 is never -0, so adding 0 for a skipped row changes nothing.
        OH_UNROLL
        for (int j = 0; j < Batch; j++) {
            const float weight = indices[j] < source.input_rows ? weights[j] : 0;
            OH_UNROLL
            for (int e = 0; e < Format::count; e++)
                sums.at[e] += weight * Format::widen(rows[j], e);
        }
    }

    const float scale = is_valid ? source.scale : NAN;
    OH_UNROLL
    for (float &sum : sums.at)
        sum *= scale;
    if (source.shared)
        sums = add(sums, widen<Format>(shared));
    // An infinite weight or scale would leave NaNs past the row's end.
    OH_UNROLL
    for (int e = 0; e < Format::count; e++)
        sums.at[e] = Whole || e * OH_VECTOR_BYTES / Format::count < bytes ? sums.at[e] : 0;
    return narrow<Format>(sums.at);
}

// The rounded sum of `own` and the peers' vector `index`.
template <class Format>
OH_DEVICE Vector add_terms(Lane &lane, const oh_rows_arguments &rows, uint32_t index,
                           const Vector &own)
{
    Vector sum = own;

    if (Format::count == 4 || !rows.is_few)
        return reduce<Sum<Format>>(lane, index, own);
    if (!lane.has_failed())
        with_world(lane.args, [&](auto n) {
            sum_terms<Format, n.value>(lane, lane.place<n.value>(lane.args.rank, index), own,
                                       [&](const Vector &found) { sum = found; });
        });
    return sum;
}

// Puts the sum of `vector` into shared memory, in the output's type.
template <class Format, class Wire>
OH_DEVICE void keep_sum(uint32_t vector, const Vector &sum)
{
    if constexpr (std::is_same_v<Format, Wire>) {
        store_shared(vector, sum);
    } else {
        const auto values = widen<F32>(sum);
        reinterpret_cast<uint2 *>(shared_vectors)[vector] =
            make_uint2(Format::narrow(values.at, 0), Format::narrow(values.at, 1));
    }
}
