/* What Linux says of things that get between GPUs. Like hwloc, it reads under HWLOC_FSROOT, if that
 * is set. */
#include <endian.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/probe/survey/survey.h"

/* From the PCI Express specification. */
enum {
    CONFIG_BYTES = 4096,
    FIRST_EXTENDED_CAPABILITY = 0x100,
    CAPABILITY_ACS = 0x000d,
    ACS_REQUEST_REDIRECT = 1 << 2,
    ACS_COMPLETION_REDIRECT = 1 << 3,
};

typedef struct {
    char text[PATH_MAX];
} path;

static path rooted(const char *name)
{
    path made;

    PUT(made.text, "%s%s", oh_environment("HWLOC_FSROOT") ?: "", name);
    return made;
}

static bool exists(const char *name)
{
    return access(rooted(name).text, F_OK) == 0;
}

/* Gives the number of bytes read, or -1. */
static ssize_t read_file(const char *folder, const char *name, void *bytes, size_t size)
{
    path whole;

    PUT(whole.text, "%s/%s", folder, name);
    int fd = open(whole.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -1;
    ssize_t count = read(fd, bytes, size);
    close(fd);
    return count;
}

/* A group's type is "identity" when the IOMMU passes addresses through. */
static oh_fact is_translated(const char *device)
{
    char type[16] = "";
    path group;

    PUT(group.text, "%s/iommu_group", device);
    if (access(group.text, F_OK))
        return OH_NO;
    if (read_file(group.text, "type", type, sizeof type - 1) <= 0)
        return OH_UNKNOWN;
    return strncmp(type, "DMA", 3) == 0 ? OH_YES : OH_NO;
}

/* Linux shows the extended capabilities to root alone. */
static oh_fact redirects_peers(const char *bridge)
{
    uint32_t config[CONFIG_BYTES / 4];
    unsigned offset = FIRST_EXTENDED_CAPABILITY;

    if (read_file(bridge, "config", config, sizeof config) != sizeof config)
        return OH_UNKNOWN;
    for (int hops = 0; hops < CONFIG_BYTES / 8; hops++) {
        if (offset < FIRST_EXTENDED_CAPABILITY || offset > CONFIG_BYTES - 8)
            break;
        uint32_t header = le32toh(config[offset / 4]);
        uint32_t control = le32toh(config[offset / 4 + 1]) >> 16;
        if ((header & 0xffff) == CAPABILITY_ACS)
            return control & (ACS_REQUEST_REDIRECT | ACS_COMPLETION_REDIRECT) ? OH_YES : OH_NO;
        offset = header >> 20;
    }
    return OH_NO;
}

/* In sysfs a device lies within its bridges: pci0000:00/0000:00:01.0/0000:01:00.0. */
static void examine_bridges(char *device, probe_gpu *gpu)
{
    gpu->acs = OH_NO;
    for (;;) {
        *strrchr(device, '/') = '\0';
        const char *slash = strrchr(device, '/');
        if (!slash || !strchr(slash, '.'))
            return;
        oh_fact redirects = redirects_peers(device);
        if (redirects != OH_NO)
            gpu->acs = redirects;
        if (redirects == OH_YES) {
            PUT(gpu->acs_bridge, "%s", slash + 1);
            return;
        }
    }
}

static void examine_gpu(probe_gpu *gpu)
{
    path link = rooted("/sys/bus/pci/devices/");
    path device;

    APPEND(link.text, "%s", probe_address(gpu->pci).text);
    if (!gpu->has_pci || !realpath(link.text, device.text))
        return;
    gpu->iommu = is_translated(device.text);
    examine_bridges(device.text, gpu);
}

/* cpu.max is "max 100000" or "150000 100000". A container sees its own group at the top. */
static double cpu_quota(void)
{
    char text[64] = "";
    char *rest = NULL;

    read_file(rooted("/sys/fs/cgroup").text, "cpu.max", text, sizeof text - 1);
    double quota = strtod(text, &rest);
    double period = strtod(rest, NULL);
    return period > 0 ? quota / period : 0;
}

static bool has_imex_channel(void)
{
    glob_t channels = {0};
    bool found = false;

    glob(rooted("/dev/nvidia-caps-imex-channels/channel*").text, 0, NULL, &channels);
    for (size_t i = 0; i < channels.gl_pathc; i++)
        found |= access(channels.gl_pathv[i], R_OK) == 0;
    globfree(&channels);
    return found;
}

void probe_ask_linux(probe_survey *survey)
{
    for (int index = 0; index < survey->count; index++)
        examine_gpu(&survey->gpus[index]);
    survey->cpu_quota = cpu_quota();
    survey->imex_channel = has_imex_channel();
    survey->container = exists("/.dockerenv") || exists("/run/.containerenv") ||
                        exists("/.singularity.d") || oh_environment("KUBERNETES_SERVICE_HOST");
}
