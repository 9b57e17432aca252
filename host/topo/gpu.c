#include "topo/gpu.h"

#include <pthread.h>
#include <string.h>

/* An attribute that the driver does not know reads as false. */
static onehop_status offers(CUdevice device, CUdevice_attribute which, bool *answer)
{
    int value = 0;
    CUresult result = oh_cu.DeviceGetAttribute(&value, which, device);

    *answer = result == CUDA_SUCCESS && value;
    return result == CUDA_ERROR_INVALID_VALUE ? ONEHOP_OK
                                              : oh_cuda_check("DeviceGetAttribute", result);
}

static onehop_status find_address(CUdevice device, oh_pci *pci)
{
    int domain = 0;
    int bus = 0;
    int slot = 0;

    OH_TRY(OH_CU(DeviceGetAttribute, &domain, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device));
    OH_TRY(OH_CU(DeviceGetAttribute, &bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
    OH_TRY(OH_CU(DeviceGetAttribute, &slot, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, device));
    *pci = OH_PCI((unsigned)domain, bus, slot);
    return ONEHOP_OK;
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
    OH_TRY(OH_CU(DeviceGetName, gpu->model, sizeof gpu->model, device));
    OH_TRY(find_address(device, &gpu->pci));
    return OH_CU(DeviceGetUuid, &gpu->uuid, device);
}

static bool find_in_nvml(const oh_gpu *gpu, oh_nvml_device *device)
{
    char name[OH_UUID_TEXT_BYTES];

    oh_uuid_text(&gpu->uuid, name);
    return !oh_nvml_open() && !OH_NVML(DeviceGetHandleByUUID, name, device);
}

static void ask(oh_gpu *gpu)
{
    oh_nvml_device device = NULL;

    if (!find_in_nvml(gpu, &device))
        return;
    oh_nvlinks_ask(device, gpu->architecture, &gpu->nvlinks);
    oh_domain_ask(device, &gpu->domain);
}

void oh_gpu_ask_nvml(oh_gpu *gpu)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static oh_gpu asked[ONEHOP_MAX_RANKS];
    static int count;
    int at = 0;

    pthread_mutex_lock(&lock);
    while (at < count && !oh_gpu_same(gpu, &asked[at]))
        at++;
    if (at < count) {
        gpu->nvlinks = asked[at].nvlinks;
        gpu->domain = asked[at].domain;
    } else {
        ask(gpu);
        if (count < ONEHOP_MAX_RANKS && !gpu->domain.pending)
            asked[count++] = *gpu;
    }
    pthread_mutex_unlock(&lock);
}

oh_link_kind oh_gpu_link(const oh_gpu *a, const oh_gpu *b)
{
    return oh_gpu_same(a, b) ? OH_LINK_SAME_GPU
                             : oh_nvlinks_between(&a->nvlinks, a->pci, &b->nvlinks, b->pci);
}

oh_distance oh_gpu_distance(const oh_gpu *a, const oh_gpu *b)
{
    const oh_link_kind link = oh_gpu_link(a, b);
    oh_nvml_device devices[2];
    int ancestor;

    if (link == OH_LINK_SAME_GPU)
        return OH_LOC;
    if (link == OH_LINK_NVSWITCH || link == OH_LINK_NVLINK)
        return OH_NVL;
    if (!find_in_nvml(a, &devices[0]) || !find_in_nvml(b, &devices[1]) ||
        OH_NVML(DeviceGetTopologyCommonAncestor, devices[0], devices[1], &ancestor))
        return OH_SYS;
    return ancestor <= OH_NVML_TOPOLOGY_SINGLE     ? OH_PIX
           : ancestor <= OH_NVML_TOPOLOGY_MULTIPLE ? OH_PXB
           : ancestor <= OH_NVML_TOPOLOGY_NODE     ? OH_PHB
                                                   : OH_SYS;
}

bool oh_gpu_same(const oh_gpu *a, const oh_gpu *b)
{
    return !memcmp(a->uuid.bytes, b->uuid.bytes, sizeof a->uuid.bytes);
}

oh_fact oh_gpu_same_domain(const oh_gpu *a, const oh_gpu *b)
{
    return oh_domain_same(&a->domain, &b->domain);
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
