#include "space.h"

#include "base.h"
#include "entry.h"
#include "multicast.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void *tree;

static uint64_t with_guard(uint64_t bytes)
{
    return round_up(bytes, getpagesize()) + getpagesize();
}

CUdeviceptr space_reserve(uint64_t bytes, uint64_t alignment)
{
    if ((bytes | alignment) >> 48)
        return 0;
    bytes = with_guard(bytes);
    uint64_t slack = alignment > (uint64_t)getpagesize() ? alignment : 0;
    char *start =
        mmap(NULL, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return 0;
    if (!slack)
        return (CUdeviceptr)start;
    uint64_t before = round_up((uintptr_t)start, alignment) - (uintptr_t)start;
    if (before)
        munmap(start, before);
    munmap(start + before + bytes, slack - before);
    return (CUdeviceptr)(start + before);
}

void space_unreserve(CUdeviceptr base, uint64_t bytes)
{
    uint64_t skew = base % getpagesize(); /* registered memory keeps its offset in the page */
    munmap((void *)(base - skew), with_guard(bytes + skew));
}

/* Ranges that overlap are equal. */
static int compare(const void *left, const void *right)
{
    const struct mapping *a = left;
    const struct mapping *b = right;
    if (a->base < b->base)
        return b->base - a->base >= a->bytes ? -1 : 0;
    return a->base - b->base >= b->bytes;
}

struct mapping *space_map(enum kind kind, struct context *context, CUdeviceptr base, uint64_t bytes,
                          struct memory *memory)
{
    struct mapping *mapping = allocate(sizeof *mapping);
    object_add(&mapping->object, kind, context, space_unmap);
    mapping->base = base;
    mapping->bytes = bytes;
    mapping->memory = memory;
    tsearch(mapping, &tree, compare);
    return mapping;
}

CUresult space_map_anywhere(enum kind kind, struct context *context, struct memory *memory,
                            struct mapping **result)
{
    CUdeviceptr base = space_reserve(memory->header->bytes, 0);
    if (!base)
        memory_release(memory);
    REQUIRE(base, OUT_OF_MEMORY, "the address space is full");
    *result = space_map(kind, context, base, memory->header->bytes, memory);
    return CUDA_SUCCESS;
}

CUresult space_allocate(struct context *context, size_t bytes, CUdeviceptr *address)
{
    REQUIRE(address && bytes, INVALID_VALUE, "a null pointer or a size of 0");
    struct memory *memory;
    struct mapping *mapping;
    TRY(memory_create(context, bytes, 0, &memory));
    TRY(space_map_anywhere(ALLOCATION, context, memory, &mapping));
    *address = mapping->base;
    return CUDA_SUCCESS;
}

void space_unmap(void *pointer)
{
    struct mapping *mapping = pointer;
    tdelete(mapping, &tree, compare);
    if (mapping->object.kind != VMM_MAPPING)
        space_unreserve(mapping->base, mapping->bytes);
    memory_release(mapping->memory);
    object_remove(&mapping->object);
    free(mapping);
}

struct mapping *space_overlap(CUdeviceptr address, uint64_t bytes)
{
    struct mapping key; /* not cleared, as this is on the path of every kernel's accesses */
    key.base = address;
    key.bytes = bytes;
    struct mapping **found = tfind(&key, &tree, compare);
    return found ? *found : NULL;
}

struct mapping *space_find(CUdeviceptr address)
{
    return space_overlap(address, 1);
}

struct mapping *space_find_base(CUdeviceptr base, enum kind kind)
{
    struct mapping *mapping = space_find(base);
    return mapping && mapping->base == base && mapping->object.kind == kind ? mapping : NULL;
}

struct mapping *space_find_pinned(const void *host, uint64_t bytes)
{
    struct mapping *allocated = space_overlap((CUdeviceptr)host, bytes);
    if (allocated && allocated->object.kind == HOST_ALLOCATION)
        return allocated;
    for (struct mapping *mapping = object_first(HOST_REGISTRATION); mapping;
         mapping = object_next(mapping))
        if ((uintptr_t)host < (uintptr_t)mapping->host + mapping->bytes &&
            (uintptr_t)mapping->host < (uintptr_t)host + bytes)
            return mapping;
    return NULL;
}

CUmemAccess_flags space_access(const struct mapping *mapping, const struct context *context)
{
    const struct context *owner = mapping->object.context;
    bool allowed = owner == context;
    switch (mapping->object.kind) {
    case VMM_MAPPING:
        return (CUmemAccess_flags)mapping->access[context->device];
    case ALLOCATION:
        allowed |= !mapping->pooled && context->peer_enabled[owner->device];
        allowed &= !mapping->absent;
        break;
    case IPC_MAPPING:
        allowed &= !mapping->memory->header->revoked;
        break;
    default:
        allowed |= (mapping->host_flags & CU_MEMHOSTREGISTER_PORTABLE) != 0;
    }
    return allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

ptx_range space_target(struct memory *memory, uint64_t offset, int gpu)
{
    memory_note_store(memory);
    return (ptx_range){.host = memory->data + offset,
                       .physical = memory->physical + offset,
                       .owner = memory->header->gpu,
                       .swallows_stores = machine.broken[gpu][memory->header->gpu]};
}

bool space_resolve(void *context, uint64_t address, ptx_range *range)
{
    const struct context *launcher = context;
    const struct mapping *mapping = space_find(address);
    CUmemAccess_flags access = mapping ? space_access(mapping, launcher) : 0;
    if (!access)
        return false;
    uint64_t offset = address - mapping->base;
    uint64_t start = 0;
    uint64_t end = mapping->bytes;
    if (!mapping->memory) {
        *range = (ptx_range){.host = mapping->host, .owner = PTX_HOST};
    } else if (mapping->memory->team) {
        if (!team_resolve(mapping->memory->team, launcher->gpu, offset, &start, &end, range))
            return false;
    } else {
        memory_reach(mapping->memory, offset, &start, &end);
        *range = space_target(mapping->memory, start, launcher->gpu);
    }
    range->base = mapping->base + start;
    range->bytes = end - start;
    range->readable = true;
    range->writable = access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return true;
}
