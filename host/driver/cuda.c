#include "driver/context.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

oh_cuda_table oh_cu;

static oh_saved_error opening;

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

    const char *missing = NULL;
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
        if ((result || !*slot) && !missing)
            missing = functions[i].name;
    }
    if (missing)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED,
                       "the CUDA driver is too old: it has no %s. Install driver %d or later",
                       missing, OH_OLDEST_DRIVER);
    return OH_CU(Init, 0);
}

static void load_once(void)
{
    opening = oh_save_error(load());
}

onehop_status oh_cuda_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_once);
    return oh_restore_error(&opening);
}

onehop_status oh_cuda_check_driver(void)
{
    int version = 0;

    OH_TRY(OH_CU(DriverGetVersion, &version));
    if (version / 1000 >= CUDA_VERSION / 1000)
        return ONEHOP_OK;
    return oh_fail(ONEHOP_ERR_UNSUPPORTED,
                   "the driver is for CUDA %d.%d, and this onehop was built with CUDA %d. Install "
                   "driver %d or later, or build onehop with CUDA %d",
                   version / 1000, version % 1000 / 10, CUDA_VERSION / 1000, OH_OLDEST_DRIVER,
                   version / 1000);
}

/* Shared, so that a fork does not move the parent to a copy that the device does not see. */
onehop_status oh_cuda_pin(size_t bytes, int file, void **host, CUdeviceptr *on_device)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);

    if (memory == MAP_FAILED)
        return oh_fail(ONEHOP_ERR_SYSTEM, "cannot map %zu bytes of host memory: %m", bytes);
    const CUresult result = oh_cu.MemHostRegister(memory, bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    onehop_status status = oh_cuda_check("MemHostRegister", result);
    /* The driver never let go of this address. It stays taken, so that the next try gets another.
     */
    if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        return status;
    if (!status && (status = OH_CU(MemHostGetDevicePointer, on_device, memory, 0)))
        oh_cu.MemHostUnregister(memory);
    if (status)
        munmap(memory, bytes);
    else
        *host = memory;
    return status;
}

void oh_cuda_unpin(CUcontext context, void *host, size_t bytes)
{
    CUstreamCaptureMode mode;

    if (!host)
        return;
    if (oh_cuda_enter_unless_reset(context, host, &mode) == ONEHOP_OK) {
        oh_cu.MemHostUnregister(host);
        oh_cuda_leave(mode);
    }
    munmap(host, bytes);
}

onehop_status oh_cuda_enter_unless_reset(CUcontext context, void *pinned, CUstreamCaptureMode *mode)
{
    CUdeviceptr on_device;

    OH_TRY(oh_cuda_enter(context, mode));
    switch (pinned ? oh_cu.MemHostGetDevicePointer(&on_device, pinned, 0) : CUDA_SUCCESS) {
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_INVALID_CONTEXT:
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
    case CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED:
        oh_cuda_leave(*mode);
        return oh_fail(ONEHOP_ERR_CUDA, "the communicator's device has been reset");
    default:
        return ONEHOP_OK;
    }
}
