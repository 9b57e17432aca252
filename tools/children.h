/* Work in child processes: a driver starts threads, may hang, and does not survive a fork, and
 * hwloc may crash on a bad file. */
#ifndef OH_TOOLS_CHILDREN_H
#define OH_TOOLS_CHILDREN_H

#include "base/error.h"

/* Runs work(argument, number) in each of `count` children, and waits. The first failure ends them
 * all, and is the result; a crash is ONEHOP_ERR_PEER_LOST, and an alarm ONEHOP_ERR_TIMEOUT. Nothing
 * else comes back, but through shared memory. */
onehop_status oh_run_children(onehop_status (*work)(void *, int), void *argument, int count);

#endif
