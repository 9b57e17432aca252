/* Another machine, from the XML that hwloc wrote on it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "tools/probe/survey/topology.h"

enum { CLASS_OTHER_BRIDGE = 0x0680 };

#define MOST_MIB 64
#define MOST_BYTES (MOST_MIB << 20)

static onehop_status read_all(const char *path, char *text, size_t *bytes)
{
    FILE *file = strcmp(path, "-") ? fopen(path, "re") : stdin;

    if (!file)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "it cannot be opened: %m");
    *bytes = fread(text, 1, MOST_BYTES + 1, file);
    onehop_status status =
        ferror(file) ? oh_fail(ONEHOP_ERR_ARGUMENT, "it cannot be read: %m") : ONEHOP_OK;
    fclose(file);
    if (*bytes > MOST_BYTES)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "it is larger than %d MiB", MOST_MIB);
    return status;
}

/* hwloc says only "invalid argument" of a bad file, and prints the cause if asked to. This gives
 * whether it loaded, and what hwloc printed. */
static bool load(hwloc_topology_t topology, const char *text, size_t bytes, char *complaint,
                 size_t size)
{
    char printed[1024] = "";
    int errors = dup(STDERR_FILENO);
    int caught = memfd_create("hwloc", MFD_CLOEXEC);

    setenv("HWLOC_XML_VERBOSE", "1", 1);
    dup2(caught, STDERR_FILENO);
    bool loaded = !hwloc_topology_set_xmlbuffer(topology, text, (int)bytes + 1) &&
                  !hwloc_topology_load(topology);
    dup2(errors, STDERR_FILENO);
    (void)!pread(caught, printed, sizeof printed - 1, 0);
    for (char *line, *rest = printed; (line = strsep(&rest, "\n"));)
        if (*line && !strstr(line, "DTD"))
            probe_append(complaint, size, " %s", line);
    close(errors);
    close(caught);
    return loaded;
}

/* One of the mistakes that people make, or NULL. */
static const char *cause_of_failure(const char *text, size_t bytes)
{
    if (!bytes || (strlen(text) == bytes && !oh_trim(text).length))
        return "it is empty";
    if (strstr(text, "<system version"))
        return "it is NCCL's topology dump, not hwloc's; make one with `lstopo --whole-io "
               "FILE.xml`";
    if (strlen(text) < bytes)
        return "it is compressed, or is not text in UTF-8";
    if (!strstr(text, "<topology") && !strstr(text, "<root"))
        return "it is not hwloc's XML; make that with `lstopo --whole-io FILE.xml`";
    if (!strstr(text, "</topology>") && !strstr(text, "</root>"))
        return "it is cut short: </topology> is missing";
    if (HWLOC_API_VERSION < 0x30000 && strstr(text, "<topology version=\"3"))
        return "it is in hwloc 3's format; export it with `lstopo --export-xml-flags v2`";
    if (strchr(text, '\r') || strstr(text, "\ufeff") == text)
        return "it has Windows' line ends or byte order mark, which hwloc reads only with its "
               "libxml plugin; install that, or run `dos2unix` on the file";
    return NULL;
}

static onehop_status load_file(const char *path, hwloc_topology_t topology)
{
    char complaint[320] = "hwloc refuses it:";
    char *text = calloc(1, MOST_BYTES + 2);
    size_t bytes = 0;

    if (!text)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    onehop_status status = read_all(path, text, &bytes);
    if (!status && !load(topology, text, bytes, complaint, sizeof complaint))
        status = oh_fail(ONEHOP_ERR_ARGUMENT, "%s", cause_of_failure(text, bytes) ?: complaint);
    free(text);
    return status;
}

/* hwloc does not record the architecture. These are the models that servers have. */
static int architecture_of(const char *model)
{
    static const struct {
        int architecture;
        const char *words;
    } known[] = {
        {20, " M2050 M2070 M2075 M2090 "},
        {35, " K20 K20m K20X K20Xm K40 K40c K40m "},
        {37, " K80 "},
        {52, " M40 M60 "},
        {60, " P100 "},
        {61, " P4 P40 "},
        {70, " V100 V100S "},
        {75, " T4 "},
        {80, " A30 A100 A800 "},
        {86, " A2 A10 A10G A16 A40 A5000 A6000 "},
        {89, " L4 L20 L40 L40S "},
        {90, " H20 H100 H200 H800 GH200 "},
        {100, " B100 B200 GB200 "},
        {103, " B300 GB300 "},
    };
    char copy[OH_MODEL_BYTES];
    char *rest = copy;

    PUT(copy, "%s", model);
    for (const char *word; (word = strsep(&rest, " -[]"));) {
        char padded[OH_MODEL_BYTES + 2];
        PUT(padded, " %s ", word);
        for (size_t i = 0; i < sizeof known / sizeof *known; i++)
            if (strstr(known[i].words, padded))
                return known[i].architecture;
    }
    return 0;
}

static bool is_named(hwloc_obj_t device, const char *backend)
{
    return device->type == HWLOC_OBJ_OS_DEVICE && device->name &&
           !strncmp(device->name, backend, strlen(backend));
}

/* The GPU that a PCI device is, or that an "nvml0" or "cuda0" belongs to; or NULL. */
static probe_gpu *gpu_of(probe_survey *survey, hwloc_obj_t object)
{
    if (object->userdata)
        return object->userdata;
    hwloc_obj_t device = object->type == HWLOC_OBJ_OS_DEVICE ? object->parent : object;
    for (int i = 0; probe_is_gpu(device) && i < survey->count; i++)
        if (survey->gpus[i].pci == probe_pci_of(device))
            return &survey->gpus[i];
    return NULL;
}

/* A file made without the PCI tree has these devices alone, and nothing pairs the two kinds. */
static onehop_status take_names(hwloc_topology_t topology, const char *backend,
                                probe_survey *survey)
{
    bool may_add = !survey->count;

    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_osdev(topology, device));) {
        if (!is_named(device, backend))
            continue;
        if (may_add && !(device->userdata = probe_add_gpu(survey)))
            return ONEHOP_ERR_ARGUMENT;
        probe_gpu *gpu = gpu_of(survey, device);
        const char *model = hwloc_obj_get_info_by_name(device, "GPUModel");
        const char *uuid = hwloc_obj_get_info_by_name(device, "NVIDIAUUID");
        if (gpu && model && *model)
            PUT(gpu->model, "%s", model);
        if (gpu && uuid)
            PUT(gpu->uuid, "%s", uuid);
    }
    return ONEHOP_OK;
}

static bool is_switch(hwloc_obj_t object)
{
    return (object->subtype && !strcmp(object->subtype, "NVSwitch")) ||
           (object->type == HWLOC_OBJ_PCI_DEVICE &&
            object->attr->pcidev.vendor_id == PROBE_NVIDIA &&
            object->attr->pcidev.class_id == CLASS_OTHER_BRIDGE);
}

/* hwloc adds up the links between two ends, in MB/s each way. */
static void add_links(probe_gpu *gpu, hwloc_obj_t far_end, const probe_gpu *peer,
                      hwloc_uint64_t bandwidth)
{
    oh_nvlinks *links = &gpu->nvlinks;
    unsigned one_link = gpu->architecture >= 100 ? 50000 : gpu->architecture == 60 ? 20000 : 25000;
    hwloc_uint64_t count = MAX(bandwidth / one_link, 1);

    gpu->links_uncounted |= !gpu->architecture || bandwidth % one_link;
    for (; count && links->active < OH_NVML_NVLINK_MAX_LINKS; count--, links->active++) {
        if (peer)
            links->gpus[links->to_gpus++] = peer->pci;
        else if (is_switch(far_end))
            links->to_switches++;
        else if (!far_end->cpuset)
            links->to_unknown++;
    }
}

/* A file with no matrix does not say that there are no links. One with a matrix leaves out those
 * between switches, so any two switches are taken to be joined. */
static void take_nvlinks(hwloc_topology_t topology, probe_survey *survey)
{
    struct hwloc_distances_s *matrix = NULL;
    unsigned count = 1;

    if (hwloc_distances_get_by_name(topology, "NVLinkBandwidth", &count, &matrix, 0) || !count)
        return;
    for (unsigned row = 0; row < matrix->nbobjs; row++) {
        probe_gpu *gpu = gpu_of(survey, matrix->objs[row]);
        if (!gpu)
            continue;
        gpu->nvlinks.known = true;
        for (unsigned column = 0; column < matrix->nbobjs; column++) {
            hwloc_uint64_t bandwidth = matrix->values[row * matrix->nbobjs + column];
            hwloc_obj_t far_end = matrix->objs[column];
            if (column != row && bandwidth)
                add_links(gpu, far_end, gpu_of(survey, far_end), bandwidth);
        }
    }
    hwloc_distances_release(topology, matrix);
}

static onehop_status read_topology(const char *path, hwloc_topology_t topology,
                                   probe_survey *survey)
{
    OH_TRY(load_file(path, topology));
    OH_TRY(probe_add_gpus_on_the_bus(topology, survey));
    probe_sort_gpus(survey);
    for (int i = 1; i < survey->count; i++)
        if (survey->gpus[i].pci == survey->gpus[i - 1].pci)
            return oh_fail(ONEHOP_ERR_ARGUMENT, "it has two GPUs at %s",
                           probe_address(survey->gpus[i].pci).text);
    OH_TRY(take_names(topology, "nvml", survey));
    OH_TRY(take_names(topology, "cuda", survey));
    for (int i = 0; i < survey->count; i++)
        survey->gpus[i].architecture = architecture_of(survey->gpus[i].model);
    take_nvlinks(topology, survey);
    probe_place(topology, survey);
    PUT(survey->host, "%s",
        hwloc_obj_get_info_by_name(hwloc_get_root_obj(topology), "HostName") ?: "");
    return ONEHOP_OK;
}

onehop_status probe_survey_file(const char *path, probe_survey *survey)
{
    hwloc_topology_t topology;

    survey->from_file = true;
    OH_TRY(probe_new_topology(&topology));
    onehop_status status = read_topology(path, topology, survey);
    hwloc_topology_destroy(topology);
    return status ? oh_fail(status, "%s: %s", path, onehop_last_error()) : ONEHOP_OK;
}
