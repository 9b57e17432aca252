/* Whose a call is, and that NCCL's answers stay. One process per rank. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "test/dropin/app.h"

#define COUNT 24

static void run(const team *world, ncclResult_t result)
{
    ZERO(settle(world, result));
    team_wait(world);
}

static void show_floats(const char *name, const float *data, int count)
{
    printf("%s:", name);
    for (int i = 0; i < count; i++)
        printf(" %g", data[i]);
    printf("\n");
}

static void multiply_and_sum(const team *world, const rank *self)
{
    call one = {.kind = ALL_REDUCE, .count = COUNT};
    float scale = 0.5F;
    ncclRedOp_t op;

    call_fill(&one, self, 1);
    ZERO(ncclRedOpCreatePreMulSum(&op, &scale, ncclFloat, ncclScalarHostImmediate, self->comm));
    run(world, ncclAllReduce(on_device(one.send), on_device(one.recv), COUNT, ncclFloat, op,
                             self->comm, self->stream));
    ZERO(ncclRedOpDestroy(op, self->comm));
    for (int i = 0; i < COUNT; i++)
        CHECK(one.recv[i] == sum_of_values(self->size, 1, i) / 2);
}

static void use_registered_memory(const team *world, const rank *self)
{
    float data[COUNT];
    ncclWindow_t window;
    void *memory;
    void *handle;

    for (int i = 0; i < COUNT; i++)
        data[i] = value(self->rank, 2, i);
    ZERO(ncclMemAlloc(&memory, 4096));
    ZERO(ncclCommRegister(self->comm, memory, 4096, &handle));
    ZERO(ncclGroupStart());
    ZERO(ncclCommWindowRegister(self->comm, memory, 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
    ZERO(settle(world, ncclGroupEnd()));
    ZERO(cuMemcpyHtoDAsync((CUdeviceptr)memory, data, sizeof data, self->stream));
    run(world, ncclAllReduce(memory, memory, COUNT, ncclFloat, ncclSum, self->comm, self->stream));
    ZERO(cuMemcpyDtoH(data, (CUdeviceptr)memory, sizeof data));
    for (int i = 0; i < COUNT; i++)
        CHECK(data[i] == sum_of_values(self->size, 2, i));
    ZERO(ncclCommWindowDeregister(self->comm, window));
    ZERO(ncclCommDeregister(self->comm, handle));
    ZERO(ncclMemFree(memory));
}

static void show_other_collectives(const team *world, const rank *self)
{
    call one = {.kind = REDUCE_SCATTER, .count = 2};
    float *out = floats(2 * self->size);
    void *recv = on_device(out);
    ncclComm_t comm = self->comm;

    call_fill(&one, self, 3);
    void *send = on_device(one.send);
#define SHOW_RESULT(call) (run(world, call), show_floats(#call, out, 2 * self->size))
    SHOW_RESULT(ncclBroadcast(send, recv, 2, ncclFloat, 1, comm, self->stream));
    SHOW_RESULT(ncclReduce(send, recv, 3, ncclFloat, ncclMax, 0, comm, self->stream));
    SHOW_RESULT(ncclBcast(recv, 3, ncclFloat, 0, comm, self->stream));
    SHOW_RESULT(ncclAlltoAll(send, recv, 2, ncclFloat, comm, self->stream));
    SHOW_RESULT(ncclGather(send, recv, 2, ncclFloat, 1, comm, self->stream));
    SHOW_RESULT(ncclScatter(send, recv, 2, ncclFloat, 0, comm, self->stream));
    SHOW_RESULT(ncclAllReduce(send, recv, 0, ncclFloat, ncclSum, comm, self->stream));
    SHOW_RESULT(ncclAllGather(NULL, NULL, 0, ncclFloat, comm, self->stream));
    SHOW_RESULT(ncclAllReduce(send, recv, 3, ncclFloat, ncclMin, comm, self->stream));
    SHOW_RESULT(ncclAllReduce(send, recv, 3, ncclFloat, ncclProd, comm, self->stream));
    SHOW_RESULT(ncclReduceScatter(send, recv, 2, ncclUint32, ncclMax, comm, self->stream));
}

static void show_refusals(const rank *self)
{
    void *data = on_device(floats(COUNT));
    ncclResult_t state;
    ncclComm_t made;

    SHOW(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, self->comm, self->stream));
    puts(ncclGetLastError(NULL));
    SHOW(ncclAllReduce(data, data, 1, ncclFloat, (ncclRedOp_t)-1, self->comm, self->stream));
    SHOW(ncclAllReduce(data, data, 1, ncclFloat, ncclSum, NULL, self->stream));
    SHOW(ncclSend(data, 1, ncclFloat, self->size, self->comm, self->stream));
    SHOW(ncclGroupEnd());
    SHOW(ncclCommGetAsyncError(NULL, &state));
    SHOW(ncclCommGetAsyncError(self->comm, NULL));
    SHOW(ncclCommInitRank(&made, 2, (ncclUniqueId){{0}}, 2));
    SHOW(ncclCommInitAll(NULL, 1, NULL));
    SHOW(ncclCommInitAll(&made, 1, (int[]){99}));
    SHOW(ncclCommSplit(self->comm, 0, 0, NULL, NULL));
    SHOW(ncclCommRevoke(self->comm, 1));
    SHOW(ncclCommDestroy(NULL));
    SHOW(ncclCommAbort(NULL));
}

void answers(team *world)
{
    const rank *self = world->ranks;
    int version;

    ZERO(ncclGetVersion(&version));
    printf("version %d, rank %d of %d, device %d\n", version, self->rank, self->size, self->device);
    multiply_and_sum(world, self);
    use_registered_memory(world, self);
    show_other_collectives(world, self);
    show_refusals(self);
    team_exercise(world);
}

/* The tests' tuning file hands calls of 4 KiB or more to NCCL. */
void sizes(team *world)
{
    for (collective kind = ALL_REDUCE; kind <= ALL_TO_ALL; kind++) {
        team_call(world, (call){.kind = kind, .count = 1023});
        team_call(world, (call){.kind = kind, .count = 1024});
    }
}

void moves(team *world)
{
    int version;

    for (int root = 0; root < world_size; root++) {
        team_call(world, (call){.kind = BROADCAST, .count = 5 + root, .root = root});
        team_call(world, (call){BROADCAST, 300 + root, .in_place = true, .root = root});
    }
    ZERO(ncclGetVersion(&version));
    if (version >= NCCL_VERSION(2, 28, 0))
        team_call(world, (call){.kind = ALL_TO_ALL, .count = 33});
}

/* Sums a row of bf16 alone, and as the first of 64, and says whether the bits are the same. With
 * 3 ranks each sum is of 256, 1 and 1, where rounding at every step can lose the ones. */
void same_bits_at_any_size(team *world)
{
    enum { ROW = 64 };
    const rank *self = world->ranks;
    uint16_t *send = (uint16_t *)floats(ROW * ROW / 2);
    uint16_t *results[2] = {(uint16_t *)floats(ROW / 2), (uint16_t *)floats(ROW * ROW / 2)};

    for (int i = 0; i < ROW * ROW; i++)
        send[i] = (self->rank + i) % self->size ? 0x3f80 : 0x4380;
    for (int rows = 1, i = 0; i < 2; rows = ROW, i++)
        run(world, ncclAllReduce(on_device(send), on_device(results[i]), (size_t)rows * ROW,
                                 ncclBfloat16, ncclSum, self->comm, self->stream));
    printf("%s bits, from %#x %#x %#x\n",
           memcmp(results[0], results[1], ROW * sizeof *send) ? "other" : "the same", results[0][0],
           results[0][1], results[0][2]);
}

/* NCCL's minimum and maximum skip a NaN, and its average cannot overflow. */
void nans(team *world)
{
    const rank *self = world->ranks;

    for (size_t count = 4; count <= 4096; count *= 1024) {
        for (ncclRedOp_t op = ncclMax; op <= ncclAvg; op++) {
            float *data = floats(count);
            data[0] = op == ncclAvg ? 3e38F : self->rank ? NAN : 1;
            run(world, ncclAllReduce(on_device(data), on_device(data), count, ncclFloat, op,
                                     self->comm, self->stream));
            printf("%g ", data[0]);
        }
    }
}
