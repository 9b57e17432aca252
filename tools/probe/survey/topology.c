#include "tools/probe/survey/topology.h"

#include <string.h>
#include <sys/param.h>

enum { CLASS_VGA = 0x0300, CLASS_3D = 0x0302 };

onehop_status probe_new_topology(hwloc_topology_t *topology)
{
    if (hwloc_topology_init(topology))
        return oh_fail(ONEHOP_ERR_SYSTEM, "hwloc could not start: %m");
    hwloc_topology_set_flags(*topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    hwloc_topology_set_io_types_filter(*topology, HWLOC_TYPE_FILTER_KEEP_ALL);
    return ONEHOP_OK;
}

bool probe_is_gpu(hwloc_obj_t object)
{
    return object->type == HWLOC_OBJ_PCI_DEVICE && object->attr->pcidev.vendor_id == PROBE_NVIDIA &&
           (object->attr->pcidev.class_id == CLASS_VGA ||
            object->attr->pcidev.class_id == CLASS_3D);
}

oh_pci probe_pci_of(hwloc_obj_t device)
{
    return OH_PCI(device->attr->pcidev.domain, device->attr->pcidev.bus, device->attr->pcidev.dev);
}

/* A GPU's virtual functions share its address. */
static hwloc_obj_t next_gpu(hwloc_topology_t topology, hwloc_obj_t device)
{
    do
        device = hwloc_get_next_pcidev(topology, device);
    while (device && !(probe_is_gpu(device) && device->attr->pcidev.func == 0));
    return device;
}

static const char *info(hwloc_obj_t object, const char *name)
{
    return (object ? hwloc_obj_get_info_by_name(object, name) : NULL) ?: "";
}

onehop_status probe_add_gpus_on_the_bus(hwloc_topology_t topology, probe_survey *survey)
{
    for (hwloc_obj_t device = NULL; (device = next_gpu(topology, device));) {
        probe_gpu *gpu = probe_add_gpu(survey);
        if (!gpu)
            return ONEHOP_ERR_ARGUMENT;
        gpu->has_pci = true;
        gpu->pci = probe_pci_of(device);
        PUT(gpu->model, "%s", info(device, "PCIDevice"));
    }
    return ONEHOP_OK;
}

static hwloc_obj_t device_of(hwloc_topology_t topology, const probe_gpu *gpu)
{
    hwloc_obj_t device = NULL;

    while (gpu->has_pci && (device = next_gpu(topology, device)) &&
           probe_pci_of(device) != gpu->pci)
        continue;
    return device;
}

/* The CPUs that a device hangs on. hwloc hangs it on the whole machine when it was not told. */
static hwloc_obj_t home_of(hwloc_topology_t topology, hwloc_obj_t device)
{
    hwloc_obj_t home = hwloc_get_non_io_ancestor_obj(topology, device);
    bool one_place = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PACKAGE) <= 1;

    return home && (home->parent || one_place) ? home : NULL;
}

/* How many levels `ancestor` is above `object`, or -1. */
static int levels_up(hwloc_obj_t object, hwloc_obj_t ancestor)
{
    int levels = 0;

    for (; object && object != ancestor; object = object->parent)
        levels++;
    return object ? levels : -1;
}

/* A switch is two levels: its upstream port, and a downstream port for each device. */
static probe_pcie path_between(hwloc_topology_t topology, hwloc_obj_t a, hwloc_obj_t b)
{
    hwloc_obj_t fork = a;

    while (levels_up(b, fork) < 0)
        fork = fork->parent;
    if (fork->type == HWLOC_OBJ_BRIDGE && fork->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST)
        return PCIE_PHB;
    if (fork->type == HWLOC_OBJ_BRIDGE)
        return MAX(levels_up(a, fork), levels_up(b, fork)) <= 2 ? PCIE_PIX : PCIE_PXB;
    hwloc_obj_t a_home = home_of(topology, a);
    hwloc_obj_t b_home = home_of(topology, b);
    if (!a_home || !b_home)
        return PCIE_UNKNOWN;
    return hwloc_bitmap_isequal(a_home->cpuset, b_home->cpuset) ? PCIE_NODE : PCIE_SYS;
}

/* On Grace and POWER a GPU's own memory is a NUMA node too. */
static bool is_cpu_memory(hwloc_obj_t node)
{
    return !node->subtype || strcmp(node->subtype, "GPUMemory") != 0;
}

static void find_neighbours(hwloc_topology_t topology, hwloc_obj_t home, probe_gpu *gpu)
{
    hwloc_bitmap_t nodes = hwloc_bitmap_alloc();

    if (!nodes)
        return;
    for (hwloc_obj_t node = NULL;
         (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node));)
        if (is_cpu_memory(node) && hwloc_bitmap_intersects(node->cpuset, home->cpuset))
            hwloc_bitmap_set(nodes, node->os_index);
    hwloc_bitmap_list_snprintf(gpu->numa, sizeof gpu->numa, nodes);
    hwloc_bitmap_free(nodes);
    /* Interleaved numbering can make a list too long to hold. */
    const int room = sizeof gpu->cpus - strlen(",...");
    if (hwloc_bitmap_list_snprintf(gpu->cpus, room, home->cpuset) >= room) {
        *strrchr(gpu->cpus, ',') = '\0';
        APPEND(gpu->cpus, ",...");
    }
}

static void describe_host(hwloc_topology_t topology, probe_survey *survey)
{
    hwloc_obj_t root = hwloc_get_root_obj(topology);
    hwloc_obj_t package = hwloc_get_obj_by_type(topology, HWLOC_OBJ_PACKAGE, 0);

    PUT(survey->product, "%s", info(root, "DMIProductName"));
    PUT(survey->cpu_model, "%s", info(package ? package : root, "CPUModel"));
    survey->cores = MAX(hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_CORE), 0);
    for (hwloc_obj_t node = NULL;
         (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node));)
        survey->numa_nodes += is_cpu_memory(node);
    survey->has_pci_tree = hwloc_get_next_pcidev(topology, NULL);
    for (hwloc_obj_t device = NULL; (device = next_gpu(topology, device));)
        survey->on_the_bus++;
}

void probe_place(hwloc_topology_t topology, probe_survey *survey)
{
    hwloc_obj_t devices[PROBE_MAX_GPUS];

    describe_host(topology, survey);
    for (int a = 0; a < survey->count; a++) {
        devices[a] = device_of(topology, &survey->gpus[a]);
        if (!devices[a])
            continue;
        hwloc_obj_t home = home_of(topology, devices[a]);
        if (home)
            find_neighbours(topology, home, &survey->gpus[a]);
        for (int b = 0; b < a; b++)
            if (devices[b] && !survey->pcie[a][b])
                survey->pcie[a][b] = survey->pcie[b][a] =
                    path_between(topology, devices[a], devices[b]);
    }
}

/* Of the first 128 cores, so that any numbering fits. A lone core is both halves. */
static void halve(hwloc_const_bitmap_t cores, probe_survey *survey)
{
    const int count = MIN(hwloc_bitmap_weight(cores), 128);
    hwloc_bitmap_t half = hwloc_bitmap_alloc();
    char list[sizeof survey->halves / 2];
    int cpu = -1;

    for (int side = 0; half && side < 2; side++) {
        if (count == 1)
            cpu = -1;
        hwloc_bitmap_zero(half);
        for (int i = 0; i < MAX(count / 2, 1); i++)
            hwloc_bitmap_set(half, cpu = hwloc_bitmap_next(cores, cpu));
        hwloc_bitmap_list_snprintf(list, sizeof list, half);
        APPEND(survey->halves, "%s%s", side ? "|" : "", list);
    }
    hwloc_bitmap_free(half);
}

void probe_find_usable_cpus(hwloc_topology_t topology, probe_survey *survey)
{
    hwloc_bitmap_t usable = hwloc_bitmap_alloc();

    if (usable && !hwloc_get_cpubind(topology, usable, HWLOC_CPUBIND_THREAD)) {
        survey->usable_cpus = hwloc_bitmap_weight(usable);
        for (hwloc_obj_t node = NULL;
             (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node));)
            survey->usable_numa_nodes +=
                is_cpu_memory(node) && hwloc_bitmap_intersects(node->cpuset, usable);
        hwloc_bitmap_singlify_per_core(topology, usable, 0);
        halve(usable, survey);
        int cores = hwloc_bitmap_weight(usable);
        int wanted = MIN(cores, PROBE_MAX_CPU_RANKS);
        int cpu = -1;
        for (int core = 0; survey->spread_count < wanted; core++) {
            cpu = hwloc_bitmap_next(usable, cpu);
            if (core == survey->spread_count * cores / wanted)
                survey->spread[survey->spread_count++] = cpu;
        }
    }
    hwloc_bitmap_free(usable);
}
