/* Partial sums: a rank's own are added in fp32 before the all-reduce, and the total is rounded
 * after it. */
#ifndef OH_CPU_PARTIALS_H
#define OH_CPU_PARTIALS_H

#include "kernels/cpu/normalize.h"

/* A block of elements from each part. They are a power of two, so the last pair ends the tree. */
INLINE void sum_block(onehop_dtype dtype, floats *totals, const char *first, int parts,
                      size_t stride, size_t bytes_left)
{
    const size_t block_bytes = BLOCK * oh_dtype_bytes(dtype);
    floats stack[TREE_DEPTH][BLOCK_VECTORS];
    spare_block spare;

    for (int part = 0, depth = 0;; part += 2, depth++) {
        const char *block = read_block(first + part * stride, bytes_left, block_bytes, &spare);
        UNROLLED
        for (int i = 0; i < BLOCK_VECTORS; i++)
            totals[i] = load_floats(dtype, block, i);
        if (part + 1 < parts) {
            block = read_block(first + (part + 1) * stride, bytes_left, block_bytes, &spare);
            UNROLLED
            for (int i = 0; i < BLOCK_VECTORS; i++)
                totals[i] += load_floats(dtype, block, i);
        }
        for (int carry = part; carry & 2; carry >>= 1) {
            depth--;
            UNROLLED
            for (int i = 0; i < BLOCK_VECTORS; i++)
                totals[i] = stack[depth][i] + totals[i];
        }
        if (part + 2 >= parts)
            return;
        memcpy(stack[depth], totals, sizeof *stack);
    }
}

INLINE void sum_parts_as(onehop_dtype dtype, char *sums, const char *first, int parts,
                         size_t stride, size_t count)
{
    const size_t size = oh_dtype_bytes(dtype);

    for (size_t done = 0; done < count; done += BLOCK) {
        floats totals[BLOCK_VECTORS];

        sum_block(dtype, totals, first + done * size, parts, stride, (count - done) * size);
        if (count - done >= BLOCK)
            memcpy(sums + done * sizeof(float), totals, sizeof totals);
        else
            memcpy(sums + done * sizeof(float), totals, (count - done) * sizeof(float));
    }
}

static void sum_parts(onehop_dtype dtype, char *sums, const char *first, int parts, size_t stride,
                      size_t count)
{
    if (dtype == ONEHOP_BF16)
        sum_parts_as(ONEHOP_BF16, sums, first, parts, stride, count);
    else if (dtype == ONEHOP_F16)
        sum_parts_as(ONEHOP_F16, sums, first, parts, stride, count);
    else
        sum_parts_as(ONEHOP_F32, sums, first, parts, stride, count);
}

/* Not narrow_bf16, since these NaNs may have any bits, and the elements are in order. */
INLINE halves round_to_bf16(vector bits)
{
    const vector rounded = CHOOSE((floats)bits == (floats)bits, bits + 0x7fff + (bits >> 16 & 1),
                                  bits | 1 << (F32_MANTISSA_BITS - 1));

    return __builtin_convertvector(rounded >> 16, halves);
}

static void narrow(onehop_dtype dtype, char *to, const char *from, size_t count)
{
    const size_t step = 2 * LANES;
    spare_block spare;

    for (size_t done = 0; done < count; done += step) {
        const char *block = read_block(from + done * sizeof(float), (count - done) * sizeof(float),
                                       2 * VECTOR_BYTES, &spare);
        const vector low = load(block);
        const vector high = load(block + VECTOR_BYTES);
        char last[VECTOR_BYTES];
        char *rounded = count - done >= step ? to + done * sizeof(uint16_t) : last;

        if (dtype == ONEHOP_F16) {
            store(rounded, narrow_f16((floats)low, (floats)high));
        } else {
            const halves both[] = {round_to_bf16(low), round_to_bf16(high)};
            memcpy(rounded, both, sizeof both);
        }
        if (rounded == last)
            memcpy(to + done * sizeof(uint16_t), last, (count - done) * sizeof(uint16_t));
    }
}

#endif
