/* What a call's memory must hold, before and after. Private to the harness. */
#ifndef TEST_SUPPORT_IMAGE_H
#define TEST_SUPPORT_IMAGE_H

#include "test/support/call.h"

#define GUARD_BYTES 256
#define POISON 0xa5 /* in outputs before the call */

/* Guards differ by place and rank, or a copy that ran past its end would restore them. */
static inline unsigned char guard_byte(const rank *self, size_t offset)
{
    return scramble(offset * ONEHOP_MAX_RANKS + self->number);
}

/* `count` elements from element `start` of a buffer, which are a source's values from `first` on:
 * one rank's, or with REDUCED all ranks' under the call's operation. */
enum { REDUCED = -1 };
typedef struct {
    buffer_role role;
    size_t start, count;
    value_source source;
    int rank_number;
    size_t first;
} span;

/* All of an input buffer: INPUT, RESIDUAL_IN or WEIGHT. */
span input_span(const rank *self, const call *one, buffer_role role);
/* Writes the span's first `count` elements. */
void span_write(const call *one, const span *part, char *to, size_t count);
/* The call's memory before the call. */
void image_write(const rank *self, const call *one, char *image);

_Noreturn void fail_element(const rank *self, const call *one, buffer_role role, size_t element,
                            uint64_t expected, uint64_t actual);
void check_rmsnorm_outputs(const rank *self, const call *one, const char *image);

#endif
