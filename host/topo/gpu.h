/* What the driver and NVML say about a GPU. The ranks swap these records. */
#ifndef OH_TOPO_GPU_H
#define OH_TOPO_GPU_H

#include <stdbool.h>

#include "base/settings.h"
#include "driver/cuda.h"
#include "topo/links.h"

typedef struct {
    CUuuid uuid; /* its identity; an ordinal means something else in each process */
    char model[OH_MODEL_BYTES];
    oh_pci pci;
    int architecture; /* 90 for sm_90 */
    int multiprocessors;
    bool vmm, descriptors, fabric_handles, multicast;
    /* From NVML. */
    oh_nvlinks nvlinks;
    oh_domain domain;
} oh_gpu;

/* Leaves unknown what comes from NVML. */
onehop_status oh_gpu_describe(CUdevice device, oh_gpu *gpu);

/* Fills in the rest, which stays unknown without NVML. Any thread may call it. It is slow only the
 * first time that a process asks about a GPU. */
void oh_gpu_ask_nvml(oh_gpu *gpu);

/* For two GPUs of one host that have peer access: SAME_GPU, NVSWITCH, NVLINK, PCIE or UNKNOWN. */
oh_link_kind oh_gpu_link(const oh_gpu *a, const oh_gpu *b);

/* For two GPUs of one host. Where NVML does not tell, the furthest. */
oh_distance oh_gpu_distance(const oh_gpu *a, const oh_gpu *b);

bool oh_gpu_same(const oh_gpu *a, const oh_gpu *b);
oh_fact oh_gpu_same_domain(const oh_gpu *a, const oh_gpu *b);

/* This process's handle for `gpu`; false if it is hidden from it, or on another host. */
bool oh_gpu_find(const oh_gpu *gpu, CUdevice *device);

#endif
