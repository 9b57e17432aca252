#include "driver/context.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

oh_cuda_table oh_cu;

static onehop_status open_status;
static char open_error[OH_MESSAGE_BYTES];

void oh_cuda_set_error(const char *name, CUresult result)
{
    const char *code = NULL;
    const char *text = NULL;

    if (oh_cu.GetErrorName(result, &code) || oh_cu.GetErrorString(result, &text))
        oh_set_error("cu%s failed with error %d", name, (int)result);
    else
        oh_set_error("cu%s failed: %s (%s)", name, text, code);
}

static onehop_status load(void)
{
    static const struct {
        const char *name;
        int version;
        void *slot;
    } functions[] = {
#define ENTRY(name, version) {"cu" #name, version, &oh_cu.name},
        OH_CUDA_FUNCTIONS(ENTRY)
#undef ENTRY
    };

    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return oh_fail(ONEHOP_ERR_CUDA, "no CUDA driver was found: %s", dlerror());
    PFN_cuGetProcAddress_v12000 find =
        (PFN_cuGetProcAddress_v12000)dlsym(library, "cuGetProcAddress_v2");

    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        void **slot = functions[i].slot;
        CUresult result = find ? find(functions[i].name, slot, functions[i].version,
                                      CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL)
                               : CUDA_ERROR_NOT_FOUND;
        if (result == CUDA_ERROR_STUB_LIBRARY)
            return oh_fail(ONEHOP_ERR_CUDA,
                           "no CUDA driver was found: libcuda.so.1 is the toolkit's stub");
        if (result || !*slot)
            return oh_fail(ONEHOP_ERR_CUDA, "the CUDA driver is too old: it has no %s",
                           functions[i].name);
    }
    return OH_CU(Init, 0);
}

static void load_once(void)
{
    open_status = load();
    snprintf(open_error, sizeof open_error, "%s", onehop_last_error());
}

onehop_status oh_cuda_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_once);
    return open_status ? oh_fail(open_status, "%s", open_error) : ONEHOP_OK;
}
