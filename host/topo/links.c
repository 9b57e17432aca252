#include "topo/links.h"

#include <stdlib.h>
#include <string.h>

typedef enum { LINK_ABSENT, LINK_DOWN, LINK_UP, LINK_UNTOLD } link_state;

/* The limit is that of the largest GPU. Past its own, one refuses in either of two ways. */
static link_state refused(int result)
{
    return result == OH_NVML_ERROR_NOT_SUPPORTED || result == OH_NVML_ERROR_INVALID_ARGUMENT
               ? LINK_ABSENT
               : LINK_UNTOLD;
}

/* From Hopper on the state is a field, and an idle link may sleep until traffic wakes it. */
static link_state state_of(oh_nvml_device device, int architecture, unsigned link)
{
    oh_nvml_field field = {.fieldId = OH_NVML_FI_DEV_NVLINK_GET_STATE, .scopeId = link};
    int enabled = 0;

    if (architecture >= 90 && !OH_NVML(DeviceGetFieldValues, device, 1, &field) &&
        !field.nvmlReturn)
        return field.value.uiVal == OH_NVML_NVLINK_STATE_ACTIVE ||
                       field.value.uiVal == OH_NVML_NVLINK_STATE_SLEEP
                   ? LINK_UP
                   : LINK_DOWN;
    int result = OH_NVML(DeviceGetNvLinkState, device, link, &enabled);
    if (result)
        return refused(result);
    return enabled == OH_NVML_FEATURE_ENABLED ? LINK_UP : LINK_DOWN;
}

/* A switch in another tray, or outside a virtual machine, has no address here, so the type of the
 * far end is asked first. */
static void follow(oh_nvml_device device, unsigned link, oh_nvlinks *links)
{
    int type = 0;
    unsigned carries_peers = 1;
    oh_nvml_pci far = {0};

    if (OH_NVML(DeviceGetNvLinkRemoteDeviceType, device, link, &type))
        type = OH_NVML_NVLINK_DEVICE_TYPE_UNKNOWN;
    if (type == OH_NVML_NVLINK_DEVICE_TYPE_SWITCH) {
        links->to_switches++;
        return;
    }
    if (type == OH_NVML_NVLINK_DEVICE_TYPE_IBMNPU ||
        (!OH_NVML(DeviceGetNvLinkCapability, device, link, OH_NVML_NVLINK_CAP_P2P_SUPPORTED,
                  &carries_peers) &&
         !carries_peers))
        return;
    if (type == OH_NVML_NVLINK_DEVICE_TYPE_GPU &&
        !OH_NVML(DeviceGetNvLinkRemotePciInfo_v2, device, link, &far) && *far.busId &&
        far.device < 32)
        links->gpus[links->to_gpus++] = OH_PCI(far.domain, far.bus, far.device);
    else
        links->to_unknown++;
}

void oh_nvlinks_ask(oh_nvml_device device, int architecture, oh_nvlinks *links)
{
    memset(links, 0, sizeof *links);
    for (unsigned link = 0; link < OH_NVML_NVLINK_MAX_LINKS; link++) {
        link_state state = state_of(device, architecture, link);
        if (state == LINK_UNTOLD) {
            memset(links, 0, sizeof *links);
            return;
        }
        links->down += state == LINK_DOWN;
        links->active += state == LINK_UP;
        if (state == LINK_UP)
            follow(device, link, links);
    }
    links->known = true;
}

/* A host with NVSwitches of its own completes too, but belongs to no cluster. */
void oh_domain_ask(oh_nvml_device device, oh_domain *domain)
{
    static const unsigned char no_cluster[sizeof domain->cluster];
    oh_nvml_fabric fabric = {.version = OH_NVML_FABRIC_VERSION};

    memset(domain, 0, sizeof *domain);
    int result = OH_NVML(DeviceGetGpuFabricInfoV, device, &fabric);
    if (result && result != OH_NVML_ERROR_NOT_SUPPORTED)
        return;
    domain->pending = !result && fabric.state == OH_NVML_GPU_FABRIC_STATE_IN_PROGRESS;
    domain->joined = OH_NO;
    if (result || fabric.state != OH_NVML_GPU_FABRIC_STATE_COMPLETED || fabric.status ||
        !memcmp(fabric.clusterUuid, no_cluster, sizeof no_cluster))
        return;
    domain->joined = OH_YES;
    memcpy(domain->cluster, fabric.clusterUuid, sizeof domain->cluster);
    domain->clique = fabric.cliqueId;
}

int oh_nvlinks_to(const oh_nvlinks *links, oh_pci gpu)
{
    int count = 0;

    for (int link = 0; link < links->to_gpus; link++)
        count += links->gpus[link] == gpu;
    return count;
}

/* Whether one end's record alone shows that no NVLink joins it to a GPU that it does not list. */
static bool is_closed(const oh_nvlinks *links)
{
    return links->known && !links->to_switches && !links->to_unknown;
}

oh_link_kind oh_nvlinks_between(const oh_nvlinks *a, oh_pci a_address, const oh_nvlinks *b,
                                oh_pci b_address)
{
    if (a->to_switches && b->to_switches)
        return OH_LINK_NVSWITCH;
    if (oh_nvlinks_to(a, b_address) || oh_nvlinks_to(b, a_address))
        return OH_LINK_NVLINK;
    return is_closed(a) || is_closed(b) ? OH_LINK_PCIE : OH_LINK_UNKNOWN;
}

void oh_domain_set_clique(oh_domain *domain, const char *id)
{
    const long clique = strtol(id, NULL, 0);

    if (*id && clique >= 0)
        domain->clique = clique;
}

oh_fact oh_domain_same(const oh_domain *a, const oh_domain *b)
{
    if (a->joined == OH_NO || b->joined == OH_NO)
        return OH_NO;
    if (a->joined == OH_UNKNOWN || b->joined == OH_UNKNOWN)
        return OH_UNKNOWN;
    return a->clique == b->clique && !memcmp(a->cluster, b->cluster, sizeof a->cluster) ? OH_YES
                                                                                        : OH_NO;
}
