/* Portable C, with no instruction past the architecture's baseline. The compiler turns these
 * vectors into SSE2 or NEON where it can, and into scalar code where it cannot. */
#define VECTOR_BYTES 16
#include "kernels/cpu/loops.h"

typedef VECTOR_OF(uint16_t) u16s;

INLINE vector widen_u16(vector packed, int half)
{
    const u16s elements = (u16s)packed;
    const int first = half * LANES;

    return (vector){elements[first], elements[first + 1], elements[first + 2], elements[first + 3]};
}

INLINE floats widen_f16(vector packed, int half)
{
    return decode(FORMAT_F16, widen_u16(packed, half));
}

INLINE vector narrow_f16(floats low, floats high)
{
    vector a = encode(FORMAT_F16, low);
    vector b = encode(FORMAT_F16, high);

    return (vector)(u16s){a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
}

INLINE void store_u8(char *to, vector lanes)
{
    for (int lane = 0; lane < LANES; lane++)
        to[lane] = (char)lanes[lane];
}

INLINE void store_streaming(char *to, vector value)
{
    store(to, value);
}

INLINE void end_streaming(void) {}

const oh_cpu_kernels oh_cpu_scalar = KERNELS("scalar");
