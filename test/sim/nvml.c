/* Like the real one, it sees all of this host's GPUs, whatever CUDA_VISIBLE_DEVICES says. */
#include "nvml.h"

#include "driver/machine.h"

#include <pthread.h>
#include <string.h>

static _Atomic int users;
static bool loaded;
static char devices[MAX_GPUS]; /* their addresses are the handles */

static void load(void)
{
    loaded = machine_load();
}

int nvmlInit_v2(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    users += loaded;
    return loaded ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

int nvmlShutdown(void)
{
    if (!users)
        return NVML_ERROR_UNINITIALIZED;
    users--;
    return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device)
{
    if (!users)
        return NVML_ERROR_UNINITIALIZED;
    if (!uuid || !device)
        return NVML_ERROR_INVALID_ARGUMENT;
    for (int position = 0; position < machine.gpus_per_host; position++) {
        char text[UUID_TEXT_BYTES];
        machine_uuid_text(machine.host * machine.gpus_per_host + position, text);
        if (!strcmp(text, uuid)) {
            *device = &devices[position];
            return NVML_SUCCESS;
        }
    }
    return NVML_ERROR_NOT_FOUND;
}

int nvmlDeviceGetGpuFabricInfo(void *device, nvml_fabric_info *info)
{
    if (!users)
        return NVML_ERROR_UNINITIALIZED;
    if (!info || (uintptr_t)device - (uintptr_t)devices >= (uintptr_t)machine.gpus_per_host)
        return NVML_ERROR_INVALID_ARGUMENT;
    *info = (nvml_fabric_info){.state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED};
    /* A host with its own NVSwitches completes too, but belongs to no cluster. */
    if (machine.fabric != FABRIC_NONE)
        info->state = NVML_GPU_FABRIC_STATE_COMPLETED;
    if (machine.fabric == FABRIC_IMEX) {
        machine_uuid(MAX_GPUS, info->cluster_uuid);
        info->clique_id = 1 + machine_clique_of_host(machine.host);
    }
    return NVML_SUCCESS;
}
