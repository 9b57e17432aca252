#include "test/conformance/suite.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define QUEUE_BYTES (8 * MIB)

static void check_mode(const rank *self)
{
    onehop_info info = rank_info(self);

    CHECK(self, info.rank == self->number && info.world_size == self->world_size);
    CHECK(self, info.device == self->device && info.failed_rank == -1 && info.calls == 0);
    CHECK(self, (info.sharing == ONEHOP_SHARING_CPU) == !self->cuda);
    if (options.sharing >= 0 && (int)info.sharing != options.sharing)
        rank_fail(self, "the sharing mode should be %s, and is %s", sharing_names[options.sharing],
                  sharing_names[info.sharing]);
    if (options.multicast >= 0 && !info.multicast != !options.multicast)
        rank_fail(self, "multicast should be %s", options.multicast ? "on" : "off");
}

void connect_as_expected(rank *self)
{
    rank_connect(self);
    check_mode(self);
    rank_meet(self);
}

char *swap_setting(const rank *self, const char *name, const char *value)
{
    const char *current = getenv(name);
    char *before = current ? strdup(current) : NULL;

    rank_setenv(self, name, value);
    return before;
}

void restore_setting(const rank *self, const char *name, char *before)
{
    rank_setenv(self, name, before);
    free(before);
}

void connect_with(rank *self, const char *name, const char *value)
{
    char *before = swap_setting(self, name, value);

    connect_as_expected(self);
    restore_setting(self, name, before);
}

static void print_mode(const rank *self)
{
    static const call samples[] = {{ALL_REDUCE, 512, ONEHOP_BF16},
                                   {ALL_REDUCE, 32 * KIB, ONEHOP_BF16},
                                   {ALL_REDUCE, MIB, ONEHOP_BF16},
                                   {ALL_GATHER, 7168, ONEHOP_BF16}};
    onehop_info info = rank_info(self);

    printf("mode: %d ranks, sharing %s, multicast %s, %zu bytes each\n", info.world_size,
           sharing_names[info.sharing], info.multicast ? "on" : "off", info.buffer_bytes);
    for (const call *sample = samples; sample < samples + LENGTH(samples); sample++)
        printf("path: %s of %zu bytes: %s\n", call_kinds[sample->kind].name, call_bytes(sample),
               call_path(self, sample));
}

void the_world_forms_in_the_expected_mode(rank *self)
{
    const call sample = {ALL_REDUCE, 32 * KIB, ONEHOP_BF16};
    onehop_config config = rank_config(self);
    onehop_status status = rank_try_connect(self, &config);

    if (options.may_be_refused && (status == ONEHOP_ERR_UNSUPPORTED || status == ONEHOP_ERR_CUDA) &&
        self->number == 0)
        rank_skip(self, onehop_last_error());
    rank_meet(self);
    CHECK_OK(self, status);
    if (self->number == 0)
        print_mode(self);
    check_mode(self);
    if (options.path && !strstr(call_path(self, &sample), options.path))
        rank_fail(self, "the path should hold \"%s\", and is \"%s\"", options.path,
                  call_path(self, &sample));
}

size_t bytes_for_rounds(const rank *self, int rounds)
{
    size_t buffer_bytes = options.world.max_buffer_bytes ?: rank_info(self).buffer_bytes;
    size_t slot_bytes = buffer_bytes / 2 / self->world_size;
    size_t bound = by_effort(64 * KIB, 4 * MIB, 16 * MIB);

    return (slot_bytes < bound ? slot_bytes : bound) / 16 * 16 * rounds;
}

call call_of_turn(int turn, size_t count, onehop_dtype dtype)
{
    call one = {turn % ALL_KINDS, count, dtype};

    if (one.kind == RMSNORM) {
        one.norm.hidden_size = count < 264 ? count ?: 1 : 264;
        one.count /= one.norm.hidden_size;
        one.dtype = dtype == ONEHOP_BF16 || dtype == ONEHOP_F16 ? dtype : ONEHOP_F32;
    }
    return call_varied(one, options.world.seed << 32 | (unsigned)turn);
}

void queue_run(call_queue *queue)
{
    calls_run(queue->self, queue->calls, queue->count);
    queue->count = 0;
    queue->bytes = 0;
}

void queue_add(call_queue *queue, call one)
{
    queue->bytes += call_place(queue->self, &one, NULL);
    queue->calls[queue->count++] = one;
    if (queue->count == LENGTH(queue->calls) || queue->bytes > QUEUE_BYTES)
        queue_run(queue);
}

void queue_add_varied(call_queue *queue, call one)
{
    queue_add(queue, call_varied(one, rank_next_seed(queue->self)));
}

onehop_status failing_call(const rank *self, const call *one)
{
    onehop_status status = call_start(self, one);

    if (status || !self->cuda)
        return status;
    call_check_failed(self, one);
    return onehop_comm_status(self->comm);
}

static const call too_large = {ALL_REDUCE, (size_t)1 << 34, ONEHOP_BF16};

void connect_to_decline(rank *self)
{
    onehop_config config = rank_config(self);

    config.fallback = ONEHOP_FALLBACK_DECLINE;
    CHECK_OK(self, rank_try_connect(self, &config));
    if (call_route(self, &too_large) != ONEHOP_PATH_DECLINED)
        rank_skip(self, "this world declines no call");
}

void decline_a_call(const rank *self)
{
    CHECK_STATUS(self, call_start(self, &too_large), ONEHOP_ERR_UNSUPPORTED, "declined");
}
