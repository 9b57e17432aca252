// All inline PTX but the fusions'. Addresses are global, as integers.
#pragma once

#include <stdint.h>

namespace onehop::detail
{

#define OH_DEVICE __device__ __forceinline__

struct Vector {
    uint32_t words[4];
};

#define OH_WORDS(constraint, vector)                                                               \
    constraint(vector.words[0]), constraint(vector.words[1]), constraint(vector.words[2]),         \
        constraint(vector.words[3])

namespace ptx
{

// The caller's buffers. Never ld.global.nc: with dependent launch, the kernel before may still be
// writing them when ours starts.

OH_DEVICE Vector load(uint64_t address)
{
    Vector v;
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : OH_WORDS("=r", v)
                 : "l"(address)
                 : "memory");
    return v;
}

OH_DEVICE void store(uint64_t address, const Vector &v)
{
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), OH_WORDS("r", v)
                 : "memory");
}

// Two words, and two zeros.
OH_DEVICE Vector load_pair(uint64_t address)
{
    Vector v = {};
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];"
                 : "=r"(v.words[0]), "=r"(v.words[1])
                 : "l"(address)
                 : "memory");
    return v;
}

OH_DEVICE uint32_t load_word(uint64_t address)
{
    uint32_t word;
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
    return word;
}

OH_DEVICE void store_word(uint64_t address, uint32_t word)
{
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

OH_DEVICE void store_pair(uint64_t address, uint32_t low, uint32_t high)
{
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(low), "r"(high) : "memory");
}

OH_DEVICE uint32_t load_byte(uint64_t address)
{
    uint32_t byte;
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(byte) : "l"(address) : "memory");
    return byte;
}

OH_DEVICE void store_byte(uint64_t address, uint32_t byte)
{
    asm volatile("st.global.u8 [%0], %1;" ::"l"(address), "r"(byte) : "memory");
}

OH_DEVICE void prefetch(uint64_t address)
{
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address) : "memory");
}

// L2 is coherent, so this may come before griddepcontrol.wait.
OH_DEVICE void prefetch_to_l2_if(bool condition, uint64_t address)
{
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
        "r"(static_cast<int>(condition)));
}

// The table's addresses. No kernel writes them, so an Early load may precede griddepcontrol.wait.

template <int Offset, bool Early = false>
OH_DEVICE uint64_t load_address(uint64_t base)
{
    uint64_t loaded;
    if constexpr (Early)
        asm volatile("ld.global.nc.b64 %0, [%1+%2];" : "=l"(loaded) : "l"(base), "n"(Offset));
    else
        asm volatile("ld.global.b64 %0, [%1+%2];" : "=l"(loaded) : "l"(base), "n"(Offset));
    return loaded;
}

// N of them, two at a time.
template <int Offset, int N, bool Early>
OH_DEVICE void load_addresses(uint64_t base, uint64_t *loaded)
{
    if constexpr (N == 1)
        loaded[0] = load_address<Offset, Early>(base);
    else if constexpr (Early)
        asm volatile("ld.global.nc.v2.b64 {%0, %1}, [%2+%3];"
                     : "=l"(loaded[0]), "=l"(loaded[1])
                     : "l"(base), "n"(Offset));
    else
        asm volatile("ld.global.v2.b64 {%0, %1}, [%2+%3];"
                     : "=l"(loaded[0]), "=l"(loaded[1])
                     : "l"(base), "n"(Offset));
    if constexpr (N > 2)
        load_addresses<Offset + 16, N - 2, Early>(base, loaded + 2);
}

// Slots. A vector access is atomic only per element, so all of these use 32-bit elements.

OH_DEVICE Vector poll(uint64_t address)
{
    Vector v;
    asm volatile("ld.relaxed.sys.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : OH_WORDS("=r", v)
                 : "l"(address)
                 : "memory");
    return v;
}

OH_DEVICE uint32_t poll_word(uint64_t address)
{
    uint32_t word;
    asm volatile("ld.relaxed.sys.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
    return word;
}

OH_DEVICE void push(uint64_t address, const Vector &v)
{
    asm volatile("st.relaxed.sys.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                 OH_WORDS("r", v)
                 : "memory");
}

// With no branch, so that the address is worked out while `condition` is still on its way.
OH_DEVICE void push_if(bool condition, uint64_t address, const Vector &v)
{
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;"
                 "@p st.relaxed.sys.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
                 OH_WORDS("r", v), "r"(static_cast<int>(condition))
                 : "memory");
}

OH_DEVICE void push(uint64_t address, uint32_t word)
{
    asm volatile("st.relaxed.sys.global.b32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

OH_DEVICE void push_count(uint64_t address, uint64_t count)
{
    asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(address), "l"(count) : "memory");
}

#if __CUDA_ARCH__ >= 900
constexpr bool has_multicast = true;

// multimem.st has no .v4.b32. A store does no arithmetic, so .f32 moves every bit pattern.
OH_DEVICE void multicast(uint64_t address, const Vector &v)
{
    asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                 "f"(__uint_as_float(v.words[0])), "f"(__uint_as_float(v.words[1])),
                 "f"(__uint_as_float(v.words[2])), "f"(__uint_as_float(v.words[3]))
                 : "memory");
}

OH_DEVICE void multicast(uint64_t address, uint32_t word)
{
    asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" ::"l"(address), "r"(word)
                 : "memory");
}
#else
constexpr bool has_multicast = false;

template <class Value>
OH_DEVICE void multicast(uint64_t, const Value &)
{
}
#endif

// Keeps a value in registers. Otherwise the compiler works it out anew in each branch that uses it.
OH_DEVICE uint64_t pinned(uint64_t value)
{
    asm volatile("" : "+l"(value));
    return value;
}

OH_DEVICE uint32_t pinned(uint32_t value)
{
    asm volatile("" : "+r"(value));
    return value;
}

// blockIdx.x and threadIdx.x, read anew: what is worked out from them is not hoisted out of a loop,
// where it would hold registers.
OH_DEVICE uint32_t block_number()
{
    uint32_t number;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(number));
    return number;
}

OH_DEVICE uint32_t thread_number()
{
    uint32_t number;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
    return number;
}

// Ordering and time.

OH_DEVICE uint32_t acquire_word(uint64_t address)
{
    uint32_t word;
    asm volatile("ld.acquire.sys.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
    return word;
}

template <int Offset = 0>
OH_DEVICE uint32_t load_on_device(uint64_t base)
{
    uint32_t word;
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1+%2];"
                 : "=r"(word)
                 : "l"(base), "n"(Offset)
                 : "memory");
    return word;
}

OH_DEVICE Vector poll_on_device(uint64_t address)
{
    Vector v;
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : OH_WORDS("=r", v)
                 : "l"(address)
                 : "memory");
    return v;
}

OH_DEVICE void push_on_device(uint64_t address, uint32_t word)
{
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

OH_DEVICE uint32_t add_on_device(uint64_t address, uint32_t amount)
{
    uint32_t before;
    asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(address), "r"(amount)
                 : "memory");
    return before;
}

OH_DEVICE void count_on_device(uint64_t address)
{
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], 1;" ::"l"(address) : "memory");
}

template <int Offset>
OH_DEVICE uint32_t exchange_on_device(uint64_t base, uint32_t word)
{
    uint32_t before;
    asm volatile("atom.relaxed.gpu.global.exch.b32 %0, [%1+%3], %2;"
                 : "=r"(before)
                 : "l"(base), "r"(word), "n"(Offset)
                 : "memory");
    return before;
}

OH_DEVICE void fence_system()
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

// A barrier for the block's first `threads`, which are whole warps.
OH_DEVICE void sync_first(uint32_t threads)
{
    asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory");
}

OH_DEVICE uint64_t nanoseconds()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

OH_DEVICE void sleep(uint32_t nanoseconds)
{
    asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds));
}

OH_DEVICE void wait_for_previous_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

OH_DEVICE void let_next_kernel_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Whatever a user's flags: --use_fast_math would flush subnormals, and fuse this with a product.
OH_DEVICE float add(float left, float right)
{
    float sum;
    asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(left), "f"(right));
    return sum;
}

// Conversions, to nearest even.

OH_DEVICE float from_f16(uint32_t bits)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
    return value;
}

// One half of a pair. Written in C++, each would take a move in the PTX as well.
OH_DEVICE float from_bf16(uint32_t pair, bool is_high)
{
    float value;
    if (is_high)
        asm("and.b32 %0, %1, 0xffff0000;" : "=f"(value) : "r"(pair));
    else
        asm("shl.b32 %0, %1, 16;" : "=f"(value) : "r"(pair));
    return value;
}

OH_DEVICE uint32_t to_f16_pair(float low, float high)
{
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    uint16_t halves[2];
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
    return halves[0] | static_cast<uint32_t>(halves[1]) << 16;
#endif
}

OH_DEVICE uint32_t to_bf16_pair(float low, float high)
{
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto narrow = [](float value) {
        uint32_t bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
#endif
}

// For the benchmark's baselines: flags that order other accesses, and pairs of words that arrive
// whole.

OH_DEVICE void push_release(uint64_t address, uint32_t word)
{
    asm volatile("st.release.sys.global.b32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

OH_DEVICE void push_pairs(uint64_t address, uint64_t first, uint64_t second)
{
    asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(address), "l"(first),
                 "l"(second)
                 : "memory");
}

OH_DEVICE void poll_pairs(uint64_t address, uint64_t &first, uint64_t &second)
{
    asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(first), "=l"(second)
                 : "l"(address)
                 : "memory");
}

} // namespace ptx

} // namespace onehop::detail
