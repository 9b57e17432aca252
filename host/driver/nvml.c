#include "driver/nvml.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

oh_nvml_table oh_nvml;

static char absence[256];

static void load(void)
{
    static const struct {
        const char *name;
        void *slot;
    } functions[] = {
#define ENTRY(result, name, ...) {"nvml" #name, &oh_nvml.name},
        OH_NVML_FUNCTIONS(ENTRY)
#undef ENTRY
    };

    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(absence, sizeof absence, "%s", dlerror());
        return;
    }
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        *(void **)functions[i].slot = dlsym(library, functions[i].name);
    if (!oh_nvml.Init_v2 || !oh_nvml.ErrorString) {
        snprintf(absence, sizeof absence, "libnvidia-ml.so.1 is not NVML");
        return;
    }
    int result = oh_nvml.Init_v2();
    if (result)
        snprintf(absence, sizeof absence, "nvmlInit failed: %s", oh_nvml.ErrorString(result));
}

const char *oh_nvml_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    return *absence ? absence : NULL;
}
