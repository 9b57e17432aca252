/* Multicast objects. Their devices and bindings are kept in shared memory, and each process maps
 * the bound memory when one of its kernels first stores to it. */
#ifndef SIM_MULTICAST_H
#define SIM_MULTICAST_H

#include "memory.h"
#include "test/sim/ptx/ptx.h"

/* Gives `object` its `team`, which it frees with its last reference. */
void team_attach(struct memory *object);
void team_free(struct team *team);

uint64_t team_bytes(const struct team *team);
bool team_has(const struct team *team, int gpu);

/* Blocks until every device has been added. Returns at once for any other handle. */
void team_wait_until_complete(CUmemGenericAllocationHandle handle);

/* Gives `range` the targets of a store by `gpu`, and narrows [*start, *end) around `offset` to
 * where they hold. Returns false if nothing is bound there. */
bool team_resolve(struct team *team, int gpu, uint64_t offset, uint64_t *start, uint64_t *end,
                  ptx_range *range);

/* Frees the targets of all earlier answers. */
void team_forget_targets(void);

#endif
