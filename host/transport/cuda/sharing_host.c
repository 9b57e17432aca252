/* Pinned host memory, for GPUs with no peer access: a memfd that every rank maps and registers. */
#include "transport/cuda/modes.h"

#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "base/descriptors.h"

static onehop_status map(oh_shared *shared, int rank, bool same_process, const oh_export *handle)
{
    (void)same_process;
    if (handle->fd < 0)
        return oh_fail(ONEHOP_ERR_SYSTEM, "its descriptor did not arrive");
    void *memory = mmap(NULL, shared->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, handle->fd, 0);
    if (memory == MAP_FAILED)
        return oh_fail(ONEHOP_ERR_SYSTEM, "cannot map %zu bytes of host memory: %m", shared->bytes);
    onehop_status status =
        OH_CU(MemHostRegister, memory, shared->bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    if (status) {
        munmap(memory, shared->bytes);
        return status;
    }
    shared->mappings[rank] = memory;
    return OH_CU(MemHostGetDevicePointer, &shared->buffers[rank], memory, 0);
}

static onehop_status allocate(oh_shared *shared, oh_export *handle)
{
    shared->bytes = roundup(shared->bytes, (size_t)sysconf(_SC_PAGESIZE));
    handle->fd = oh_descriptor_lift(memfd_create("onehop", MFD_CLOEXEC));
    if (handle->fd < 0 || ftruncate(handle->fd, (off_t)shared->bytes))
        return oh_fail(ONEHOP_ERR_SYSTEM, "cannot make %zu bytes of shared host memory: %m",
                       shared->bytes);
    return map(shared, shared->rank, true, handle);
}

/* An address that the driver has not let go of stays taken, or the next buffer would get it, and
 * could never be registered. */
static void release(oh_shared *shared, int rank)
{
    CUdeviceptr unused;

    if (!shared->mappings[rank])
        return;
    if (oh_cu.MemHostUnregister(shared->mappings[rank]) == CUDA_SUCCESS ||
        oh_cu.MemHostGetDevicePointer(&unused, shared->mappings[rank], 0) != CUDA_SUCCESS)
        munmap(shared->mappings[rank], shared->bytes);
    shared->mappings[rank] = NULL;
    shared->buffers[rank] = 0;
}

const oh_mode oh_mode_host = {allocate, map, release};
