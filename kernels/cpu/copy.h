/* Copies. memcpy can neither be told to stream nor be kept from `rep movsb`, which starts slowly.
 */
#ifndef OH_CPU_COPY_H
#define OH_CPU_COPY_H

#include <stdbool.h>

#include "kernels/cpu/vector.h"

/* A turn of a main loop keeps this many vectors in registers. */
#define STEP_VECTORS 4
/* Measured on Zen 4 with AVX-512, and on Zen 3, which gains sooner. */
#define SHORTEST_HALVED_BYTES (VECTOR_BYTES == 64 ? 32 << 10 : 8 << 10)
#define LONGEST_HALVED_BYTES (128 << 10)
/* How far to read ahead in memory, where the CPU's own prefetcher stops at the end of each page. */
#define MEMORY_AHEAD_BYTES 3072

/* A main loop may take its steps from the two halves of a range in turn. The CPU then prefetches
 * both, which keeps more of a distant peer's lines on their way. Order is better for a short range,
 * for one that overflows the core's caches, for many sources and for streaming. */
typedef struct {
    size_t at, other; /* the offsets of this step and the next */
    size_t stride, steps_left, end;
} walk;

INLINE walk start_walk(size_t offset, size_t bytes, size_t step, bool in_order)
{
    const size_t steps = (bytes - offset) / step;
    const size_t end = offset + steps * step;

    if (in_order || bytes < SHORTEST_HALVED_BYTES || bytes > LONGEST_HALVED_BYTES)
        return (walk){offset, offset + step, 2 * step, steps, end};
    return (walk){offset, offset + (steps + 1) / 2 * step, step, steps, end};
}

INLINE walk walk_on(walk last)
{
    return (walk){last.other, last.at + last.stride, last.stride, last.steps_left - 1, last.end};
}

INLINE void put_pieces(char *to, const vector *values, int vectors, size_t piece, bool stream)
{
    UNROLLED
    for (int i = 0; i < vectors; i++) {
        if (stream)
            store_streaming(to + i * piece, values[i]);
        else
            store_piece(to + i * piece, values[i], piece);
    }
}

INLINE void copy_step(char *to, const char *from, int vectors, size_t piece, bool stream)
{
    vector values[STEP_VECTORS];

    UNROLLED
    for (int i = 0; i < vectors; i++)
        values[i] = load_piece(from + i * piece, piece);
    put_pieces(to, values, vectors, piece, stream);
}

/* A prefetch past the end of a buffer reads nothing and cannot fault. */
INLINE void read_ahead(const char *input, int vectors, size_t distance)
{
    UNROLLED
    for (int offset = 0; offset < vectors * VECTOR_BYTES; offset += LINE_BYTES)
        __builtin_prefetch((const char *)((uintptr_t)input + distance + offset));
}

INLINE void refill_step(char *slot, const char *input, int vectors, size_t piece, bool stream)
{
    if (stream)
        read_ahead(input, vectors, MEMORY_AHEAD_BYTES);
    copy_step(slot, input, vectors, piece, false);
}

/* Copies `from` to `to`, and then, if `refills`, `next` to `from`. */
INLINE void relay_all(char *to, char *from, const char *next, size_t bytes, bool stream,
                      bool refills)
{
    const size_t step = STEP_VECTORS * VECTOR_BYTES;
    size_t end = bytes_before_line(to, bytes);

    /* Pieces up to `end`, steps, and then pieces again. */
    for (size_t offset = 0, piece; offset < bytes; end = bytes) {
        for (; offset < end; offset += piece) {
            piece = next_piece(end - offset);
            copy_step(to + offset, from + offset, 1, piece, false);
            if (refills)
                copy_step(from + offset, next + offset, 1, piece, false);
        }
        walk steps = start_walk(offset, bytes, step, stream);
        for (; steps.steps_left; steps = walk_on(steps)) {
            copy_step(to + steps.at, from + steps.at, STEP_VECTORS, VECTOR_BYTES, stream);
            if (refills)
                refill_step(from + steps.at, next + steps.at, STEP_VECTORS, VECTOR_BYTES, stream);
        }
        offset = steps.end;
    }
    if (stream)
        end_streaming();
}

static void copy(char *to, const char *from, size_t bytes, bool stream)
{
    if (stream)
        relay_all(to, (char *)from, NULL, bytes, true, false);
    else
        relay_all(to, (char *)from, NULL, bytes, false, false);
}

static void relay(char *output, char *slot, const char *input, size_t bytes, bool stream)
{
    if (stream)
        relay_all(output, slot, input, bytes, true, true);
    else
        relay_all(output, slot, input, bytes, false, true);
}

#endif
