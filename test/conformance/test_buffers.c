/* The user's buffers, streams and context. */
#include <sys/mman.h>

#include "test/conformance/suite.h"

/* A multiple of every page size and of the driver's granularity. */
#define BLOCK_BYTES (2 * MIB)

typedef struct {
    char *(*allocate)(const rank *self);
    void (*release)(const rank *self, char *block);
} allocator;

/* The input ends with the block, so a read past it faults wherever nothing is mapped there. */
static void run_on_fresh_blocks(rank *self, allocator from)
{
    for (int turn = 0; turn < (int)by_effort(1, 2, 4) * PLAIN_KINDS; turn++) {
        call one = call_varied(
            (call){turn % PLAIN_KINDS, turn % 2 ? 1024 : 1001, turn % 4 ? ONEHOP_BF16 : ONEHOP_U8},
            turn);
        const buffer *last = &one.buffers[INPUT + 2 * (one.tensors ? one.tensors - 1 : 0)];
        rank_meet(self);
        char *block = from.allocate(self);
        rank_meet(self);
        call_place(self, &one, NULL);
        one.footprint = last->offset + last->bytes;
        one.memory = block + BLOCK_BYTES - one.footprint;
        calls_fill(self, &one, 1);
        calls_submit(self, &one, 1);
        calls_check(self, &one, 1);
        rank_meet(self);
        from.release(self, block);
    }
}

static char *map_pages(const rank *self)
{
    char *block = mmap(NULL, 2 * BLOCK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    CHECK(self, block != MAP_FAILED && mprotect(block, BLOCK_BYTES, PROT_READ | PROT_WRITE) == 0);
    return block;
}

static void unmap_pages(const rank *self, char *block)
{
    CHECK(self, munmap(block, 2 * BLOCK_BYTES) == 0);
}

static void pages_may_be_unmapped_between_calls(rank *self)
{
    run_on_fresh_blocks(self, (allocator){map_pages, unmap_pages});
}

#ifdef OH_WITH_CUDA
static char *take_from_pool(const rank *self)
{
    CUdeviceptr block;

    CHECK_CU(self, MemAllocAsync, &block, BLOCK_BYTES, self->stream);
    return (char *)block;
}

static void return_to_pool(const rank *self, char *block)
{
    CHECK_CU(self, MemFreeAsync, (CUdeviceptr)block, self->stream);
    device_wait(self);
}

static void pool_memory_may_be_freed_between_calls(rank *self)
{
    run_on_fresh_blocks(self, (allocator){take_from_pool, return_to_pool});
}

static char *map_virtual(const rank *self)
{
    const CUmemLocation device = {CU_MEM_LOCATION_TYPE_DEVICE, self->device};
    const CUmemAllocationProp private = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = device};
    const CUmemAccessDesc access = {device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr block;

    CHECK_CU(self, MemCreate, &handle, BLOCK_BYTES, &private, 0);
    CHECK_CU(self, MemAddressReserve, &block, 2 * BLOCK_BYTES, 0, 0, 0);
    CHECK_CU(self, MemMap, block, BLOCK_BYTES, 0, handle, 0);
    CHECK_CU(self, MemRelease, handle);
    CHECK_CU(self, MemSetAccess, block, BLOCK_BYTES, &access, 1);
    return (char *)block;
}

static void unmap_virtual(const rank *self, char *block)
{
    CHECK_CU(self, MemUnmap, (CUdeviceptr)block, BLOCK_BYTES);
    CHECK_CU(self, MemAddressFree, (CUdeviceptr)block, 2 * BLOCK_BYTES);
}

static void virtual_memory_may_be_unmapped_between_calls(rank *self)
{
    int supported;

    CHECK_CU(self, DeviceGetAttribute, &supported,
             CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, self->device);
    if (!supported)
        rank_skip(self, "the device has no virtual memory management");
    run_on_fresh_blocks(self, (allocator){map_virtual, unmap_virtual});
}

static void calls_need_no_current_context_and_leave_none(rank *self)
{
    call one = {ALL_REDUCE, 100, ONEHOP_F32};
    onehop_config config = rank_config(self);
    CUcontext own;
    CUcontext after;

    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    CHECK_CU(self, CtxGetCurrent, &own);
    CHECK_CU(self, CtxSetCurrent, NULL);
    CHECK_OK(self, rank_try_connect(self, &config));
    calls_submit(self, &one, 1);
    CHECK_CU(self, CtxGetCurrent, &after);
    CHECK(self, after == NULL);

    CHECK_CU(self, CtxSetCurrent, own);
    calls_check(self, &one, 1);
    rank_disconnect(self);
    CHECK_CU(self, CtxGetCurrent, &after);
    CHECK(self, after == own);
}

/* Ranks of one process on one GPU would share the null stream, and wait for each other in it. */
static void the_null_stream_serves(rank *self)
{
    call calls[] = {{ALL_REDUCE, 1024, ONEHOP_BF16}, {ALL_GATHER, 33, ONEHOP_U8}};
    rank on_null_stream = *self;

    calls_place(self, calls, LENGTH(calls));
    calls_fill(self, calls, LENGTH(calls));
    on_null_stream.stream = NULL;
    calls_submit(&on_null_stream, calls, LENGTH(calls));
    device_wait(&on_null_stream);
    calls_check(self, calls, LENGTH(calls));
}
#endif

const suite_test buffers_tests[] = {
    TEST(pages_may_be_unmapped_between_calls, NEEDS_CPU),
#ifdef OH_WITH_CUDA
    TEST(pool_memory_may_be_freed_between_calls, NEEDS_GPU),
    TEST(virtual_memory_may_be_unmapped_between_calls, NEEDS_GPU),
    TEST(the_null_stream_serves, NEEDS_GPU | NEEDS_PROCESSES),
    TEST(calls_need_no_current_context_and_leave_none, NEEDS_GPU | OWN_COMMUNICATOR),
#endif
    {0},
};
