/* Which CPUs each rank of a job may run on. Its memory follows, since Linux puts a page on the NUMA
 * node that first touches it. */
#ifndef TOOLS_RUN_BINDING_H
#define TOOLS_RUN_BINDING_H

#include <stdbool.h>

typedef enum {
    OH_BIND_NONE,
    OH_BIND_SHARE, /* an even share of the cores; a NUMA node, if ranks outnumber the CPUs */
    OH_BIND_CORE,  /* one CPU, taking every core before a second thread of any */
    OH_BIND_NUMA,
    OH_BIND_SOCKET
} oh_binding;

typedef struct oh_cpu_sets oh_cpu_sets;

/* Shares out the CPUs that this process may use. NULL, with errno set, if hwloc fails. */
oh_cpu_sets *oh_cpu_sets_choose(oh_binding binding, int ranks);
void oh_cpu_sets_free(oh_cpu_sets *sets);

/* Binds the calling process. False, with errno set, if the system refuses. */
bool oh_cpu_sets_enter(const oh_cpu_sets *sets, int rank);

/* A line for each rank, on stderr. */
void oh_cpu_sets_report(const oh_cpu_sets *sets);

#endif
