#include "test/dropin/app.h"

#define ARENA_FLOATS (8 << 20)

static float *arena;
static CUdeviceptr arena_on_device;
static size_t used;

void buffers_open(void)
{
    ZERO(cuMemHostAlloc((void **)&arena, ARENA_FLOATS * sizeof(float),
                        CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE));
    ZERO(cuMemHostGetDevicePointer(&arena_on_device, arena, 0));
}

float *floats(size_t count)
{
    float *start = arena + used;

    used += (count + 4) & ~(size_t)3;
    CHECK(used <= ARENA_FLOATS);
    for (size_t i = 0; i < count; i++)
        start[i] = -1;
    return start;
}

void *on_device(const void *host)
{
    return (void *)(arena_on_device + ((const char *)host - (const char *)arena));
}

float value(int owner, int salt, size_t index)
{
    return (float)(((unsigned)index * 40503U + owner * 977U + salt * 7919U) * 2654435761U >> 28);
}

float sum_of_values(int size, int salt, size_t index)
{
    float sum = 0;

    for (int peer = 0; peer < size; peer++)
        sum += value(peer, salt, index);
    return sum;
}

void call_fill(call *one, const rank *self, int salt)
{
    const bool has_parts = one->kind != ALL_REDUCE && one->kind != BROADCAST;
    const bool gathers = one->kind == ALL_GATHER;
    const size_t whole = one->count * (has_parts ? self->size : 1);

    if (!one->send) {
        float *large = floats(whole);
        float *other = one->in_place ? large + (has_parts ? self->rank * one->count : 0)
                                     : floats(one->kind == ALL_TO_ALL ? whole : one->count);
        one->send = gathers ? other : large;
        one->recv = gathers ? large : other;
    }
    one->salt = salt;
    for (size_t i = 0; i < (gathers ? one->count : whole); i++)
        one->send[i] = value(self->rank, salt, i);
}

/* NCCL has had it since 2.28. */
#pragma weak ncclAlltoAll

ncclResult_t call_issue(const call *one, const rank *self, CUstream stream)
{
    void *send = on_device(one->send);
    void *recv = on_device(one->recv);

    switch (one->kind) {
    case ALL_GATHER:
        return ncclAllGather(send, recv, one->count, ncclFloat, self->comm, stream);
    case ALL_TO_ALL:
        return ncclAlltoAll(send, recv, one->count, ncclFloat, self->comm, stream);
    case BROADCAST:
        if (one->in_place)
            return ncclBcast(recv, one->count, ncclFloat, one->root, self->comm, stream);
        return ncclBroadcast(self->rank == one->root ? send : NULL, recv, one->count, ncclFloat,
                             one->root, self->comm, stream);
    default:
        return (one->kind == ALL_REDUCE ? ncclAllReduce : ncclReduceScatter)(
            send, recv, one->count, ncclFloat, ncclSum, self->comm, stream);
    }
}

void call_check(const call *one, const rank *self)
{
    const bool scatters = one->kind == REDUCE_SCATTER || one->kind == ALL_TO_ALL;
    const size_t offset = scatters ? self->rank * one->count : 0;

    for (size_t i = 0; i < one->count; i++) {
        if (one->kind == BROADCAST)
            CHECK(one->recv[i] == value(one->root, one->salt, i));
        else if (one->kind == ALL_REDUCE || one->kind == REDUCE_SCATTER)
            CHECK(one->recv[i] == sum_of_values(self->size, one->salt, offset + i));
        else
            for (int peer = 0; peer < self->size; peer++)
                CHECK(one->recv[peer * one->count + i] == value(peer, one->salt, offset + i));
    }
}

call start_sum(const rank *self, size_t count)
{
    call one = {.kind = ALL_REDUCE, .count = count};

    call_fill(&one, self, 1);
    ZERO(call_issue(&one, self, self->stream));
    return one;
}

void team_wait(const team *all)
{
    for (int i = 0; i < all->count; i++)
        ZERO(cuStreamSynchronize(all->ranks[i].stream));
}

void team_call(const team *all, call one)
{
    int salt = (int)one.count + (int)one.kind;
    ncclResult_t result = ncclSuccess;
    call calls[MOST_RANKS];

    if (all->count > 1)
        ZERO(ncclGroupStart());
    for (int i = 0; i < all->count; i++) {
        calls[i] = one;
        call_fill(&calls[i], &all->ranks[i], salt);
        result = call_issue(&calls[i], &all->ranks[i], all->ranks[i].stream);
    }
    ZERO(settle(all, all->count > 1 ? ncclGroupEnd() : result));
    team_wait(all);
    for (int i = 0; i < all->count; i++)
        call_check(&calls[i], &all->ranks[i]);
}

void team_exercise(const team *all)
{
    team_call(all, (call){.kind = ALL_REDUCE, .count = 100, .in_place = true});
    team_call(all, (call){.kind = ALL_GATHER, .count = 17});
    team_call(all, (call){.kind = REDUCE_SCATTER, .count = 32, .in_place = true});
}
