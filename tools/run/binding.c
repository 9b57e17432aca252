#include "tools/run/binding.h"

#include <err.h>
#include <hwloc.h>
#include <stdlib.h>

#include "onehop.h"

struct oh_cpu_sets {
    hwloc_topology_t machine;
    int ranks;
    hwloc_cpuset_t cpus[ONEHOP_MAX_RANKS];
};

/* hwloc leaves out what a cgroup forbids, but not what taskset or numactl does. */
static bool load_allowed(hwloc_topology_t machine)
{
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();
    const bool loaded = allowed && !hwloc_topology_load(machine) &&
                        !hwloc_get_cpubind(machine, allowed, 0) &&
                        !hwloc_topology_restrict(machine, allowed, 0);

    hwloc_bitmap_free(allowed);
    return loaded;
}

static hwloc_obj_t core_of(hwloc_topology_t machine, hwloc_obj_t thread)
{
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(machine, HWLOC_OBJ_CORE, thread);

    return core ? core : thread;
}

/* Neighbouring ranks get neighbouring cores, which share the most. */
static void take_cores(oh_cpu_sets *self)
{
    for (int rank = 0, turn = 0; rank < self->ranks;) {
        const int before = rank;
        hwloc_obj_t thread = hwloc_get_obj_by_type(self->machine, HWLOC_OBJ_PU, 0);

        for (; thread && rank < self->ranks; thread = thread->next_cousin)
            if (thread ==
                hwloc_get_obj_inside_cpuset_by_type(
                    self->machine, core_of(self->machine, thread)->cpuset, HWLOC_OBJ_PU, turn))
                self->cpus[rank++] = hwloc_bitmap_dup(thread->cpuset);
        turn = rank > before ? turn + 1 : 0;
    }
}

/* Gives each rank the whole of the socket or node where its share starts. Of the nodes that serve a
 * CPU, the nearest comes first. */
static void widen_shares(oh_cpu_sets *self, hwloc_obj_type_t type)
{
    for (int rank = 0; rank < self->ranks; rank++) {
        const int first = hwloc_bitmap_first(self->cpus[rank]);
        hwloc_obj_t home = hwloc_get_obj_by_type(self->machine, type, 0);

        while (home && !hwloc_bitmap_isset(home->cpuset, first))
            home = home->next_cousin;
        hwloc_bitmap_copy(self->cpus[rank],
                          (home ? home : hwloc_get_root_obj(self->machine))->cpuset);
    }
}

static void share_out(oh_cpu_sets *self, oh_binding binding)
{
    hwloc_obj_t root = hwloc_get_root_obj(self->machine);
    /* Ranks that must share CPUs are left to the scheduler, which can even out their work. */
    const bool crowded = self->ranks > hwloc_bitmap_weight(root->cpuset);

    if (binding == OH_BIND_CORE) {
        take_cores(self);
    } else if (binding == OH_BIND_NONE) {
        for (int rank = 0; rank < self->ranks; rank++)
            self->cpus[rank] = hwloc_bitmap_dup(root->cpuset);
    } else {
        hwloc_distrib(self->machine, &root, 1, self->cpus, self->ranks, INT_MAX, 0);
        if (binding != OH_BIND_SHARE || crowded)
            widen_shares(self, binding == OH_BIND_SOCKET ? HWLOC_OBJ_PACKAGE : HWLOC_OBJ_NUMANODE);
    }
}

oh_cpu_sets *oh_cpu_sets_choose(oh_binding binding, int ranks)
{
    oh_cpu_sets *self = calloc(1, sizeof *self);

    if (!self || hwloc_topology_init(&self->machine) || !load_allowed(self->machine)) {
        oh_cpu_sets_free(self);
        return NULL;
    }
    self->ranks = ranks;
    share_out(self, binding);
    return self;
}

void oh_cpu_sets_free(oh_cpu_sets *sets)
{
    for (int rank = 0; sets && rank < sets->ranks; rank++)
        hwloc_bitmap_free(sets->cpus[rank]);
    if (sets && sets->machine)
        hwloc_topology_destroy(sets->machine);
    free(sets);
}

bool oh_cpu_sets_enter(const oh_cpu_sets *sets, int rank)
{
    return hwloc_set_cpubind(sets->machine, sets->cpus[rank], 0) == 0;
}

void oh_cpu_sets_report(const oh_cpu_sets *sets)
{
    hwloc_nodeset_t nodes = hwloc_bitmap_alloc();
    char cpu_list[4096];
    char node_list[256];

    for (int rank = 0; nodes && rank < sets->ranks; rank++) {
        hwloc_cpuset_to_nodeset(sets->machine, sets->cpus[rank], nodes);
        hwloc_bitmap_list_snprintf(cpu_list, sizeof cpu_list, sets->cpus[rank]);
        hwloc_bitmap_list_snprintf(node_list, sizeof node_list, nodes);
        warnx("rank %d: CPUs %s, NUMA nodes %s", rank, cpu_list, node_list);
    }
    hwloc_bitmap_free(nodes);
}
