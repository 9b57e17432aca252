/* This host, as NVML, CUDA, hwloc and Linux show it. Any of them may be missing, or show only a
 * part. */
#include <stdlib.h>
#include <string.h>

#include "driver/nccl.h"
#include "tools/probe/survey/topology.h"

probe_gpu *probe_add_gpu(probe_survey *survey)
{
    if (survey->count == PROBE_MAX_GPUS) {
        oh_set_error("there are more than %d GPUs, the most that onehop can join", PROBE_MAX_GPUS);
        return NULL;
    }
    int index = survey->count++;
    survey->gpus[index] = (probe_gpu){
        .index = index,
        .ordinal = PROBE_HIDDEN,
        .pci = UINT64_MAX - PROBE_MAX_GPUS + index,
    };
    return &survey->gpus[index];
}

static int by_address(const void *one, const void *other)
{
    const probe_gpu *a = one;
    const probe_gpu *b = other;

    return a->pci == b->pci ? a->index - b->index : a->pci < b->pci ? -1 : 1;
}

void probe_sort_gpus(probe_survey *survey)
{
    qsort(survey->gpus, survey->count, sizeof *survey->gpus, by_address);
    for (int index = 0; index < survey->count; index++)
        survey->gpus[index].index = index;
}

static void describe(oh_nvml_device device, probe_gpu *gpu)
{
    char text[OH_MODEL_BYTES];
    oh_nvml_pci pci = {0};
    int major = 0;
    int minor = 0;
    unsigned mig = 0;
    unsigned mig_after_reset = 0;

    if (!OH_NVML(DeviceGetUUID, device, text, sizeof text))
        PUT(gpu->uuid, "%s", text);
    if (!OH_NVML(DeviceGetName, device, text, sizeof text))
        PUT(gpu->model, "%s", text);
    gpu->has_pci = !OH_NVML(DeviceGetPciInfo_v3, device, &pci);
    if (gpu->has_pci)
        gpu->pci = OH_PCI(pci.domain, pci.bus, pci.device);
    if (!OH_NVML(DeviceGetCudaComputeCapability, device, &major, &minor))
        gpu->architecture = 10 * major + minor;
    int result = OH_NVML(DeviceGetMigMode, device, &mig, &mig_after_reset);
    if (!result || result == OH_NVML_ERROR_NOT_SUPPORTED)
        gpu->mig = !result && mig == OH_NVML_DEVICE_MIG_ENABLE ? OH_YES : OH_NO;
    oh_nvlinks_ask(device, gpu->architecture, &gpu->nvlinks);
    oh_domain_ask(device, &gpu->domain);
}

static probe_pcie path_between(oh_nvml_device a, oh_nvml_device b)
{
    int level = 0;

    if (OH_NVML(DeviceGetTopologyCommonAncestor, a, b, &level))
        return PCIE_UNKNOWN;
    return level <= OH_NVML_TOPOLOGY_SINGLE       ? PCIE_PIX
           : level <= OH_NVML_TOPOLOGY_MULTIPLE   ? PCIE_PXB
           : level <= OH_NVML_TOPOLOGY_HOSTBRIDGE ? PCIE_PHB
           : level <= OH_NVML_TOPOLOGY_NODE       ? PCIE_NODE
                                                  : PCIE_SYS;
}

/* NVML shows what CUDA_VISIBLE_DEVICES hides, but not what a container withholds. */
static onehop_status ask_nvml(probe_survey *survey)
{
    oh_nvml_device devices[PROBE_MAX_GPUS];
    unsigned count = 0;
    const char *absence = oh_nvml_open();

    if (absence) {
        PUT(survey->no_nvml, "%s", absence);
        return ONEHOP_OK;
    }
    (void)OH_NVML(SystemGetDriverVersion, survey->driver_release, sizeof survey->driver_release);
    (void)OH_NVML(DeviceGetCount_v2, &count);
    for (unsigned index = 0; index < count; index++) {
        oh_nvml_device device = NULL;
        if (OH_NVML(DeviceGetHandleByIndex_v2, index, &device))
            continue;
        int ours = survey->count;
        probe_gpu *gpu = probe_add_gpu(survey);
        if (!gpu)
            return ONEHOP_ERR_UNSUPPORTED;
        gpu->index = (int)index;
        describe(device, gpu);
        devices[ours] = device;
        for (int other = 0; other < ours; other++)
            survey->pcie[ours][other] = survey->pcie[other][ours] =
                path_between(device, devices[other]);
    }
    return ONEHOP_OK;
}

/* The plugins for displays and accelerators are slow, and would start drivers of their own. */
static onehop_status load(hwloc_topology_t topology)
{
    static const char *const unwanted[] = {"gl", "opencl", "cuda", "nvml", "rsmi", "levelzero"};

    for (size_t i = 0; i < sizeof unwanted / sizeof *unwanted; i++)
        hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                      unwanted[i]);
    if (hwloc_topology_load(topology))
        return oh_fail(ONEHOP_ERR_SYSTEM, "hwloc could not examine this host: %m");
    return ONEHOP_OK;
}

static onehop_status find_gpus(hwloc_topology_t topology, probe_survey *survey)
{
    OH_TRY(load(topology));
    OH_TRY(ask_nvml(survey));
    bool numbered = survey->count > 0;
#ifdef OH_WITH_CUDA
    if (probe_ask_cuda(survey))
        PUT(survey->no_cuda, "%s", onehop_last_error());
#else
    PUT(survey->no_cuda, OH_WITHOUT_NVCC);
#endif
    if (!survey->count)
        OH_TRY(probe_add_gpus_on_the_bus(topology, survey));
    if (!numbered)
        probe_sort_gpus(survey);
#ifdef OH_WITH_CUDA
    probe_ask_peer_access(survey);
#endif
    probe_place(topology, survey);
    probe_find_usable_cpus(topology, survey);
    return ONEHOP_OK;
}

onehop_status probe_survey_host(const oh_settings *settings, probe_survey *survey)
{
    hwloc_topology_t topology;
    oh_nccl_table nccl = {0};

    oh_host_name(survey->host);
    OH_TRY(probe_new_topology(&topology));
    onehop_status status = find_gpus(topology, survey);
    hwloc_topology_destroy(topology);
    OH_TRY(status);
    probe_ask_linux(survey);
    if (oh_nccl_open(settings->nccl_library, &nccl))
        PUT(survey->no_nccl, "%s", onehop_last_error());
    else
        survey->nccl = nccl.version;
    return ONEHOP_OK;
}
