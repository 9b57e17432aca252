/* The CUDA driver's part of a survey. It makes no context. */
#include <string.h>

#include "driver/cuda.h"
#include "tools/probe/survey/survey.h"
#include "topo/gpu.h"

/* A MIG instance has a UUID of its own, at its GPU's address. */
static probe_gpu *find_in(probe_survey *survey, const char *uuid, oh_pci pci)
{
    for (probe_gpu *gpu = survey->gpus; gpu < survey->gpus + survey->count; gpu++)
        if (!strcmp(gpu->uuid, uuid) || (gpu->mig == OH_YES && gpu->pci == pci))
            return gpu;
    return NULL;
}

static onehop_status add(probe_survey *survey, int ordinal)
{
    char uuid[OH_UUID_TEXT_BYTES];
    CUdevice device;
    oh_gpu facts;

    OH_TRY(OH_CU(DeviceGet, &device, ordinal));
    OH_TRY(oh_gpu_describe(device, &facts));
    oh_uuid_text(&facts.uuid, uuid);
    probe_gpu *gpu = find_in(survey, uuid, facts.pci);
    if (!gpu) {
        if (!(gpu = probe_add_gpu(survey)))
            return ONEHOP_ERR_UNSUPPORTED;
        PUT(gpu->uuid, "%s", uuid);
    }
    gpu->ordinal = ordinal;
    gpu->has_pci = true;
    gpu->pci = facts.pci;
    gpu->architecture = facts.architecture;
    gpu->multicast = facts.multicast && facts.architecture >= 90 ? OH_YES : OH_NO;
    PUT(gpu->model, "%s", facts.model);
    return ONEHOP_OK;
}

onehop_status probe_ask_cuda(probe_survey *survey)
{
    int count = 0;

    OH_TRY(oh_cuda_open());
    OH_TRY(OH_CU(DriverGetVersion, &survey->cuda_driver));
    OH_TRY(oh_cuda_check_driver());
    OH_TRY(OH_CU(DeviceGetCount, &count));
    for (int ordinal = 0; ordinal < count; ordinal++)
        OH_TRY(add(survey, ordinal));
    return count ? ONEHOP_OK : oh_fail(ONEHOP_ERR_CUDA, "the CUDA driver shows no GPU");
}

static oh_fact reaches(const probe_gpu *gpu, const probe_gpu *peer)
{
    CUdevice ours;
    CUdevice theirs;
    int access = 0;

    if (gpu->ordinal == PROBE_HIDDEN || peer->ordinal == PROBE_HIDDEN ||
        oh_cu.DeviceGet(&ours, gpu->ordinal) || oh_cu.DeviceGet(&theirs, peer->ordinal) ||
        oh_cu.DeviceCanAccessPeer(&access, ours, theirs))
        return OH_UNKNOWN;
    return access ? OH_YES : OH_NO;
}

void probe_ask_peer_access(probe_survey *survey)
{
    for (int a = 0; a < survey->count; a++)
        for (int b = 0; b < survey->count; b++)
            survey->access[a][b] = a == b ? OH_YES : reaches(&survey->gpus[a], &survey->gpus[b]);
}
