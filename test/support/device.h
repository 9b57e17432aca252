/* A rank's memory, stream and graphs, alike for the CPU and a GPU.
 *
 * Ranks of one process may share a GPU, where a call that waits for the whole device would deadlock
 * with a kernel that waits for another rank's launch. So all such calls here are collective, and
 * copies go through pinned memory on the rank's own stream. */
#ifndef TEST_SUPPORT_DEVICE_H
#define TEST_SUPPORT_DEVICE_H

#include "test/support/rank.h"

#ifdef OH_WITH_CUDA
#include "driver/cuda.h"
/* CHECK_CU(self, MemAlloc, &pointer, bytes) */
#define CHECK_CU(self, ...) CHECK_OK(self, OH_CU(__VA_ARGS__))
#endif

/* Unless the rank has a device: takes GPU `ordinal` modulo their number, makes its primary context
 * current and creates the stream. rank_config calls it with the rank's number on its host. */
void device_open(rank *self, int ordinal);
/* Collective. */
void device_close(rank *self);

/* Collective: the rank's arena, of at least `bytes` and aligned to 256. If it has to grow, what it
 * held is lost. */
char *device_reserve(rank *self, size_t bytes);

/* These wait for the rank's stream, before and after. */
void device_write(const rank *self, void *memory, const void *host, size_t bytes);
void device_read(const rank *self, void *host, const void *memory, size_t bytes);
void device_wait(const rank *self);

/* For GPUs: the same rank on a stream of its own, which stream_close waits for and destroys. */
rank stream_open(const rank *self);
void stream_close(const rank *moved);

/* For GPUs, and collective but for the launch. */
typedef struct {
    void *captured, *executable;
} graph;

void graph_begin(const rank *self);
graph graph_end(const rank *self);
void graph_instantiate(const rank *self, graph *captured);
void graph_launch(const rank *self, const graph *instantiated);
void graph_destroy(const rank *self, graph *finished);

#endif
