/* Memsets and copies. They block the host only where "API synchronization behavior" in the CUDA
 * manual says so, and their addresses are looked up again when they run. */
#include "base.h"
#include "entry.h"
#include "space.h"
#include "stream.h"

#include <string.h>
#include <sys/param.h>

/* The mapping at `address`, if copies may use it. Adjacent VMM mappings make one range. */
static const struct mapping *find_part(const struct context *context, uint64_t address,
                                       bool writing, uint64_t *offset, uint64_t *bytes)
{
    const struct mapping *mapping = space_find(address);
    if (!mapping || (mapping->memory && mapping->memory->team))
        return NULL;
    /* The copy engines reach another context's allocations without peer access. */
    CUmemAccess_flags needed =
        writing ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
    enum kind kind = mapping->object.kind;
    if ((kind == VMM_MAPPING || kind == IPC_MAPPING) && space_access(mapping, context) < needed)
        return NULL;
    *offset = address - mapping->base;
    *bytes = MIN(*bytes, mapping->bytes - *offset);
    return mapping;
}

static CUresult check_range(const struct context *context, uint64_t address, uint64_t bytes,
                            bool writing)
{
    for (uint64_t done = 0, offset, part; done < bytes; done += part) {
        part = bytes - done;
        REQUIRE(find_part(context, address + done, writing, &offset, &part), INVALID_VALUE,
                "the range is not all device memory that this context may use");
    }
    return CUDA_SUCCESS;
}

static const struct mapping *find_part_or_fault(const struct work *work, uint64_t address,
                                                bool writing, uint64_t *offset, uint64_t *bytes)
{
    const struct mapping *mapping = find_part(work->context, address, writing, offset, bytes);
    if (mapping && mapping->absent)
        mapping = NULL;
    if (!mapping)
        context_fault(work->context, CUDA_ERROR_ILLEGAL_ADDRESS,
                      "the memory of a copy or memset was freed before it ran");
    else if (writing && mapping->memory)
        memory_note_store(mapping->memory);
    return mapping;
}

/* Shortens *bytes to what is contiguous. Returns NULL after a fault. */
static char *reach(const struct work *work, uint64_t address, bool writing, uint64_t *bytes)
{
    if (writing ? work->copy.to_pageable : work->copy.from_pageable)
        return (char *)address;
    uint64_t offset;
    const struct mapping *mapping = find_part_or_fault(work, address, writing, &offset, bytes);
    if (!mapping)
        return NULL;
    return mapping->memory ? memory_touch(mapping->memory, offset, *bytes, writing)
                           : mapping->host + offset;
}

static void run_copy(const struct work *work)
{
    uint64_t source = work->payload ? (uintptr_t)work->payload : work->copy.from;
    for (uint64_t done = 0, part; done < work->copy.bytes; done += part) {
        part = work->copy.bytes - done;
        const char *from = reach(work, source + done, false, &part);
        char *to = from ? reach(work, work->copy.to + done, true, &part) : NULL;
        if (!to)
            break;
        memmove(to, from, part);
    }
    memory_wake_owners();
}

static void run_memset(const struct work *work)
{
    for (uint64_t done = 0, offset, part; done < work->copy.bytes; done += part) {
        part = work->copy.bytes - done;
        const struct mapping *mapping =
            find_part_or_fault(work, work->copy.to + done, true, &offset, &part);
        if (!mapping)
            break;
        if (mapping->memory)
            memory_set(mapping->memory, offset, part, work->copy.pattern);
        else
            fill_pattern(mapping->host + offset, part, work->copy.pattern);
    }
    memory_wake_owners();
}

static CUresult set(CUdeviceptr to, uint32_t pattern, size_t width, size_t count, CUstream handle)
{
    struct stream *stream;
    TRY(stream_find(handle, &stream));
    REQUIRE(to % width == 0 && count <= SIZE_MAX / width, INVALID_VALUE, "misaligned or too long");
    TRY(check_range(stream->context, to, count * width, true));
    struct work work = {.kind = WORK_LAZY,
                        .run = run_memset,
                        .copy = {.to = to, .bytes = count * width, .pattern = pattern}};
    return stream_enqueue(stream, work);
}

/* Without "Async" a memset blocks the host only for host memory. */
static CUresult set_in_null_stream(CUdeviceptr to, uint32_t pattern, size_t width, size_t count)
{
    TRY(set(to, pattern, width, count, NULL));
    const struct mapping *mapping = space_find(to);
    return mapping && !mapping->memory ? stream_wait(context_current()->null_stream) : CUDA_SUCCESS;
}

#define MEMSETS(bits, type, value, spread)                                                         \
    CUresult cuMemsetD##bits##_v2(CUdeviceptr dstDevice, type value, size_t N)                     \
    {                                                                                              \
        ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);                                                     \
        return set_in_null_stream(dstDevice, (value) * (spread), sizeof(value), N);                \
    }                                                                                              \
    CUresult cuMemsetD##bits##Async(CUdeviceptr dstDevice, type value, size_t N, CUstream hStream) \
    {                                                                                              \
        ENTER(NEEDS_CONTEXT);                                                                      \
        return set(dstDevice, (value) * (spread), sizeof(value), N, hStream);                      \
    }

MEMSETS(8, unsigned char, uc, 0x01010101U)
MEMSETS(16, unsigned short, us, 0x00010001U)
MEMSETS(32, unsigned int, ui, 1U)

enum side { DEVICE, HOST, EITHER };

struct end {
    uint64_t address;
    enum side side;
    bool pageable;
};

/* Settles which side an end is on, and gives pinned memory its device address. */
static CUresult classify(const struct context *context, struct end *end, uint64_t bytes,
                         bool writing)
{
    const struct mapping *mapping = space_find(end->address);
    bool on_device = mapping && mapping->object.kind != HOST_ALLOCATION;
    if (end->side == EITHER)
        end->side = on_device ? DEVICE : HOST;
    if (end->side == HOST) {
        REQUIRE(end->address && !on_device, INVALID_VALUE, "not a host pointer");
        const struct mapping *pinned = space_find_pinned((void *)end->address, 1);
        end->pageable = !pinned;
        if (!pinned)
            return CUDA_SUCCESS;
        end->address += pinned->base - (uintptr_t)pinned->host;
    }
    return check_range(context, end->address, bytes, writing);
}

static CUresult copy(struct end to, struct end from, size_t bytes, CUstream handle, bool async)
{
    struct stream *stream;
    TRY(stream_find(handle, &stream));
    if (!bytes)
        return CUDA_SUCCESS;
    TRY(classify(stream->context, &to, bytes, true));
    TRY(classify(stream->context, &from, bytes, false));
    struct work work = {.kind = WORK_LAZY,
                        .run = run_copy,
                        .copy = {to.address, from.address, bytes, to.pageable, from.pageable, 0}};
    if (stream->capture)
        return stream_enqueue(stream, work);
    bool staged = from.pageable && to.side == DEVICE;
    if (staged && !async)
        TRY(stream_wait(stream));
    if (staged) {
        work.payload = duplicate((void *)from.address, bytes);
        work.payload_bytes = bytes;
    }
    TRY(stream_enqueue(stream, work));
    bool blocks =
        to.pageable || from.pageable || (!async && (to.side == HOST || from.side == HOST));
    return blocks && !staged ? stream_wait(stream) : CUDA_SUCCESS;
}

#define END(pointer, where) ((struct end){.address = (uint64_t)(pointer), .side = (where)})

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameters' names
#define COPIES(name, to_type, to, to_side, from_type, from, from_side)                             \
    CUresult cuMemcpy##name(to_type to, from_type from, size_t ByteCount)                          \
    {                                                                                              \
        ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);                                                     \
        return copy(END(to, to_side), END(from, from_side), ByteCount, NULL, false);               \
    }                                                                                              \
    CUresult cuMemcpy##name##Async(to_type to, from_type from, size_t ByteCount, CUstream hStream) \
    {                                                                                              \
        ENTER(NEEDS_CONTEXT);                                                                      \
        return copy(END(to, to_side), END(from, from_side), ByteCount, hStream, true);             \
    }
// NOLINTEND(bugprone-macro-parentheses)

COPIES(HtoD, CUdeviceptr, dstDevice, DEVICE, const void *, srcHost, HOST)
COPIES(DtoH, void *, dstHost, HOST, CUdeviceptr, srcDevice, DEVICE)
COPIES(DtoD, CUdeviceptr, dstDevice, DEVICE, CUdeviceptr, srcDevice, DEVICE)
COPIES(, CUdeviceptr, dst, EITHER, CUdeviceptr, src, EITHER)
