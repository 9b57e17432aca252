/* Residual add, RMSNorm and FP8 output: passes over one row, which stays in the cache. */
#ifndef OH_CPU_NORMALIZE_H
#define OH_CPU_NORMALIZE_H

#include "kernels/cpu/copy.h"
#include "kernels/cpu/fold.h"

/* Rows go in blocks of this many elements, in every instruction set. The last is padded with zeros.
 * Element i's square joins running sum i % BLOCK, and those sums are folded in halves. */
#define BLOCK 64
#define BLOCK_VECTORS (BLOCK / LANES)

typedef struct {
    char bytes[BLOCK * sizeof(float)];
} spare_block;

INLINE const char *read_block(const char *from, size_t bytes_left, size_t block_bytes,
                              spare_block *spare)
{
    if (__builtin_expect(bytes_left >= block_bytes, 1))
        return from;
    memset(spare, 0, block_bytes);
    return memcpy(spare, from, bytes_left);
}

/* A block's elements from index * LANES on, in order. */
INLINE floats load_floats(onehop_dtype dtype, const char *block, int index)
{
    if (dtype == ONEHOP_F32)
        return (floats)load(block + index * VECTOR_BYTES);
    const halves packed = load_halves(block + index * sizeof(halves));
    return dtype == ONEHOP_F16 ? widen_f16(packed) : (floats)(widen_u16(packed) << 16);
}

INLINE float sum_squares(onehop_dtype dtype, const char *row, size_t bytes)
{
    const size_t block_bytes = BLOCK * oh_dtype_bytes(dtype);
    floats sums[BLOCK_VECTORS] = {0};
    spare_block spare;

    for (size_t offset = 0; offset < bytes; offset += block_bytes) {
        const char *block = read_block(row + offset, bytes - offset, block_bytes, &spare);
        UNROLLED
        for (int i = 0; i < BLOCK_VECTORS; i++) {
            floats z = load_floats(dtype, block, i);
            sums[i] += z * z;
        }
    }
    float tree[BLOCK];
    memcpy(tree, sums, sizeof tree);
    UNROLLED
    for (int half = BLOCK / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++)
            tree[i] += tree[i + half];
    return tree[0];
}

INLINE void scale_piece(onehop_dtype dtype, char *to, const char *row, const char *weights,
                        size_t piece, float factor, float bias)
{
    vector y[MOST_PARTS];

    UNROLLED
    for (int part = 0; part < parts_of(dtype); part++)
        y[part] = (vector)(((floats)load_part(dtype, row, piece, part) * factor) *
                           ((floats)load_part(dtype, weights, piece, part) + bias));
    store_piece(to, pack(dtype, y), piece);
}

INLINE void scale(onehop_dtype dtype, const onehop_rmsnorm *norm, char *to, const char *row,
                  size_t bytes)
{
    const float mean = sum_squares(dtype, row, bytes) / (float)norm->hidden_size;
    const float factor = 1.0f / __builtin_sqrtf(mean + norm->epsilon);
    const float bias = norm->weight_bias;
    const char *weights = norm->weight;
    size_t offset = 0;

    for (; offset + VECTOR_BYTES <= bytes; offset += VECTOR_BYTES)
        scale_piece(dtype, to + offset, row + offset, weights + offset, VECTOR_BYTES, factor, bias);
    for (size_t piece; offset < bytes; offset += piece) {
        piece = next_piece(bytes - offset);
        scale_piece(dtype, to + offset, row + offset, weights + offset, piece, factor, bias);
    }
}

INLINE void quantize(onehop_dtype dtype, small_float format, char *to, const char *row,
                     size_t count, float divisor)
{
    const size_t size = oh_dtype_bytes(dtype);
    spare_block spare;
    char last[BLOCK];

    for (size_t done = 0; done < count; done += BLOCK) {
        size_t left = count - done;
        const char *block = read_block(row + done * size, left * size, BLOCK * size, &spare);
        char *codes = left >= BLOCK ? to + done : last;
        UNROLLED
        for (int i = 0; i < BLOCK_VECTORS; i++)
            store_u8(codes + i * LANES, encode(format, load_floats(dtype, block, i) / divisor));
        if (left < BLOCK)
            memcpy(to + done, last, left);
    }
}

INLINE void normalize_as(onehop_dtype dtype, void (*add)(const oh_fold *),
                         const onehop_rmsnorm *norm, size_t row, char *sum)
{
    const size_t count = norm->hidden_size;
    const size_t bytes = count * oh_dtype_bytes(dtype);
    char *z = norm->residual_out ? (char *)norm->residual_out + row * bytes : sum;
    char *y = norm->output ? (char *)norm->output + row * bytes : sum;

    if (norm->residual_in) {
        char *const terms[] = {sum, (char *)norm->residual_in + row * bytes};
        add(&(oh_fold){.sources = terms, .count = 2, .output = z, .bytes = bytes});
    } else if (norm->residual_out) {
        copy(z, sum, bytes, false);
    }
    scale(dtype, norm, y, z, bytes);
    if (!norm->output_fp8)
        return;
    char *codes = (char *)norm->output_fp8 + row * count;
    if (norm->fp8_dtype == ONEHOP_F8E4M3)
        quantize(dtype, FORMAT_E4M3, codes, y, count, *norm->fp8_scale);
    else
        quantize(dtype, FORMAT_E5M2, codes, y, count, *norm->fp8_scale);
}

static void normalize(const onehop_rmsnorm *norm, size_t row, char *sum)
{
    if (norm->dtype == ONEHOP_BF16)
        normalize_as(ONEHOP_BF16, fold_BF16_SUM, norm, row, sum);
    else if (norm->dtype == ONEHOP_F16)
        normalize_as(ONEHOP_F16, fold_F16_SUM, norm, row, sum);
    else
        normalize_as(ONEHOP_F32, fold_F32_SUM, norm, row, sum);
}

#endif
