#include "topo/gpu.h"

#include <stdio.h>
#include <string.h>

#include "driver/nvml.h"

/* An attribute that the driver does not know reads as false. */
static onehop_status offers(CUdevice device, CUdevice_attribute which, bool *answer)
{
    int value = 0;
    CUresult result = oh_cu.DeviceGetAttribute(&value, which, device);

    *answer = result == CUDA_SUCCESS && value;
    return result == CUDA_ERROR_INVALID_VALUE ? ONEHOP_OK
                                              : oh_cuda_check("DeviceGetAttribute", result);
}

onehop_status oh_gpu_describe(CUdevice device, oh_gpu *gpu)
{
    int major = 0;
    int minor = 0;

    memset(gpu, 0, sizeof *gpu);
    OH_TRY(OH_CU(DeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    OH_TRY(OH_CU(DeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    OH_TRY(OH_CU(DeviceGetAttribute, &gpu->multiprocessors,
                 CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    gpu->architecture = 10 * major + minor;
    OH_TRY(offers(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, &gpu->vmm));
    OH_TRY(offers(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                  &gpu->descriptors));
    OH_TRY(offers(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, &gpu->fabric_handles));
    OH_TRY(offers(device, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, &gpu->multicast));
    return OH_CU(DeviceGetUuid, &gpu->uuid, device);
}

void oh_gpu_find_domain(oh_gpu *gpu)
{
    static const unsigned char no_cluster[sizeof gpu->cluster];
    char name[48] = "GPU";
    size_t length = strlen(name);
    oh_nvml_fabric fabric;

    for (int i = 0; i < 16; i++) {
        bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        length += snprintf(name + length, sizeof name - length, "%s%02x", dash ? "-" : "",
                           (unsigned char)gpu->uuid.bytes[i]);
    }
    if (!oh_nvml_fabric_info(name, &fabric))
        return;
    bool joined = fabric.state == OH_NVML_FABRIC_COMPLETED && fabric.status == 0 &&
                  memcmp(fabric.cluster, no_cluster, sizeof no_cluster);
    gpu->in_domain = joined ? OH_YES : OH_NO;
    memcpy(gpu->cluster, fabric.cluster, sizeof gpu->cluster);
    gpu->clique = fabric.clique;
}

bool oh_gpu_same(const oh_gpu *a, const oh_gpu *b)
{
    return !memcmp(a->uuid.bytes, b->uuid.bytes, sizeof a->uuid.bytes);
}

oh_fact oh_gpu_same_domain(const oh_gpu *a, const oh_gpu *b)
{
    if (a->in_domain == OH_NO || b->in_domain == OH_NO)
        return OH_NO;
    if (a->in_domain == OH_UNKNOWN || b->in_domain == OH_UNKNOWN)
        return OH_UNKNOWN;
    return a->clique == b->clique && !memcmp(a->cluster, b->cluster, sizeof a->cluster) ? OH_YES
                                                                                        : OH_NO;
}

bool oh_gpu_find(const oh_gpu *gpu, CUdevice *device)
{
    int count = 0;
    oh_gpu seen;

    oh_cu.DeviceGetCount(&count);
    for (int ordinal = 0; ordinal < count; ordinal++)
        if (!oh_cu.DeviceGet(device, ordinal) && !oh_cu.DeviceGetUuid(&seen.uuid, *device) &&
            oh_gpu_same(gpu, &seen))
            return true;
    return false;
}
