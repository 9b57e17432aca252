/* What the driver and NVML say about a GPU. The ranks swap these records. */
#ifndef OH_TOPO_GPU_H
#define OH_TOPO_GPU_H

#include <stdbool.h>

#include "driver/cuda.h"

typedef enum { OH_UNKNOWN, OH_NO, OH_YES } oh_fact;

typedef struct {
    CUuuid uuid;      /* its identity; an ordinal means something else in each process */
    int architecture; /* 90 for sm_90 */
    int multiprocessors;
    bool vmm, descriptors, fabric_handles, multicast;
    /* Whether it has joined an NVLink domain that spans hosts, and which. */
    oh_fact in_domain;
    unsigned char cluster[16];
    unsigned clique;
} oh_gpu;

/* Leaves the domain unknown. */
onehop_status oh_gpu_describe(CUdevice device, oh_gpu *gpu);

/* Asks NVML for the domain, which stays unknown without it. Slow. */
void oh_gpu_find_domain(oh_gpu *gpu);

bool oh_gpu_same(const oh_gpu *a, const oh_gpu *b);
oh_fact oh_gpu_same_domain(const oh_gpu *a, const oh_gpu *b);

/* This process's handle for `gpu`; false if it is hidden from it, or on another host. */
bool oh_gpu_find(const oh_gpu *gpu, CUdevice *device);

#endif
