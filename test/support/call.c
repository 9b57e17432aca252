/* Laying out, filling and making calls. */
#include "test/support/call.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/support/device.h"
#include "test/support/image.h"

static void size_plain_buffers(const rank *self, call *one)
{
    size_t part = one->count * number_types[one->dtype].bytes;
    size_t whole = one->kind == ALL_REDUCE ? part : part * self->world_size;
    bool gathers = one->kind == ALL_GATHER;

    one->buffers[INPUT] = (buffer){0, gathers ? part : whole, true, one->in_place && gathers};
    one->buffers[OUTPUT] = (buffer){0, gathers ? whole : part, true, one->in_place && !gathers};
}

static void size_rmsnorm_buffers(call *one)
{
    const norm_form *form = &one->norm;
    size_t row = form->hidden_size * number_types[one->dtype].bytes;
    size_t bytes = one->count * row;
    buffer *buffers = one->buffers;

    buffers[INPUT] = (buffer){0, bytes, true};
    buffers[WEIGHT] = (buffer){0, row, true};
    buffers[RESIDUAL_IN] = (buffer){0, bytes, !form->no_residual_in};
    buffers[OUTPUT] = (buffer){0, bytes, form->output != ABSENT, form->output >= OVER_INPUT};
    buffers[RESIDUAL_OUT] =
        (buffer){0, bytes, form->residual_out != ABSENT, form->residual_out >= OVER_INPUT};
    buffers[OUTPUT_FP8] = (buffer){0, one->count * form->hidden_size, form->fp8_dtype};
    buffers[FP8_SCALE] = (buffer){0, sizeof(float), form->fp8_dtype};
}

static size_t aliased_offset(const rank *self, const call *one, buffer_role role)
{
    if (one->kind == RMSNORM) {
        placement where = role == OUTPUT ? one->norm.output : one->norm.residual_out;
        return one->buffers[where == OVER_INPUT ? INPUT : RESIDUAL_IN].offset;
    }
    size_t shard = one->kind == ALL_REDUCE ? 0 : self->number * one->buffers[role].bytes;
    return one->buffers[role == INPUT ? OUTPUT : INPUT].offset + shard;
}

/* Every power of two up to 16 turns up as an alignment, next to peers with other ones. */
static size_t skew(const rank *self, const call *one, buffer_role role)
{
    static const size_t skews[] = {1, 0, 2, 8, 7, 4, 16, 13, 12, 6, 15};
    size_t chosen = skews[(one->misalign + self->number + 3 * role) % 11];

    if (!one->misalign)
        return 0;
    return role == FP8_SCALE ? chosen / sizeof(float) * sizeof(float) : chosen;
}

size_t call_place(const rank *self, call *one, char *memory)
{
    size_t end = GUARD_BYTES;

    memset(one->buffers, 0, sizeof one->buffers);
    if (one->kind == RMSNORM)
        size_rmsnorm_buffers(one);
    else
        size_plain_buffers(self, one);
    for (buffer_role role = 0; role < BUFFER_COUNT; role++) {
        buffer *own = &one->buffers[role];
        if (own->present && !own->aliased) {
            own->offset = end + skew(self, one, role);
            end += (own->bytes / GUARD_BYTES + 2) * GUARD_BYTES;
        }
    }
    for (buffer_role role = 0; role < BUFFER_COUNT; role++)
        if (one->buffers[role].aliased)
            one->buffers[role].offset = aliased_offset(self, one, role);
    one->memory = memory;
    return one->footprint = end;
}

void calls_place(rank *self, call *calls, int count)
{
    size_t bytes = 0;

    for (int i = 0; i < count; i++)
        bytes += call_place(self, &calls[i], NULL);
    char *next = device_reserve(self, bytes);
    for (int i = 0; i < count; i++)
        next += call_place(self, &calls[i], next);
}

span input_span(const rank *self, const call *one, buffer_role role)
{
    value_kind kind = role == INPUT ? one->values : VALUES_ORDINARY;

    return (span){
        .role = role,
        .count = one->buffers[role].bytes / number_types[one->dtype].bytes,
        .source = {kind, one->dtype, scramble(one->seed + role), self->world_size},
        .rank_number = role != INPUT && one->norm.alike ? 0 : self->number,
        .first = role == WEIGHT ? 0 : one->first,
    };
}

void span_write(const call *one, const span *part, char *to, size_t count)
{
    size_t width = number_types[one->dtype].bytes;

    for (size_t i = 0; i < count && i < VALUES_PERIOD; i++)
        number_store(one->dtype, to, i,
                     part->rank_number == REDUCED
                         ? value_reduced(&part->source, one->op, part->first + i)
                         : value_at(&part->source, part->rank_number, part->first + i));
    for (size_t i = VALUES_PERIOD; i < count; i += VALUES_PERIOD)
        memcpy(to + i * width, to, (count - i < VALUES_PERIOD ? count - i : VALUES_PERIOD) * width);
}

static void write_guards_and_poison(const rank *self, const call *one, char *image)
{
    size_t at = 0;

    for (const buffer *own = one->buffers; own < one->buffers + BUFFER_COUNT; own++) {
        if (!own->present || own->aliased)
            continue;
        for (; at < own->offset; at++)
            image[at] = (char)guard_byte(self, at);
        memset(image + at, POISON, own->bytes);
        at += own->bytes;
    }
    for (; at < one->footprint; at++)
        image[at] = (char)guard_byte(self, at);
}

void image_write(const rank *self, const call *one, char *image)
{
    static const buffer_role inputs[] = {INPUT, RESIDUAL_IN, WEIGHT};

    write_guards_and_poison(self, one, image);
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        span input = input_span(self, one, inputs[i]);
        if (one->buffers[input.role].present)
            span_write(one, &input, image + one->buffers[input.role].offset, input.count);
    }
    if (one->buffers[FP8_SCALE].present)
        memcpy(image + one->buffers[FP8_SCALE].offset, &one->norm.fp8_scale, sizeof(float));
}

void call_fill(const rank *self, const call *one)
{
    if (!self->cuda) {
        image_write(self, one, one->memory);
        return;
    }
    char *image = malloc(one->footprint);
    CHECK(self, image);
    image_write(self, one, image);
    device_write(self, one->memory, image, one->footprint);
    free(image);
}

void calls_fill(const rank *self, call *calls, int count)
{
    for (int i = 0; i < count; i++) {
        calls[i].seed = rank_next_seed(self);
        call_fill(self, &calls[i]);
    }
    /* On a time-sliced GPU, a peer's waiting kernel would cost each copy a slice. */
    rank_meet(self);
}

void *call_buffer(const call *one, buffer_role role)
{
    return one->buffers[role].present ? one->memory + one->buffers[role].offset : NULL;
}

onehop_rmsnorm call_rmsnorm(const call *one)
{
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;

    norm.rows = one->count;
    norm.hidden_size = one->norm.hidden_size;
    norm.dtype = one->dtype;
    norm.fp8_dtype = one->norm.fp8_dtype ?: norm.fp8_dtype;
    norm.input = call_buffer(one, INPUT);
    norm.residual_in = call_buffer(one, RESIDUAL_IN);
    norm.residual_out = call_buffer(one, RESIDUAL_OUT);
    norm.weight = call_buffer(one, WEIGHT);
    norm.weight_bias = one->norm.weight_bias;
    norm.epsilon = one->norm.epsilon;
    norm.output = call_buffer(one, OUTPUT);
    norm.output_fp8 = call_buffer(one, OUTPUT_FP8);
    norm.fp8_scale = call_buffer(one, FP8_SCALE);
    return norm;
}

onehop_status call_start(const rank *self, const call *one)
{
    const void *send = call_buffer(one, INPUT);
    void *recv = call_buffer(one, OUTPUT);
    onehop_rmsnorm norm = call_rmsnorm(one);

    if (one->delay_ms)
        sleep_ms(one->delay_ms);
    switch (one->kind) {
    case ALL_REDUCE:
        return onehop_all_reduce(send, recv, one->count, one->dtype, one->op, self->comm,
                                 self->stream);
    case ALL_GATHER:
        return onehop_all_gather(send, recv, one->count, one->dtype, self->comm, self->stream);
    case REDUCE_SCATTER:
        return onehop_reduce_scatter(send, recv, one->count, one->dtype, one->op, self->comm,
                                     self->stream);
    default:
        return onehop_all_reduce_rmsnorm(&norm, self->comm, self->stream);
    }
}

typedef struct {
    const call *calls;
    int count;
} batch;

static void start_batch(rank *self, void *argument)
{
    const batch *all = argument;

    for (const call *one = all->calls; one < all->calls + all->count; one++)
        if (call_start(self, one))
            rank_fail(self, "%s: %s", call_describe(one), onehop_last_error());
}

void calls_submit(rank *self, const call *calls, int count)
{
    rank_drive(self, start_batch, &(batch){calls, count});
}

void calls_run(rank *self, call *calls, int count)
{
    calls_place(self, calls, count);
    calls_fill(self, calls, count);
    calls_submit(self, calls, count);
    calls_check(self, calls, count);
}

const char *call_describe(const call *one)
{
    static const char *const kinds[] = {"all-reduce", "all-gather", "reduce-scatter"};
    static const char *const places[] = {"apart", "absent", "over input", "over residual_in"};
    static const char *const values[] = {"ordinary",   "any",      "special",
                                         "NaN",        "reserved", "reserved-sum",
                                         "cancelling", "small",    "rarely NaN"};
    static _Thread_local char text[320];
    const norm_form *form = &one->norm;
    const char *type = number_types[one->dtype].name;
    int length;

    if (one->kind == RMSNORM)
        length = snprintf(text, sizeof text,
                          "rmsnorm of %zu x %zu %s, output %s, residual_out %s, %s residual_in%s%s",
                          one->count, form->hidden_size, type, places[form->output],
                          places[form->residual_out], form->no_residual_in ? "no" : "with",
                          form->fp8_dtype ? ", " : "",
                          form->fp8_dtype ? number_types[form->fp8_dtype].name : "");
    else
        length = snprintf(text, sizeof text, "%s of %zu %s%s%s%s", kinds[one->kind], one->count,
                          type, one->kind == ALL_GATHER ? "" : ", ",
                          one->kind == ALL_GATHER ? "" : op_names[one->op],
                          one->in_place ? ", in place" : "");
    snprintf(text + length, sizeof text - length, ", %s values%s", values[one->values],
             one->misalign ? ", misaligned" : "");
    return text;
}
