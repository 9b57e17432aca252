/* Copies. memcpy can neither be told to stream nor be kept from `rep movsb`, which starts slowly.
 */
#ifndef OH_CPU_COPY_H
#define OH_CPU_COPY_H

#include <stdbool.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/vector.h"

/* A turn of a main loop keeps this many vectors in registers. */
#define STEP_VECTORS 4
/* Measured on Zen 3: more streams push each other out of the nearest cache. In a long range the
 * caller's buffers need the prefetcher too, which follows only so many. */
#define WALK_STREAMS 4
#define LONG_WALK_STREAMS 3
#define SHORTEST_SPLIT_BYTES (8 << 10)
#define LONG_WALK_BYTES (64 << 10)
/* Streams lie an odd number of these apart, so that they use different sets of the caches. */
#define STREAM_SPACING_BYTES 512
/* How far to read ahead in memory, where the CPU's own prefetcher stops at the end of each page. */
#define MEMORY_AHEAD_BYTES 3072
#define NEAR_AHEAD_BYTES 256

/* A main loop may take its steps from several parts of a range in turn. The CPU then prefetches
 * each part, which keeps more of a distant peer's lines on their way than prefetch instructions
 * can. Order is better for a short range, for many sources, for filling a slot and for streaming.
 */
typedef struct {
    size_t at, first; /* the offsets of this step, and of the last one in the first part */
    size_t step, stride, steps_left, end;
} walk;

INLINE walk start_walk(size_t offset, size_t bytes, size_t step, bool in_order)
{
    const size_t steps = (bytes - offset) / step;
    const size_t each =
        bytes < LONG_WALK_BYTES ? (bytes - 1) / WALK_STREAMS : (bytes - 1) / LONG_WALK_STREAMS;
    const size_t spacings = each / STREAM_SPACING_BYTES + 1;
    const size_t stride =
        in_order || bytes < SHORTEST_SPLIT_BYTES ? step : (spacings | 1) * STREAM_SPACING_BYTES;

    return (walk){offset, offset, step, stride, steps, offset + steps * step};
}

INLINE walk walk_on(walk last)
{
    last.steps_left--;
    last.at += last.stride;
    if (last.at >= last.end)
        last.at = last.first += last.step;
    return last;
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

INLINE void get_pieces(vector *values, const char *from, int vectors, size_t piece)
{
    UNROLLED
    for (int i = 0; i < vectors; i++)
        values[i] = load_piece(from + i * piece, piece);
}

INLINE void copy_step(char *to, const char *from, int vectors, size_t piece, bool stream)
{
    vector values[STEP_VECTORS];

    get_pieces(values, from, vectors, piece);
    put_pieces(to, values, vectors, piece, stream);
}

/* A prefetch past the end of a buffer reads nothing and cannot fault. */
INLINE void read_ahead(const char *input, int vectors, size_t distance)
{
    UNROLLED
    for (int offset = 0; offset < vectors * VECTOR_BYTES; offset += LINE_BYTES)
        __builtin_prefetch((const char *)((uintptr_t)input + distance + offset));
}

/* A Xeon keeps more lines on their way to its second cache than to its first, so it is asked for a
 * slot's in two stages. Zen 3 gains nothing by prefetches here, so only AVX-512 makes them. */
INLINE void read_streams_ahead(walk steps, const char *slot, const char *output)
{
    if (VECTOR_BYTES < LINE_BYTES || steps.stride == steps.step)
        return;
    const uintptr_t far = (uintptr_t)slot + steps.at + OH_PEER_AHEAD_BYTES;
    UNROLLED
    for (size_t offset = 0; offset < steps.step; offset += LINE_BYTES)
        __builtin_prefetch((const char *)(far + offset), 0, 2);
    read_ahead(slot + steps.at, steps.step / VECTOR_BYTES, NEAR_AHEAD_BYTES);
    read_ahead(output + steps.at, steps.step / VECTOR_BYTES, NEAR_AHEAD_BYTES);
}

INLINE void refill_step(char *slot, const char *input, int vectors, size_t piece, bool stream)
{
    if (stream)
        read_ahead(input, vectors, MEMORY_AHEAD_BYTES);
    copy_step(slot, input, vectors, piece, false);
}

/* The buffers of a relay. The flags are constants wherever these functions are inlined. */
typedef struct {
    char *output, *slot;
    const char *input;
    char *input_copy;
    bool empties, refills, copies_input, stream;
} relay_plan;

INLINE void relay_step(relay_plan of, size_t at, int vectors, size_t piece, bool stream)
{
    vector values[STEP_VECTORS];

    if (of.empties)
        copy_step(of.output + at, of.slot + at, vectors, piece, stream);
    if (of.copies_input) {
        get_pieces(values, of.input + at, vectors, piece);
        put_pieces(of.slot + at, values, vectors, piece, false);
        put_pieces(of.input_copy + at, values, vectors, piece, false);
    } else if (of.refills) {
        refill_step(of.slot + at, of.input + at, vectors, piece, stream);
    }
}

INLINE void relay_all(relay_plan of, size_t bytes)
{
    const size_t step = STEP_VECTORS * VECTOR_BYTES;
    size_t end = bytes_before_line(of.empties        ? of.output
                                   : of.copies_input ? of.input_copy
                                                     : of.slot,
                                   bytes);

    /* Pieces up to `end`, steps, and then pieces again. */
    for (size_t offset = 0, piece; offset < bytes; end = bytes) {
        for (; offset < end; offset += piece) {
            piece = next_piece(end - offset);
            relay_step(of, offset, 1, piece, false);
        }
        walk steps = start_walk(offset, bytes, step, of.stream || !of.empties);
        for (; steps.steps_left; steps = walk_on(steps)) {
            read_streams_ahead(steps, of.slot, of.output);
            relay_step(of, steps.at, STEP_VECTORS, VECTOR_BYTES, of.stream);
        }
        offset = steps.end;
    }
    if (of.stream)
        end_streaming();
}

static void copy(char *to, const char *from, size_t bytes, bool stream)
{
    if (stream)
        relay_all((relay_plan){to, (char *)from, .empties = true, .stream = true}, bytes);
    else
        relay_all((relay_plan){to, (char *)from, .empties = true}, bytes);
}

static void relay(char *output, char *slot, const char *input, char *input_copy, size_t bytes,
                  bool stream)
{
#define RELAY(...) relay_all((relay_plan){output, slot, input, input_copy, __VA_ARGS__}, bytes)
    if (!output && !input_copy)
        RELAY(.refills = true);
    else if (!output)
        RELAY(.copies_input = true);
    else if (input_copy)
        RELAY(.empties = true, .copies_input = true);
    else if (stream)
        RELAY(.empties = true, .refills = true, .stream = true);
    else
        RELAY(.empties = true, .refills = true);
#undef RELAY
}

#endif
