/* Where the GPUs sit among bridges, CPUs and memory, by hwloc. */
#ifndef PROBE_SURVEY_TOPOLOGY_H
#define PROBE_SURVEY_TOPOLOGY_H

#include <hwloc.h>

#include "tools/probe/survey/survey.h"

#define PROBE_NVIDIA 0x10de

/* Ready to load, with all of the PCI tree, and the CPUs that this process may not use. */
onehop_status probe_new_topology(hwloc_topology_t *topology);

bool probe_is_gpu(hwloc_obj_t object);
oh_pci probe_pci_of(hwloc_obj_t device);

/* Adds each NVIDIA GPU on the bus, with its address and such a name as the bus gives. */
onehop_status probe_add_gpus_on_the_bus(hwloc_topology_t topology, probe_survey *survey);

/* Fills in the host's CPUs, each GPU's nearest ones, and the PCIe paths that are still unknown. */
void probe_place(hwloc_topology_t topology, probe_survey *survey);

/* Fills in what this process may run on. */
void probe_find_usable_cpus(hwloc_topology_t topology, probe_survey *survey);

#endif
