/* Copies. memcpy can neither be told to stream nor be kept from `rep movsb`, which starts slowly.
 */
#ifndef OH_CPU_COPY_H
#define OH_CPU_COPY_H

#include <stdbool.h>

#include "kernels/cpu/vector.h"

#define COPY_STEP (2 * LINE_BYTES)

INLINE void copy_pieces(char *to, const char *from, size_t bytes)
{
    for (size_t offset = 0, piece; offset < bytes; offset += piece) {
        piece = next_piece(bytes - offset);
        store_piece(to + offset, load_piece(from + offset, piece), piece);
    }
}

INLINE void copy_step(char *to, const char *from, bool stream)
{
    vector values[COPY_STEP / VECTOR_BYTES];

    UNROLLED
    for (int i = 0; i < COPY_STEP / VECTOR_BYTES; i++)
        values[i] = load(from + i * VECTOR_BYTES);
    UNROLLED
    for (int i = 0; i < COPY_STEP / VECTOR_BYTES; i++) {
        if (stream)
            store_streaming(to + i * VECTOR_BYTES, values[i]);
        else
            store(to + i * VECTOR_BYTES, values[i]);
    }
}

static void copy(char *to, const char *from, size_t bytes, bool stream)
{
    size_t offset = bytes_before_line(to, bytes);

    copy_pieces(to, from, offset);
    if (stream) {
        for (; offset + COPY_STEP <= bytes; offset += COPY_STEP)
            copy_step(to + offset, from + offset, true);
        end_streaming();
    }
    for (; offset + COPY_STEP <= bytes; offset += COPY_STEP)
        copy_step(to + offset, from + offset, false);
    copy_pieces(to + offset, from + offset, bytes - offset);
}

#endif
