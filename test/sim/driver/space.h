/* The process's device address space. Its addresses are reserved from the host with no access, so
 * that they never equal a host pointer and the host cannot dereference them. */
#ifndef SIM_SPACE_H
#define SIM_SPACE_H

#include "context.h"
#include "memory.h"
#include "test/sim/ptx/ptx.h"

/* Its object's kind says which call made it. */
struct mapping {
    struct object object;
    CUdeviceptr base;
    uint64_t bytes;
    struct memory *memory; /* a reference; NULL for host memory */
    char *host;            /* host memory only */
    unsigned host_flags;   /* CU_MEMHOSTREGISTER_ */
    bool of_runtime;       /* by cudaMalloc */
    bool pooled, freeing;  /* by cuMemAllocAsync and cuMemFreeAsync */
    bool absent; /* a graph's, outside the span from its allocation node to its free node */
    void *graph; /* the handle of the capture that allocated it */
    int nodes;   /* the copies of those two nodes, which keep its address */
    int opens;   /* by cuIpcOpenMemHandle */
    uint8_t access[MAX_DEVICES]; /* CUmemAccess_flags, set by cuMemSetAccess */
};

/* An unused address follows each reservation, so that an overrun faults. Returns 0 if full. */
CUdeviceptr space_reserve(uint64_t bytes, uint64_t alignment);
void space_unreserve(CUdeviceptr base, uint64_t bytes);

/* Takes over the reference to `memory`. Unless it is a VMM mapping, the mapping also owns the
 * reservation at `base`. */
struct mapping *space_map(enum kind kind, struct context *context, CUdeviceptr base, uint64_t bytes,
                          struct memory *memory);

/* Maps all of `memory` at a new address, or releases it and fails. */
CUresult space_map_anywhere(enum kind kind, struct context *context, struct memory *memory,
                            struct mapping **result);
CUresult space_allocate(struct context *context, size_t bytes, CUdeviceptr *address);
void space_unmap(void *mapping);

struct mapping *space_overlap(CUdeviceptr address, uint64_t bytes); /* any one, or NULL */
struct mapping *space_find(CUdeviceptr address);
struct mapping *space_find_base(CUdeviceptr base, enum kind kind);

/* The pinned memory that overlaps a range of host addresses, or NULL. */
struct mapping *space_find_pinned(const void *host, uint64_t bytes);

/* What kernels of `context` may do with a mapping. */
CUmemAccess_flags space_access(const struct mapping *mapping, const struct context *context);

/* The interpreter's ptx_resolver; `context` is the launching one. */
bool space_resolve(void *context, uint64_t address, ptx_range *range);

/* The part of a ptx_range that says where byte `offset` of `memory` is, as seen from `gpu`. */
ptx_range space_target(struct memory *memory, uint64_t offset, int gpu);

#endif
