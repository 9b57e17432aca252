/* The little of NVML that onehop uses, opened with dlopen. Toolkits need not carry nvml.h. */
#ifndef OH_DRIVER_NVML_H
#define OH_DRIVER_NVML_H

#include <stdbool.h>

#define OH_NVML_FABRIC_COMPLETED 3

/* The layout of nvmlGpuFabricInfo_t. */
typedef struct {
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
} oh_nvml_fabric;

/* For the GPU named "GPU-<uuid>". False if NVML is absent or does not say. */
bool oh_nvml_fabric_info(const char *gpu_name, oh_nvml_fabric *fabric);

#endif
