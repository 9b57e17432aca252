#include "support.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

static size_t free_bytes(void)
{
    size_t bytes;
    OK(cuMemGetInfo(&bytes, NULL));
    return bytes;
}

TEST(a_call_with_no_current_context_fails)
{
    CUcontext context = use_device(0);
    CUcontext popped;
    CUdeviceptr address;
    OK(cuCtxPopCurrent(&popped));
    assert_ptr_equal(popped, context);
    FAILS(INVALID_CONTEXT, cuMemAlloc(&address, 4));
    FAILS(INVALID_CONTEXT, cuStreamSynchronize(NULL));
    OK(cuCtxPushCurrent(context));
    OK(cuMemAlloc(&address, 4));
}

TEST(the_last_release_destroys_what_a_context_holds)
{
    use_device(0);
    CUdeviceptr address = new_zeros(4);
    CUstream stream = new_stream();
    OK(cuDevicePrimaryCtxRelease(0));
    FAILS(CONTEXT_IS_DESTROYED, cuMemFree(address));
    use_device(0);
    FAILS(INVALID_VALUE, cuMemFree(address));
    FAILS(INVALID_HANDLE, cuStreamSynchronize(stream));
}

static void use_cuda(int socket)
{
    (void)socket;
    FAILS(NOT_INITIALIZED, cuCtxSynchronize());
    FAILS(NOT_INITIALIZED, cuInit(0));
}

TEST(cuda_does_not_work_in_a_forked_child)
{
    use_device(0);
    assert_int_equal(end_of(spawn(use_cuda)), 0);
}

static void dereference_device_memory(int socket)
{
    (void)socket;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    use_device(0);
    exit(*(volatile int *)new_zeros(4));
}

TEST(the_host_cannot_dereference_a_device_pointer)
{
    assert_int_equal(end_of(spawn(dereference_device_memory)), -SIGSEGV);
}

TEST(fresh_memory_holds_garbage_for_kernels_and_copies_alike)
{
    use_device(0);
    CUdeviceptr out = new_zeros(4);
    CUdeviceptr fresh;
    OK(cuMemAlloc(&fresh, MIB));
    OK(LAUNCH(.kernel = "copy", .to = out, .from = fresh + 9000));
    assert_int_not_equal(word_at(out), 0);
    assert_int_equal(word_at(out), word_at(fresh + 9000));
    assert_int_not_equal(word_at(fresh + 9004), word_at(fresh + 9000));
    assert_int_not_equal(word_at(fresh + MIB - 4), 0);
}

TEST(memsets_and_copies_change_exactly_their_bytes)
{
    enum { BYTES = 20 * 4096 };
    static unsigned char expected[BYTES];
    static unsigned char got[BYTES];
    use_device(0);
    CUdeviceptr memory = new_zeros(BYTES);
    OK(cuMemsetD32(memory + 4092, 0x04030201, 5000));
    for (int i = 0; i < 20000; i++)
        expected[4092 + i] = 1 + i % 4;
    OK(cuMemsetD8(memory + 8191, 9, 4099));
    memset(expected + 8191, 9, 4099);
    OK(cuMemcpyDtoD(memory + 40001, memory + 3000, 30000));
    memcpy(expected + 40001, expected + 3000, 30000);
    OK(cuMemcpyDtoH(got, memory, BYTES));
    assert_memory_equal(got, expected, BYTES);
    FAILS(INVALID_VALUE, cuMemsetD32(memory + 2, 0, 1));
    FAILS(INVALID_VALUE, cuMemsetD8(memory + 1, 0, BYTES));
    FAILS(INVALID_VALUE, cuMemcpyDtoH(got, memory + 1, BYTES));
    FAILS(INVALID_VALUE, cuMemcpyDtoH((void *)memory, memory + 4, 4));
}

TEST(memory_is_counted_exactly_and_costs_nothing_until_touched)
{
    const size_t large = (size_t)60 << 30;
    use_device(0);
    size_t before = free_bytes();
    CUdeviceptr address;
    CUdeviceptr second;
    OK(cuMemAlloc(&address, large + 1));
    assert_int_equal(before - free_bytes(), large + 1);
    FAILS(OUT_OF_MEMORY, cuMemAlloc(&second, large));
    OK(cuMemsetD32(address, 7, 1 << 28));
    OK(store(address + large - 4, 5));
    assert_int_equal(word_at(address + large - 4) * 10 + word_at(address + (1 << 29)), 57);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    assert_in_range(usage.ru_maxrss, 1, 64 << 10);
    OK(cuMemFree(address));
    assert_int_equal(free_bytes(), before);
    FAILS(INVALID_VALUE, cuMemFree(address));
}

TEST(a_store_past_the_end_faults_and_the_fault_lasts)
{
    keep_stderr();
    use_device(0);
    CUdeviceptr memory = new_zeros(100);
    OK(store(memory + 96, 1));
    FAILS(ILLEGAL_ADDRESS, store(memory + 100, 1));
    FAILS(ILLEGAL_ADDRESS, cuMemAlloc(&memory, 4));
    assert_true(printed("CUDA_ERROR_ILLEGAL_ADDRESS"));
    use_device(1);
    FAILS(MISALIGNED_ADDRESS, store(new_zeros(8) + 2, 1));
}

TEST(a_peers_memory_needs_peer_access_which_pools_never_give)
{
    keep_stderr();
    CUcontext owner = use_device(0);
    CUdeviceptr memory = new_zeros(4);
    CUdeviceptr pooled;
    OK(cuMemAllocAsync(&pooled, 4, NULL));
    use_device(1);
    FAILS(ILLEGAL_ADDRESS, store(memory, 1));
    use_device(2);
    OK(cuCtxEnablePeerAccess(owner, 0));
    FAILS(PEER_ACCESS_ALREADY_ENABLED, cuCtxEnablePeerAccess(owner, 0));
    OK(store(memory, 2));
    assert_int_equal(word_at(memory), 2);
    FAILS(ILLEGAL_ADDRESS, store(pooled, 1));
}

TEST(cards_without_peer_access_refuse_it)
{
    set("CUDASIM_MACHINE", "pcie-nop2p");
    CUcontext owner = use_device(0);
    CUdeviceptr mapped = map_granule(new_granule(0, 0), 0);
    use_device(1);
    int can;
    OK(cuDeviceCanAccessPeer(&can, 1, 0));
    assert_int_equal(can, 0);
    FAILS(PEER_ACCESS_UNSUPPORTED, cuCtxEnablePeerAccess(owner, 0));
    FAILS(INVALID_DEVICE, allow(mapped, 1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
}

TEST(a_broken_link_swallows_stores_between_its_two_gpus_only)
{
    set("CUDASIM_BROKEN_LINK", "1-2");
    CUcontext owner = use_device(1);
    CUdeviceptr memory = new_zeros(4);
    for (int device = 3; device >= 2; device--) {
        use_device(device);
        OK(cuCtxEnablePeerAccess(owner, 0));
        OK(store(memory, device));
        assert_int_equal(word_at(memory), 3);
    }
}

TEST(pool_memory_is_freed_in_stream_order)
{
    keep_stderr();
    use_device(0);
    CUstream stream = new_stream();
    CUdeviceptr pooled;
    volatile uint32_t *gate = block_stream(stream);
    OK(cuMemAllocAsync(&pooled, 4, stream));
    OK(LAUNCH(.kernel = "store", .to = pooled, .stream = stream));
    OK(cuMemFreeAsync(pooled, stream));
    *gate = 1;
    OK(cuStreamSynchronize(stream));
    FAILS(ILLEGAL_ADDRESS, store(pooled, 1));
}

TEST(registered_host_memory_needs_its_device_pointer_and_flags)
{
    keep_stderr();
    use_device(0);
    uint32_t *host = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CUdeviceptr mapped;
    FAILS(INVALID_VALUE, cuMemHostGetDevicePointer(&mapped, host, 0));
    OK(cuMemHostRegister(host, 8192, 0));
    FAILS(INVALID_VALUE, cuMemHostGetDevicePointer(&mapped, host, 0));
    FAILS(HOST_MEMORY_ALREADY_REGISTERED, cuMemHostRegister(host + 1024, 4096, 0));
    FAILS(HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(host + 1));
    OK(cuMemHostUnregister(host));
    OK(cuMemHostRegister(host, 8192, CU_MEMHOSTREGISTER_DEVICEMAP));
    OK(cuMemHostGetDevicePointer(&mapped, host + 1500, 0));
    OK(store(mapped, 6));
    assert_int_equal(host[1500], 6);
    FAILS(ILLEGAL_ADDRESS, store((CUdeviceptr)host, 1));
    use_device(1);
    FAILS(ILLEGAL_ADDRESS, store(mapped, 1));
}

TEST(virtual_memory_keeps_to_granules_and_reservations)
{
    use_device(0);
    CUmemAllocationProp properties = properties_of(0, 0);
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    FAILS(INVALID_VALUE, cuMemCreate(&handle, MIB, &properties, 0));
    size_t before = free_bytes();
    OK(cuMemCreate(&handle, 2 * GRANULE, &properties, 0));
    OK(cuMemAddressReserve(&address, 2 * GRANULE, 0, 0, 0));
    FAILS(INVALID_VALUE, cuMemMap(address, GRANULE, GRANULE, handle, 0));
    FAILS(INVALID_VALUE, cuMemMap(address + GRANULE, 2 * GRANULE, 0, handle, 0));
    OK(cuMemMap(address, 2 * GRANULE, 0, handle, 0));
    FAILS(INVALID_VALUE, cuMemMap(address, GRANULE, 0, handle, 0));
    FAILS(INVALID_VALUE, cuMemUnmap(address, GRANULE));
    FAILS(INVALID_VALUE, cuMemAddressFree(address, 2 * GRANULE));
    OK(cuMemRelease(handle));
    FAILS(INVALID_VALUE, cuMemRelease(handle));
    assert_int_equal(before - free_bytes(), 2 * GRANULE);
    OK(cuMemUnmap(address, 2 * GRANULE));
    assert_int_equal(free_bytes(), before);
    OK(cuMemAddressFree(address, 2 * GRANULE));
    assert_int_equal(cudasim_live(NULL), cudasim_live("contexts"));
}

TEST(a_mapping_gives_each_device_only_the_access_that_was_set)
{
    keep_stderr();
    use_device(0);
    CUdeviceptr address = map_granule(new_granule(0, 0), 0);
    OK(allow(address, 1, CU_MEM_ACCESS_FLAGS_PROT_READ));
    OK(store(address, 8));
    use_device(1);
    assert_int_equal(word_at(address), 8);
    FAILS(ILLEGAL_ADDRESS, store(address, 1));
    use_device(2);
    FAILS(INVALID_VALUE, cuMemsetD8(address, 0, 1));
    FAILS(ILLEGAL_ADDRESS, store(address, 1));
}
