#include "native.h"

#include "base.h"
#include "entry.h"
#include "space.h"
#include "stream.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

CUresult cudasim_native_launch(const struct native_kernel *kernel, const void *parameters,
                               size_t bytes, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *found;
    TRY(stream_find(stream, &found));
    REQUIRE(found->context == context_current(), INVALID_HANDLE,
            "the stream is of another context");
    struct work work = {.kind = WORK_KERNEL,
                        .native = kernel->advance,
                        .count_copy = kernel->count_copy,
                        .payload = (void *)parameters,
                        .payload_bytes = bytes};
    return stream_enqueue(found, work_copy(work));
}

static char *fault(struct context *context, CUresult code, CUdeviceptr address)
{
    char reason[80];
    snprintf(reason, sizeof reason, "a stand-in kernel cannot access 0x%llx", address);
    context_fault(context, code, reason);
    return NULL;
}

/* Shortens *bytes to what is contiguous. Returns NULL after a fault. */
static char *reach(struct context *context, CUdeviceptr address, size_t *bytes, size_t alignment,
                   CUmemAccess_flags needed)
{
    const struct mapping *mapping = space_find(address);
    if (!mapping || (mapping->memory && mapping->memory->team) ||
        space_access(mapping, context) < needed)
        return fault(context, CUDA_ERROR_ILLEGAL_ADDRESS, address);
    if (address % alignment)
        return fault(context, CUDA_ERROR_MISALIGNED_ADDRESS, address);
    uint64_t offset = address - mapping->base;
    *bytes = MIN(*bytes, mapping->bytes - offset);
    if (!mapping->memory)
        return mapping->host + offset;
    return memory_touch(mapping->memory, offset, *bytes, needed != CU_MEM_ACCESS_FLAGS_PROT_READ);
}

bool cudasim_native_load(struct context *context, void *to, CUdeviceptr from, size_t bytes,
                         size_t alignment)
{
    for (size_t done = 0, part; done < bytes; done += part) {
        part = bytes - done;
        const char *source =
            reach(context, from + done, &part, alignment, CU_MEM_ACCESS_FLAGS_PROT_READ);
        if (!source)
            return false;
        memcpy((char *)to + done, source, part);
    }
    return true;
}

bool cudasim_native_store(struct context *context, CUdeviceptr to, const void *from, size_t bytes,
                          size_t alignment)
{
    for (size_t done = 0, part; done < bytes; done += part) {
        part = bytes - done;
        char *target =
            reach(context, to + done, &part, alignment, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        if (!target)
            return false;
        memcpy(target, (const char *)from + done, part);
    }
    return true;
}

void cudasim_native_fault(struct context *context, const char *reason)
{
    context_fault(context, CUDA_ERROR_ASSERT, reason);
}

struct locator cudasim_native_wakeup(void)
{
    return wakeup_own_locator();
}
