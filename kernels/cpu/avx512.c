/* AVX-512 F, BW and DQ. */
#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 64
#include "kernels/cpu/loops.h"

INLINE __m256i half_of(vector packed, int half)
{
    return half ? _mm512_extracti64x4_epi64((__m512i)packed, 1)
                : _mm512_castsi512_si256((__m512i)packed);
}

INLINE vector widen_u16(vector packed, int half)
{
    return (vector)_mm512_cvtepu16_epi32(half_of(packed, half));
}

INLINE floats widen_f16(vector packed, int half)
{
    return _mm512_cvtph_ps(half_of(packed, half));
}

INLINE vector narrow_f16(floats low, floats high)
{
    __m512i first = _mm512_castsi256_si512(_mm512_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));

    return (vector)_mm512_inserti64x4(first, _mm512_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT), 1);
}

INLINE void store_u8(char *to, vector lanes)
{
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)lanes));
}

INLINE void store_streaming(char *to, vector value)
{
    _mm512_stream_si512((__m512i *)to, (__m512i)value);
}

INLINE void end_streaming(void)
{
    _mm_sfence();
}

const oh_cpu_kernels oh_cpu_avx512 = KERNELS("avx512");
#endif
