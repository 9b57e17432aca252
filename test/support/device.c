#include "test/support/device.h"

#include <stdlib.h>
#include <string.h>

#define STAGING_BYTES ((size_t)1 << 20)
#define ARENA_ALIGNMENT 256
#define SMALLEST_ARENA ((size_t)1 << 20)

/* Without cuda.h, a GPU rank ends at its first driver call. */
#ifndef OH_WITH_CUDA
#define CHECK_CU(self, ...) rank_skip(self, "this build has no CUDA back end")
#endif

void device_open(rank *self, int ordinal)
{
    if (!self->cuda) {
        self->device = ONEHOP_DEVICE_CPU;
        return;
    }
    if (self->stream)
        return;
    self->device = ordinal;
#ifdef OH_WITH_CUDA
    int count;
    CUcontext context;
    CHECK_OK(self, oh_cuda_open());
    CHECK_CU(self, DeviceGetCount, &count);
    self->device %= count;
#endif
    CHECK_CU(self, DevicePrimaryCtxRetain, &context, self->device);
    CHECK_CU(self, CtxSetCurrent, context);
    CHECK_CU(self, StreamCreate, (CUstream *)&self->stream, CU_STREAM_NON_BLOCKING);
    CHECK_CU(self, MemHostAlloc, &self->staging, STAGING_BYTES, 0);
}

static void free_arena(rank *self)
{
    if (!self->cuda)
        free(self->arena);
    else if (self->arena)
        CHECK_CU(self, MemFree, (CUdeviceptr)self->arena);
    self->arena = NULL;
    self->arena_bytes = 0;
}

void device_close(rank *self)
{
    rank_meet(self);
    free_arena(self);
    if (self->stream) {
        CHECK_CU(self, MemFreeHost, self->staging);
        CHECK_CU(self, StreamDestroy, self->stream);
        CHECK_CU(self, DevicePrimaryCtxRelease, self->device);
    }
    self->stream = self->staging = NULL;
    rank_meet(self);
}

char *device_reserve(rank *self, size_t bytes)
{
    rank_meet(self);
    if (bytes > self->arena_bytes || !self->arena) {
        free_arena(self);
        self->arena_bytes = (bytes / SMALLEST_ARENA + 1) * SMALLEST_ARENA;
        if (self->cuda)
            CHECK_CU(self, MemAlloc, (CUdeviceptr *)&self->arena, self->arena_bytes);
        else
            self->arena = aligned_alloc(ARENA_ALIGNMENT, self->arena_bytes);
        CHECK(self, self->arena);
    }
    rank_meet(self);
    return self->arena;
}

void device_wait(const rank *self)
{
    if (self->cuda)
        CHECK_CU(self, StreamSynchronize, self->stream);
}

static void copy(const rank *self, char *to, const char *from, size_t bytes, bool to_device)
{
    if (!self->cuda) {
        if (bytes > 0) /* an empty call may have no buffers */
            memmove(to, from, bytes);
        return;
    }
    /* A copy queued behind a waiting kernel could hold up another rank's copy. */
    device_wait(self);
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        size_t piece = bytes - done < STAGING_BYTES ? bytes - done : STAGING_BYTES;
        if (to_device) {
            memcpy(self->staging, from + done, piece);
            CHECK_CU(self, MemcpyHtoDAsync, (CUdeviceptr)to + done, self->staging, piece,
                     self->stream);
            device_wait(self);
        } else {
            CHECK_CU(self, MemcpyDtoHAsync, self->staging, (CUdeviceptr)from + done, piece,
                     self->stream);
            device_wait(self);
            memcpy(to + done, self->staging, piece);
        }
    }
}

void device_write(const rank *self, void *memory, const void *host, size_t bytes)
{
    copy(self, memory, host, bytes, true);
}

void device_read(const rank *self, void *host, const void *memory, size_t bytes)
{
    copy(self, host, memory, bytes, false);
}

rank stream_open(const rank *self)
{
    rank moved = *self;

    CHECK_CU(self, StreamCreate, (CUstream *)&moved.stream, CU_STREAM_NON_BLOCKING);
    return moved;
}

void stream_close(const rank *moved)
{
    device_wait(moved);
    CHECK_CU(moved, StreamDestroy, moved->stream);
}

/* The global mode is the strictest: it fails the capture if any thread allocates or waits. */
void graph_begin(const rank *self)
{
    rank_meet(self);
    CHECK_CU(self, StreamBeginCapture, self->stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

graph graph_end(const rank *self)
{
    graph made = {0};

    CHECK_CU(self, StreamEndCapture, self->stream, (CUgraph *)&made.captured);
    rank_meet(self);
    return made;
}

void graph_instantiate(const rank *self, graph *captured)
{
    rank_meet(self);
    CHECK(self, captured->captured);
    CHECK_CU(self, GraphInstantiateWithFlags, (CUgraphExec *)&captured->executable,
             captured->captured, 0);
    rank_meet(self);
}

void graph_launch(const rank *self, const graph *instantiated)
{
    CHECK(self, instantiated->executable);
    CHECK_CU(self, GraphLaunch, instantiated->executable, self->stream);
}

void graph_destroy(const rank *self, graph *finished)
{
    device_wait(self);
    rank_meet(self);
    if (finished->executable)
        CHECK_CU(self, GraphExecDestroy, finished->executable);
    CHECK_CU(self, GraphDestroy, finished->captured);
    *finished = (graph){0};
    rank_meet(self);
}
