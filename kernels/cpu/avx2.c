/* AVX2 with F16C. */
#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 32
#include "kernels/cpu/loops.h"

INLINE __m128i half_of(vector packed, int half)
{
    return half ? _mm256_extracti128_si256((__m256i)packed, 1)
                : _mm256_castsi256_si128((__m256i)packed);
}

INLINE vector widen_u16(vector packed, int half)
{
    return (vector)_mm256_cvtepu16_epi32(half_of(packed, half));
}

INLINE floats widen_f16(vector packed, int half)
{
    return _mm256_cvtph_ps(half_of(packed, half));
}

INLINE vector narrow_f16(floats low, floats high)
{
    return (vector)_mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_u8(char *to, vector lanes)
{
    __m128i words = _mm_packus_epi32(half_of(lanes, 0), half_of(lanes, 1));

    _mm_storeu_si64(to, _mm_packus_epi16(words, words));
}

INLINE void store_streaming(char *to, vector value)
{
    _mm256_stream_si256((__m256i *)to, (__m256i)value);
}

INLINE void end_streaming(void)
{
    _mm_sfence();
}

const oh_cpu_kernels oh_cpu_avx2 = KERNELS("avx2");
#endif
