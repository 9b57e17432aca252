/* Allocating and freeing in a stream's order, and as nodes of a graph. */
#include "entry.h"
#include "space.h"
#include "stream.h"

enum { REUSED_GARBAGE = 0x5ca1ab1e };

static struct mapping *mapping_of(const void *payload)
{
    return object_find((void *)*(const uintptr_t *)payload, ALLOCATION);
}

static void count_node(void *payload, int change)
{
    struct mapping *mapping = mapping_of(payload);
    if (mapping && !(mapping->nodes += change))
        space_unmap(mapping);
}

static void run_allocation(const struct work *work)
{
    struct mapping *mapping = mapping_of(work->payload);
    if (!mapping)
        return;
    mapping->absent = false;
    memory_set(mapping->memory, 0, mapping->bytes, REUSED_GARBAGE);
}

static void run_free(const struct work *work)
{
    struct mapping *mapping = mapping_of(work->payload);
    if (mapping && mapping->graph)
        mapping->absent = true;
    else if (mapping)
        space_unmap(mapping);
}

static CUresult enqueue(struct stream *stream, void (*run)(const struct work *),
                        struct mapping *mapping)
{
    struct work work = {.kind = WORK_PROMPT,
                        .run = run,
                        .payload = &mapping->object.handle,
                        .payload_bytes = sizeof mapping->object.handle,
                        .count_copy = mapping->graph ? count_node : NULL};
    return stream_enqueue(stream, work_copy(work));
}

static void *capture_handle(const struct stream *stream)
{
    return stream->capture ? (void *)stream->capture->object.handle : NULL;
}

CUresult cuMemAllocAsync(CUdeviceptr *dptr, size_t bytesize, CUstream hStream)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *stream;
    TRY(stream_find(hStream, &stream));
    TRY(space_allocate(stream->context, bytesize, dptr));
    struct mapping *mapping = space_find(*dptr);
    mapping->pooled = true;
    if (!stream->capture)
        return CUDA_SUCCESS;
    mapping->graph = capture_handle(stream);
    mapping->absent = true;
    stream->capture->allocations++;
    return enqueue(stream, run_allocation, mapping);
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *stream;
    TRY(stream_find(hStream, &stream));
    struct mapping *mapping = space_find_base(dptr, ALLOCATION);
    REQUIRE(mapping && !mapping->freeing, INVALID_VALUE, "not the base of a live allocation");
    REQUIRE(mapping->graph == capture_handle(stream), INVALID_VALUE,
            "memory must be freed in the capture that allocated it, or in none if none did");
    mapping->freeing = true;
    if (stream->capture)
        stream->capture->frees++;
    return enqueue(stream, run_free, mapping);
}
