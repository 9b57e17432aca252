/* The probe works in child processes: a driver starts threads, may hang, and does not survive a
 * fork, and hwloc may crash on a bad file. */
#ifndef PROBE_CHILDREN_H
#define PROBE_CHILDREN_H

#include "base/error.h"

/* Runs work(argument, number) in each of `count` children, and waits. The first failure ends them
 * all, and is the result; a crash is ONEHOP_ERR_PEER_LOST, and an alarm ONEHOP_ERR_TIMEOUT. Nothing
 * else comes back, but through shared memory. */
onehop_status probe_run_children(onehop_status (*work)(void *, int), void *argument, int count);

#endif
