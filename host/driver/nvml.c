#include "driver/nvml.h"

#include <dlfcn.h>
#include <stddef.h>

bool oh_nvml_fabric_info(const char *gpu_name, oh_nvml_fabric *fabric)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return false;
    int (*init)(void) = dlsym(library, "nvmlInit_v2");
    int (*shut_down)(void) = dlsym(library, "nvmlShutdown");
    int (*find)(const char *, void **) = dlsym(library, "nvmlDeviceGetHandleByUUID");
    int (*ask)(void *, oh_nvml_fabric *) = dlsym(library, "nvmlDeviceGetGpuFabricInfo");
    bool answered = false;

    if (init && shut_down && find && ask && init() == 0) {
        void *device = NULL;
        answered = find(gpu_name, &device) == 0 && ask(device, fabric) == 0;
        shut_down();
    }
    dlclose(library);
    return answered;
}
