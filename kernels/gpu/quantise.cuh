// From a normalised vector to its codes and its group's scale. docs/fusion.md has the formulas.
// The format is the same in all threads, so choosing it at run time costs only a few branches.
#pragma once

#include "inbox.cuh"
#include "protocol.cuh"

// For a whole warp: from a value for each run of From threads to one for each run of Threads.
template <int From, int Threads, class Combine>
OH_DEVICE float among_threads(float value, Combine combine)
{
    if constexpr (From < Threads)
        return among_threads<2 * From, Threads>(combine(value, ptx::swap<From>(value)), combine);
    else
        return value;
}

template <class Offset>
OH_DEVICE uint64_t scale_address(const oh_quantiser_arguments &q, Offset row, uint32_t group)
{
    const uint32_t in_tile = static_cast<uint32_t>(row) & q.tile_mask;
    return q.scales +
           ((row ^ in_tile) * q.row_step + (in_tile % 32 * q.tile_step + in_tile / 32 * 4) +
            group / 4 * static_cast<Offset>(q.four_step) + group % 4 * static_cast<Offset>(q.step));
}

// For the control warps of all lanes, which have time to spare.
OH_DEVICE void zero_padding(const oh_fused_arguments &args)
{
    const oh_padding_arguments &padding = args.padding;

    if (blockIdx.x < padding.tiles) {
        const uint64_t step = ptx::pinned(gridDim.x * padding.tile_stride);
        // A thread whose word is no padding takes the tile's last, and so needs no branch.
        auto address_of = [&](int i) {
            const uint32_t word = i * OH_WARP_THREADS + place_in_warp();
            const uint32_t row = padding.tile_rows == 128 ? word / 4 + word % 4 * 32 : word;
            const uint32_t last = padding.tile_rows - 1;
            return ptx::pinned(padding.first_tile + blockIdx.x * padding.tile_stride +
                               4 * (row < padding.real_rows ? last : min(word, last)));
        };
        auto zero = [&](uint64_t &word) {
            ptx::store_word(word, 0);
            word += step;
        };
        uint64_t a = address_of(0), b = address_of(1), c = address_of(2), d = address_of(3);

        OH_NO_UNROLL
        for (int32_t left = padding.tiles - blockIdx.x; left > 0; left -= gridDim.x)
            zero(a), zero(b), zero(c), zero(d);
    }
    if (!padding.last_groups)
        return;
    OH_NO_UNROLL
    for (uint64_t row = blockIdx.x * OH_WARP_THREADS + place_in_warp(); row < padding.rows;
         row += gridDim.x * OH_WARP_THREADS)
        store_bytes(scale_address(args.quantiser, row, padding.groups), splat(0),
                    4 - padding.last_groups);
}

// Vector `column` of a row of the outputs.
template <class Offset>
struct Place {
    Offset row;
    uint32_t column;
    Offset offset;  // in bytes, in a buffer of the rows' type
    uint32_t bytes; // of the vector that are in the row: 0 to 16
};

// Whole: every buffer is aligned, and a vector is wholly in its row or not at all.
template <class Format, bool Whole>
class Quantiser
{
    static constexpr int count = Format::count, element_bytes = OH_VECTOR_BYTES / count;
    using Floats = Values<float, count>;
    const oh_quantiser_arguments &q;

  public:
    OH_DEVICE explicit Quantiser(const oh_fused_arguments &args) : q(args.quantiser) {}

    OH_DEVICE float load_given_scale() const
    {
        return __uint_as_float(ptx::load_word(q.given_scale));
    }

    // For a whole warp: from each thread's largest magnitude to that of its fp8 group.
    OH_DEVICE float spread_top(float top) const
    {
        auto larger = [](float a, float b) { return fmaxf(a, b); };

        if (q.quantiser == OH_SCALES_OF_128 || q.quantiser == OH_SCALES_OF_32)
            top = among_threads<1, 32 / count>(top, larger);
        if (q.quantiser == OH_SCALES_OF_128)
            top = among_threads<32 / count, 128 / count>(top, larger);
        return top;
    }

    // For a whole warp. `top` is the largest magnitude in y's fp8 group; with a given scale, in y.
    template <class Place>
    OH_DEVICE void write(const Place &place, const Vector &y, float top, float given_scale) const
    {
        if (q.quantiser <= OH_GIVEN_SCALE) {
            float scale = given_scale;
            if (q.quantiser != OH_GIVEN_SCALE) {
                const uint32_t bits = __float_as_uint(fmaxf(top, q.least_top) / 448);
                scale = __uint_as_float(bits) <= q.least_scale
                            ? q.least_scale
                            : __uint_as_float((bits + q.rounding) & ~q.rounding);
                store_scale(place, __float_as_uint(scale), __float_as_uint(scale) >> 23);
            }
            store_codes<1>(place, to_fp8(widen<Format>(y), scale, top));
        } else if (q.quantiser == OH_NVFP4) {
            write_nvfp4(place, y, given_scale);
        }
    }

    template <class Place>
    OH_DEVICE void spoil(const Place &place) const
    {
        if (q.quantiser == OH_NVFP4)
            store_codes<2>(place, splat(~0u));
        else if (q.quantiser != OH_NO_CODES)
            store_codes<1>(place, splat(~0u));
        if (q.scales)
            store_scale(place, ~0u, ~0u);
    }

  private:
    // By the group's first thread.
    template <class Place>
    OH_DEVICE void store_scale(const Place &place, uint32_t word, uint32_t byte) const
    {
        const uint32_t group = place.column >> q.group_shift;

        if (group << q.group_shift != place.column || !place.bytes)
            return;
        const uint64_t address = scale_address(q, place.row, group);
        if (q.scale_bytes == 4)
            ptx::store_word(address, word);
        else
            ptx::store_byte(address, byte);
    }

    template <int PerByte, class Place>
    OH_DEVICE void store_codes(const Place &place, const Vector &codes) const
    {
        constexpr int shrinking = element_bytes * PerByte, bytes = OH_VECTOR_BYTES / shrinking;
        const uint64_t address = q.codes + place.offset / shrinking;

        if (!place.bytes)
            return;
        if (!Whole && (place.bytes < OH_VECTOR_BYTES || address % bytes))
            store_bytes(address, codes, place.bytes / shrinking);
        else if (bytes == 8)
            ptx::store_pair(address, codes.words[0], codes.words[1]);
        else if (bytes == 4)
            ptx::store_word(address, codes.words[0]);
        else
            ptx::store_half(address, codes.words[0]);
    }

    // A division is a long chain with a branch in it. Far from overflow, a product with the
    // reciprocal and one correction give the same bits (Markstein). The signs are turned meanwhile,
    // since the correction would lose that of -0.
    OH_DEVICE Vector to_fp8(Floats values, float scale, float top) const
    {
        const float reciprocal = -1 / scale;
        const bool is_safe = fmaxf(fabsf(reciprocal) * fmaxf(top, 1), fabsf(scale)) < 0x1p60f;
        Vector codes = {};
        auto encode = [&](auto four_codes) {
            OH_UNROLL
            for (int w = 0; w < count / 4; w++)
                codes.words[w] = four_codes(&values.at[4 * w]) ^ 0x80808080;
            return codes;
        };

        if (__builtin_expect(is_safe, 1)) {
            OH_UNROLL
            for (float &value : values.at) {
                const float quotient = value * reciprocal;
                value = fmaf(fmaf(quotient, scale, value), reciprocal, quotient);
            }
        } else {
            OH_UNROLL
            for (float &value : values.at)
                value /= -scale;
        }
#if __CUDA_ARCH__ >= 900
        if (!q.is_e5m2)
            return encode([](const float *four) { return ptx::to_e4m3(four); });
        // The hardware would make an infinity finite.
        if (is_safe)
            return encode([](const float *four) { return ptx::to_e5m2(four); });
#else
        if (!q.is_e5m2)
            return encode([](const float *four) { return E4M3::narrow(four, 0); });
#endif
        return encode([](const float *four) { return E5M2::narrow(four, 0); });
    }

    template <class Place>
    OH_DEVICE void write_nvfp4(const Place &place, const Vector &y, float global_scale) const
    {
        const Floats values = widen<Format>(y);
        auto larger = [](float a, float b) { return ptx::larger_magnitude_or_nan(a, b); };
        const float top =
            among_threads<1, 16 / count>(pairwise<0, count>(
                                             count, [&](int e) { return values.at[e]; }, larger),
                                         larger);
        float scale = global_scale * (fabsf(top) * (1.f / 6));
#if __CUDA_ARCH__ >= 900
        const uint32_t scale_code = ptx::round_to_e4m3(scale);
#else
        const float four[4] = {scale};
        const uint32_t scale_code = E4M3::narrow(four, 0);
        scale = E4M3::widen(splat(scale_code), 0);
#endif
        const uint32_t codes = to_e2m1(values, 1 / (scale * (1 / global_scale)));

        store_scale(place, scale_code, scale_code);
        store_codes<2>(place, splat(fabsf(scale) > 0 ? codes : 0));
    }

    // `factor` is positive.
    static OH_DEVICE uint32_t to_e2m1(const Floats &values, float factor)
    {
#ifdef OH_HAS_E2M1
        float scaled[8] = {};
        OH_UNROLL
        for (int e = 0; e < count; e++)
            scaled[e] = values.at[e] * factor;
        return ptx::to_e2m1(scaled);
#else
        // The codes count halves up to 2, ones up to 4, and twos up to 6. Adding 2^23 rounds each
        // count into the low bits, and the least of them is the one that applies.
        constexpr float shift = 0x1p23f;
        uint32_t codes = 0, excess = 0;
        OH_UNROLL
        for (int e = count - 1; e >= 0; e--) {
            const float x = fabsf(values.at[e]) * factor;
            const float code = fminf(fminf(fmaf(x, 2, shift), x + (shift + 2)),
                                     fminf(fmaf(x, 0.5f, shift + 4), shift + 7));
            codes = __funnelshift_l(__float_as_uint(values.at[e]), codes, 1) * 8 +
                    __float_as_uint(code);
            excess = excess * 16 + __float_as_uint(shift);
        }
        return codes - excess;
#endif
    }
};
