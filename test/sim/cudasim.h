/* What the stand-in libcuda.so.1 offers to tests, beside the driver API and ptx/meter.h. */
#ifndef CUDASIM_H
#define CUDASIM_H

/* How many things of one kind this process holds, or -1 for an unknown kind. The kinds are
 * "allocations", "host allocations", "host registrations", "ipc mappings", "mappings",
 * "reservations", "handles", "multicast bindings", "streams", "events", "graphs",
 * "graph executables", "modules" and "contexts". NULL gives their sum. */
long cudasim_live(const char *kind);

#endif
