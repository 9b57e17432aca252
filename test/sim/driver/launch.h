#ifndef SIM_LAUNCH_H
#define SIM_LAUNCH_H

#include "engine.h"

/* Resident blocks share a device's room. Each takes its fraction of one SM's. */
#define ROOM_PER_SM (UINT64_C(1) << 32)

/* Starts or continues a kernel for about `budget` warp instructions, and updates the operation's
 * `triggered` and `exited`. Returns false if all it could do was wait. */
bool launch_advance(struct operation *operation, uint64_t budget, uint64_t seed);

#endif
