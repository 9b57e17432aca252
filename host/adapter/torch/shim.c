#include "adapter/torch/shim.h"

#include <dlfcn.h>

oh_torch_table oh_torch;

static onehop_status find(void *library, const char *name, void *function)
{
    *(void **)function = dlsym(library, name);
    if (!*(void **)function)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "this PyTorch lacks %s; onehop needs 2.11 or later",
                       name);
    return ONEHOP_OK;
}

static onehop_status find_code(void *library, const char *name, int32_t *code)
{
    int32_t (*get)(void);

    OH_TRY(find(library, name, &get));
    *code = get();
    return ONEHOP_OK;
}

onehop_status oh_torch_open_shim(const char *path)
{
    static const char *const dtypes[OH_TORCH_DTYPES] = {
        [ONEHOP_I8] = "aoti_torch_dtype_int8",
        [ONEHOP_U8] = "aoti_torch_dtype_uint8",
        [ONEHOP_I32] = "aoti_torch_dtype_int32",
        [ONEHOP_U32] = "aoti_torch_dtype_uint32",
        [ONEHOP_I64] = "aoti_torch_dtype_int64",
        [ONEHOP_U64] = "aoti_torch_dtype_uint64",
        [ONEHOP_F16] = "aoti_torch_dtype_float16",
        [ONEHOP_F32] = "aoti_torch_dtype_float32",
        [ONEHOP_F64] = "aoti_torch_dtype_float64",
        [ONEHOP_BF16] = "aoti_torch_dtype_bfloat16",
        [ONEHOP_F8E4M3] = "aoti_torch_dtype_float8_e4m3fn",
        [ONEHOP_F8E5M2] = "aoti_torch_dtype_float8_e5m2",
    };
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);

    if (!library)
        return oh_fail(ONEHOP_ERR_SYSTEM, "%s is not loaded", path);
#define FIND(prefix, name, ...) OH_TRY(find(library, #prefix #name, &oh_torch.name));
    OH_TORCH_FUNCTIONS(FIND)
    OH_TRY(find(library, "aoti_torch_check", &oh_torch.check));
    *(void **)&oh_torch.get_current_cuda_stream =
        dlsym(library, "aoti_torch_get_current_cuda_stream");
    for (int dtype = 0; dtype < OH_TORCH_DTYPES; dtype++)
        OH_TRY(find_code(library, dtypes[dtype], &oh_torch.dtypes[dtype]));
    OH_TRY(find_code(library, "aoti_torch_device_type_cpu", &oh_torch.cpu));
    return find_code(library, "aoti_torch_device_type_cuda", &oh_torch.cuda);
}
