// A caller's buffer as a row of vectors. Which bytes make vector i never depends on alignment.
#pragma once

#include "arguments.h"
#include "ptx.cuh"

namespace onehop::detail
{

#define OH_UNROLL _Pragma("unroll")
#define OH_NO_UNROLL _Pragma("unroll 1")

OH_DEVICE Vector splat(uint32_t word)
{
    return {{word, word, word, word}};
}

OH_DEVICE Vector repeated(uint64_t pattern)
{
    const uint32_t low = pattern, high = pattern >> 32;
    return {{low, high, low, high}};
}

// Zeros follow the `count` bytes.
OH_DEVICE Vector load_bytes(uint64_t address, uint32_t count)
{
    Vector v = splat(0);
    OH_NO_UNROLL
    while (count-- > 0) {
        OH_UNROLL
        for (int w = 3; w > 0; w--)
            v.words[w] = __funnelshift_l(v.words[w - 1], v.words[w], 8);
        v.words[0] = v.words[0] << 8 | ptx::load_byte(address + count);
    }
    return v;
}

OH_DEVICE void store_bytes(uint64_t address, Vector v, uint32_t count)
{
    OH_NO_UNROLL
    for (uint32_t i = 0; i < count; i++) {
        ptx::store_byte(address + i, v.words[0]);
        OH_UNROLL
        for (int w = 0; w < 3; w++)
            v.words[w] = __funnelshift_r(v.words[w], v.words[w + 1], 8);
        v.words[3] >>= 8;
    }
}

// Whole: the host has seen that the buffer is aligned and has no partial vector.
template <bool Whole>
struct Span {
    uint64_t address;
    uint64_t bytes;

    OH_DEVICE Span from(uint64_t vector) const
    {
        return {address + vector * OH_VECTOR_BYTES, bytes - vector * OH_VECTOR_BYTES};
    }

    // The same stretch of another rank's part, where parts lie `stride` bytes apart.
    OH_DEVICE Span part(uint32_t rank, uint64_t stride) const
    {
        return {address + rank * stride, bytes};
    }

    OH_DEVICE uint32_t bytes_in(uint32_t vector) const
    {
        return min(from(vector).bytes, static_cast<uint64_t>(OH_VECTOR_BYTES));
    }

    OH_DEVICE bool is_whole(uint32_t vector) const
    {
        return Whole || (address % OH_VECTOR_BYTES == 0 && bytes_in(vector) == OH_VECTOR_BYTES);
    }

    OH_DEVICE Vector load(uint32_t vector) const
    {
        uint64_t at = from(vector).address;
        return is_whole(vector) ? ptx::load(at) : load_bytes(at, bytes_in(vector));
    }

    OH_DEVICE void store(uint32_t vector, const Vector &v) const
    {
        uint64_t at = from(vector).address;
        if (is_whole(vector))
            ptx::store(at, v);
        else
            store_bytes(at, v, bytes_in(vector));
    }
};

// For the whole block.
OH_DEVICE void fill(uint64_t address, uint64_t bytes, uint64_t pattern)
{
    OH_NO_UNROLL
    for (uint64_t i = threadIdx.x * OH_VECTOR_BYTES; i < bytes; i += blockDim.x * OH_VECTOR_BYTES)
        Span<false>{address + i, bytes - i}.store(0, repeated(pattern));
}

// Returns once the host has cleared its word. Each look crosses PCIe, so they are far apart.
OH_DEVICE void hold_while(uint64_t word)
{
    while (ptx::poll_word(word))
        ptx::sleep(1000000);
}

} // namespace onehop::detail
