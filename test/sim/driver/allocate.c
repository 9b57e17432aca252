/* cuMemAlloc, pinned host memory, and questions about pointers. */
#include "base.h"
#include "entry.h"
#include "space.h"
#include "stream.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HOST_GARBAGE = 0xa7 };

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    TRY(streams_wait_for_kernels(context_current()));
    return space_allocate(context_current(), bytesize, dptr);
}

/* Frees a mapping once its own context, which need not be the current one, is idle. */
static CUresult free_when_idle(CUdeviceptr base, enum kind kind)
{
    struct mapping *mapping = space_find_base(base, kind);
    if (mapping) {
        TRY(streams_wait_for_all(mapping->object.context));
        mapping = space_find_base(base, kind);
    }
    REQUIRE(mapping && !mapping->freeing, INVALID_VALUE, "not the base of a live allocation");
    if (mapping->memory)
        mapping->memory->header->revoked = true;
    space_unmap(mapping);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    return dptr ? free_when_idle(dptr, ALLOCATION) : CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    ENTER(NEEDS_CONTEXT);
    if (free)
        *free = machine.memory_bytes - context_current()->used_bytes;
    if (total)
        *total = machine.memory_bytes;
    return CUDA_SUCCESS;
}

static CUresult allocate_host(void **address, size_t bytes)
{
    REQUIRE(address && bytes, INVALID_VALUE, "a null pointer or a size of 0");
    TRY(streams_wait_for_kernels(context_current()));
    char *host = (char *)space_reserve(bytes, 0);
    REQUIRE(host, OUT_OF_MEMORY, "the address space is full");
    if (mmap(host, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
        MAP_FAILED) {
        space_unreserve((CUdeviceptr)host, bytes);
        return REFUSE(CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory");
    }
    struct mapping *mapping =
        space_map(HOST_ALLOCATION, context_current(), (CUdeviceptr)host, bytes, NULL);
    /* With unified addressing such memory is mapped everywhere, whatever the flags. */
    mapping->host_flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    *address = mapping->host = memset(host, HOST_GARBAGE, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned int Flags)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    REQUIRE(!(Flags & ~(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP |
                        CU_MEMHOSTALLOC_WRITECOMBINED)),
            INVALID_VALUE, "unknown flags");
    return allocate_host(pp, bytesize);
}

CUresult cuMemAllocHost(void **pp, size_t bytesize)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    return allocate_host(pp, bytesize);
}

CUresult cuMemFreeHost(void *p)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    return p ? free_when_idle((CUdeviceptr)p, HOST_ALLOCATION) : CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned int Flags)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    REQUIRE(!(Flags & ~(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)), NOT_SUPPORTED,
            "these flags are not simulated");
    TRY(streams_wait_for_kernels(context_current()));
    size_t skew = (uintptr_t)p % getpagesize();
    REQUIRE(p && bytesize && !msync((char *)p - skew, bytesize + skew, MS_ASYNC), INVALID_VALUE,
            "not a range of mapped host memory");
    REQUIRE(!space_overlap((CUdeviceptr)p, bytesize), INVALID_VALUE, "the driver allocated it");
    REQUIRE(!space_find_pinned(p, bytesize), HOST_MEMORY_ALREADY_REGISTERED, "ranges overlap");
    CUdeviceptr base = space_reserve(bytesize + skew, 0);
    REQUIRE(base, OUT_OF_MEMORY, "the address space is full");
    struct mapping *mapping =
        space_map(HOST_REGISTRATION, context_current(), base + skew, bytesize, NULL);
    mapping->host = p;
    mapping->host_flags = Flags;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *p)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    const struct mapping *mapping = space_find_pinned(p, 1);
    REQUIRE(mapping && mapping->object.kind == HOST_REGISTRATION && mapping->host == p,
            HOST_MEMORY_NOT_REGISTERED, "not the base of a registered range");
    return free_when_idle(mapping->base, HOST_REGISTRATION);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned int Flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(pdptr && !Flags, INVALID_VALUE, "a null pointer, or flags other than 0");
    const struct mapping *mapping = space_find_pinned(p, 1);
    REQUIRE(mapping && mapping->host_flags & CU_MEMHOSTREGISTER_DEVICEMAP &&
                space_access(mapping, context_current()),
            INVALID_VALUE, "not pinned memory that is mapped for this context");
    *pdptr = mapping->base + ((char *)p - mapping->host);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    ENTER(NEEDS_CONTEXT);
    const struct mapping *mapping = space_find(dptr);
    REQUIRE(mapping, NOT_FOUND, "not a device address");
    if (pbase)
        *pbase = mapping->base;
    if (psize)
        *psize = mapping->bytes;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    ENTER(NEEDS_INIT);
    const struct mapping *mapping = space_find(ptr);
    if (!mapping)
        mapping = space_find_pinned((void *)ptr, 1);
    REQUIRE(data && mapping, INVALID_VALUE, "not memory that the driver knows");
    const struct context *context = mapping->object.context;
    if (!context)
        context = mapping->memory->charged;
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)data = mapping->memory ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
        *(CUdeviceptr *)data =
            mapping->host && !space_find(ptr) ? mapping->base + ((char *)ptr - mapping->host) : ptr;
    else if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
        *(bool *)data = mapping->object.kind == ALLOCATION && !mapping->pooled;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && context)
        *(int *)data = context->device;
    else
        return REFUSE(CUDA_ERROR_NOT_SUPPORTED, "this attribute is not simulated");
    return CUDA_SUCCESS;
}
