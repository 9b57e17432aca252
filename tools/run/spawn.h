/* Starting the ranks of a job on this host, as onehop-run does. */
#ifndef TOOLS_RUN_SPAWN_H
#define TOOLS_RUN_SPAWN_H

#include "tools/run/binding.h"

/* The exit status after a fault of our own, as env and timeout have it. */
#define CANNOT_START 125

/* Runs `count` copies of argv (searched for in PATH) with ONEHOP_RANK, ONEHOP_WORLD_SIZE and
 * ONEHOP_JOB set, and waits. With `report`, it first says where each is bound. Signals are passed
 * on, job control too. When a rank fails the rest are ended, and nothing that the job started
 * outlives it, or the caller.
 *
 * Lists on stderr the ranks that failed before that. Returns 0; or 128 + the signal if one of them
 * was killed, else the exit status of the first seen to fail; or 127 or 126 if the program could
 * not be run. Call it before starting any thread. */
int oh_spawn_ranks(int count, oh_binding binding, bool report, char *const argv[]);

#endif
