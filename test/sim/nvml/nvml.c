/* The stand-in libnvidia-ml.so.1. Like the real one, it sees all of this host's GPUs, in the order
 * of their PCI addresses, whatever CUDA_VISIBLE_DEVICES says. */
#include <nvml.h>

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "../driver/machine.h"

#define ENTER(arguments_are_good)                                                                  \
    if (!users)                                                                                    \
        return NVML_ERROR_UNINITIALIZED;                                                           \
    if (!(arguments_are_good))                                                                     \
    return NVML_ERROR_INVALID_ARGUMENT

#define ENTER_WITH_DEVICE(arguments_are_good)                                                      \
    ENTER(position_of(device) >= 0 && (arguments_are_good))

#define ENTER_WITH_LINK(result)                                                                    \
    ENTER_WITH_DEVICE(result);                                                                     \
    if (check_link(link))                                                                          \
    return check_link(link)

static _Atomic int users;
static bool loaded;
static char devices[MAX_GPUS]; /* their addresses are the handles */

static int position_of(nvmlDevice_t device)
{
    uintptr_t position = (uintptr_t)device - (uintptr_t)devices;
    return position < (uintptr_t)machine.gpus_per_host ? (int)position : -1;
}

static int gpu_at(int position)
{
    return machine.host * machine.gpus_per_host + position;
}

static nvmlReturn_t give_text(char *buffer, unsigned length, const char *text)
{
    if (strlen(text) >= length)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    snprintf(buffer, length, "%s", text);
    return NVML_SUCCESS;
}

static void load(void)
{
    loaded = machine_load();
}

nvmlReturn_t nvmlInit_v2(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!loaded)
        return NVML_ERROR_UNKNOWN;
    if (!machine.nvml)
        return NVML_ERROR_NO_PERMISSION;
    users++;
    return NVML_SUCCESS;
}

/* PyTorch counts GPUs through the old name, so as not to start CUDA before a fork. */
#undef nvmlInit
nvmlReturn_t nvmlInit(void) __attribute__((alias("nvmlInit_v2")));

nvmlReturn_t nvmlInitWithFlags(unsigned flags)
{
    (void)flags; /* they only allow a start with no GPU */
    return nvmlInit_v2();
}

nvmlReturn_t nvmlShutdown(void)
{
    ENTER(true);
    users--;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result)
{
    return result == NVML_SUCCESS               ? "Success"
           : result == NVML_ERROR_NO_PERMISSION ? "Insufficient Permissions"
           : result == NVML_ERROR_NOT_SUPPORTED ? "Not Supported"
                                                : "Unknown Error";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length)
{
    ENTER(version);
    return give_text(version, length, "0.0 (simulated)");
}

nvmlReturn_t nvmlSystemGetConfComputeState(nvmlConfComputeSystemState_t *state)
{
    ENTER(state);
    *state = (nvmlConfComputeSystemState_t){.ccFeature = NVML_CC_SYSTEM_FEATURE_DISABLED};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *deviceCount)
{
    ENTER(deviceCount);
    *deviceCount = machine.gpus_per_host;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    ENTER(device && index < (unsigned)machine.gpus_per_host);
    *device = (nvmlDevice_t)&devices[index];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    ENTER(uuid && device);
    for (int position = 0; position < machine.gpus_per_host; position++) {
        char text[UUID_TEXT_BYTES];
        machine_uuid_text(gpu_at(position), text);
        if (!strcmp(text, uuid))
            return nvmlDeviceGetHandleByIndex_v2(position, device);
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
    ENTER_WITH_DEVICE(uuid);
    char text[UUID_TEXT_BYTES];
    machine_uuid_text(gpu_at(position_of(device)), text);
    return give_text(uuid, length, text);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length)
{
    ENTER_WITH_DEVICE(name);
    return give_text(name, length, machine.name);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index)
{
    ENTER_WITH_DEVICE(index);
    *index = position_of(device);
    return NVML_SUCCESS;
}

/* It does not see what is allocated. */
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
    ENTER_WITH_DEVICE(memory);
    *memory = (nvmlMemory_t){.total = machine.memory_bytes, .free = machine.memory_bytes};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t device1, nvmlDevice_t device2,
                                    nvmlGpuP2PCapsIndex_t p2pIndex, nvmlGpuP2PStatus_t *p2pStatus)
{
    int a = position_of(device1);
    int b = position_of(device2);
    ENTER(a >= 0 && b >= 0 && p2pStatus && p2pIndex < NVML_P2P_CAPS_INDEX_UNKNOWN);
    int group = machine.nvlink_group;
    bool linked = machine.nvlinks && (!group || a / group == b / group);
    bool needs_link =
        p2pIndex == NVML_P2P_CAPS_INDEX_NVLINK || p2pIndex == NVML_P2P_CAPS_INDEX_ATOMICS;
    *p2pStatus = machine.peer_access && (linked || !needs_link) ? NVML_P2P_STATUS_OK
                                                                : NVML_P2P_STATUS_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

static void give_address(nvmlPciInfo_t *pci, unsigned domain, unsigned bus, unsigned slot)
{
    *pci = (nvmlPciInfo_t){.domain = domain, .bus = bus, .device = slot};
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, domain, bus, slot);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci)
{
    ENTER_WITH_DEVICE(pci);
    give_address(pci, 0, FIRST_GPU_BUS + position_of(device), 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor)
{
    ENTER_WITH_DEVICE(major && minor);
    *major = machine.architecture / 10;
    *minor = machine.architecture % 10;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *currentMode, unsigned *pendingMode)
{
    ENTER_WITH_DEVICE(currentMode && pendingMode);
    if (machine.architecture < 80)
        return NVML_ERROR_NOT_SUPPORTED;
    *currentMode = *pendingMode = machine.mig ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t device1, nvmlDevice_t device2,
                                                 nvmlGpuTopologyLevel_t *pathInfo)
{
    int a = position_of(device1);
    int b = position_of(device2);
    ENTER(a >= 0 && b >= 0 && pathInfo);
#define SHARE(place) (a / machine.gpus_per_##place == b / machine.gpus_per_##place)
    *pathInfo = !SHARE(socket)        ? NVML_TOPOLOGY_SYSTEM
                : !SHARE(host_bridge) ? NVML_TOPOLOGY_NODE
                : !SHARE(pcie_switch) ? NVML_TOPOLOGY_HOSTBRIDGE
                                      : NVML_TOPOLOGY_SINGLE;
#undef SHARE
    return NVML_SUCCESS;
}

static nvmlReturn_t check_link(unsigned link)
{
    if (!machine.nvlinks)
        return NVML_ERROR_NOT_SUPPORTED;
    return link < (unsigned)machine.nvlinks ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

static bool is_up(nvmlDevice_t device, unsigned link)
{
    return (int)link >= machine.nvlinks_down[gpu_at(position_of(device))];
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link,
                                      nvmlEnableState_t *isActive)
{
    ENTER_WITH_LINK(isActive);
    *isActive = is_up(device, link) ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return NVML_SUCCESS;
}

/* Every other link of a Blackwell GPU sleeps, as an idle one may. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int valuesCount,
                                      nvmlFieldValue_t *values)
{
    ENTER_WITH_DEVICE(values);
    for (nvmlFieldValue_t *field = values; field < values + valuesCount; field++) {
        bool offered = field->fieldId == NVML_FI_DEV_NVLINK_GET_STATE && machine.architecture >= 90;
        bool sleeps = machine.architecture >= 100 && field->scopeId % 2;
        field->nvmlReturn = offered ? check_link(field->scopeId) : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = !is_up(device, field->scopeId) ? NVML_NVLINK_STATE_INACTIVE
                             : sleeps                       ? NVML_NVLINK_STATE_SLEEP
                                                            : NVML_NVLINK_STATE_ACTIVE;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkCapability(nvmlDevice_t device, unsigned link,
                                           nvmlNvLinkCapability_t capability, unsigned *capResult)
{
    ENTER_WITH_LINK(capResult && capability < NVML_NVLINK_CAP_COUNT);
    *capResult = capability == NVML_NVLINK_CAP_P2P_SUPPORTED || capability == NVML_NVLINK_CAP_VALID;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link,
                                                 nvmlIntNvLinkDeviceType_t *pNvLinkDeviceType)
{
    ENTER_WITH_LINK(pNvLinkDeviceType);
    *pNvLinkDeviceType = !is_up(device, link)   ? NVML_NVLINK_DEVICE_TYPE_UNKNOWN
                         : machine.nvlink_group ? NVML_NVLINK_DEVICE_TYPE_GPU
                                                : NVML_NVLINK_DEVICE_TYPE_SWITCH;
    return NVML_SUCCESS;
}

/* A switch has the address that the real one gives when it is outside the virtual machine. */
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link,
                                                 nvmlPciInfo_t *pci)
{
    ENTER_WITH_LINK(pci);
    int group = machine.nvlink_group;
    int position = position_of(device);
    if (!is_up(device, link))
        return NVML_ERROR_NOT_SUPPORTED;
    if (!group) {
        give_address(pci, 0xffffffff, 0xff, 0xff);
        return NVML_SUCCESS;
    }
    int far = position - position % group + (position + 1 + (int)link % (group - 1)) % group;
    give_address(pci, 0, FIRST_GPU_BUS + far, 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *gpuFabricInfo)
{
    ENTER_WITH_DEVICE(gpuFabricInfo);
    nvmlGpuFabricInfo_v2_t info = {.version = gpuFabricInfo->version,
                                   .state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED};
    if (info.version != nvmlGpuFabricInfo_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (machine.architecture < 90)
        return NVML_ERROR_NOT_SUPPORTED;
    /* A host with its own NVSwitches completes too, but belongs to no cluster. */
    if (machine.fabric != FABRIC_NONE)
        info.state = NVML_GPU_FABRIC_STATE_COMPLETED;
    if (machine.fabric == FABRIC_IMEX || machine.fabric == FABRIC_NO_IMEX) {
        machine_uuid(MAX_GPUS, info.clusterUuid);
        info.cliqueId = 1 + machine_clique_of_host(machine.host);
    }
    memcpy(gpuFabricInfo, &info, sizeof info);
    return NVML_SUCCESS;
}
