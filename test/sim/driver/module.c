#include "module.h"

#include "base.h"
#include "capture.h"
#include "device.h"
#include "entry.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/stat.h>

enum { MOST_REGISTERS = 128, REGISTER_UNIT = 8 };

struct module {
    struct object object;
    ptx_module *code;
    struct function *functions;
};

CUresult result_of(const ptx_error *error)
{
    static const CUresult results[] = {
        [PTX_OK] = CUDA_SUCCESS,
        [PTX_ERR_IMAGE] = CUDA_ERROR_INVALID_IMAGE,
        [PTX_ERR_NO_BINARY] = CUDA_ERROR_NO_BINARY_FOR_GPU,
        [PTX_ERR_NOT_FOUND] = CUDA_ERROR_NOT_FOUND,
        [PTX_ERR_INVALID] = CUDA_ERROR_INVALID_PTX,
        [PTX_ERR_ADDRESS] = CUDA_ERROR_ILLEGAL_ADDRESS,
        [PTX_ERR_ALIGNMENT] = CUDA_ERROR_MISALIGNED_ADDRESS,
        [PTX_ERR_ILLEGAL] = CUDA_ERROR_ILLEGAL_INSTRUCTION,
        [PTX_ERR_TRAP] = CUDA_ERROR_LAUNCH_FAILED,
    };
    return results[error->code];
}

static CUresult refuse_code(const ptx_error *error)
{
    if (error->code == PTX_ERR_INVALID)
        say("%s", error->message);
    log_refusal(result_of(error), error->message);
    return result_of(error) ? result_of(error) : CUDA_ERROR_UNKNOWN;
}

static void unload(void *pointer)
{
    struct module *module = pointer;
    for (struct function *function; (function = module->functions); free(function)) {
        module->functions = function->next;
        object_remove(&function->object);
    }
    ptx_module_free(module->code);
    object_remove(&module->object);
    free(module);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    REQUIRE(module && image, INVALID_VALUE, "a null pointer");
    TRY(streams_wait_for_kernels(context_current()));
    ptx_error error;
    ptx_module *code = ptx_module_load(image, machine.architecture, &error);
    if (!code)
        return refuse_code(&error);
    /* PTX 7 came with CUDA 11, 8 with 12, and 9 with 13. */
    const bool is_too_new =
        machine.cuda_version && ptx_module_major_version(code) + 4 > machine.cuda_version / 1000;
    if (is_too_new)
        ptx_module_free(code);
    REQUIRE(!is_too_new, UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver");
    struct module *loaded = allocate(sizeof *loaded);
    loaded->code = code;
    *module = object_add(&loaded->object, MODULE, context_current(), unload);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *fname)
{
    FILE *file = fname ? fopen(fname, "rb") : NULL;
    if (!file)
        return fname ? CUDA_ERROR_FILE_NOT_FOUND : CUDA_ERROR_INVALID_VALUE;
    struct stat status = {0};
    fstat(fileno(file), &status);
    char *image = allocate(status.st_size + 1);
    bool whole = fread(image, 1, status.st_size, file) == (size_t)status.st_size;
    fclose(file);
    CUresult result = whole ? cuModuleLoadData(module, image) : CUDA_ERROR_FILE_NOT_FOUND;
    free(image);
    return result;
}

static CUresult find_module(CUmodule handle, struct module **module)
{
    *module = object_find(handle, MODULE);
    REQUIRE(*module, INVALID_HANDLE, "not a live module");
    REQUIRE((*module)->object.context == context_current(), INVALID_CONTEXT,
            "the module is of another context");
    return CUDA_SUCCESS;
}

static bool is_running(const struct module *module)
{
    for (const struct function *each = module->functions; each; each = each->next)
        if (each->grids)
            return true;
    return false;
}

CUresult cuModuleUnload(CUmodule hmod)
{
    ENTER(NEEDS_CONTEXT | NOT_IN_CAPTURE);
    TRY(streams_wait_for_kernels(context_current()));
    struct module *module;
    TRY(find_module(hmod, &module));
    REQUIRE(!is_running(module), ILLEGAL_STATE, "another thread has launched one of its kernels");
    unload(module);
    return CUDA_SUCCESS;
}

static CUfunction find_loaded(const struct module *module, const ptx_kernel *kernel)
{
    for (const struct function *each = module->functions; each; each = each->next)
        if (each->kernel == kernel)
            return (CUfunction)each->object.handle;
    return NULL;
}

/* With lazy loading, this is the call that loads a kernel. */
CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(hfunc && name, INVALID_VALUE, "a null pointer");
    struct module *module;
    TRY(find_module(hmod, &module));
    ptx_error error;
    ptx_kernel *kernel = ptx_module_kernel(module->code, name, &error);
    if (!kernel)
        return refuse_code(&error);
    if (!find_loaded(module, kernel))
        TRY(streams_wait_for_kernels(context_current()));
    TRY(find_module(hmod, &module));
    *hfunc = find_loaded(module, kernel);
    if (*hfunc)
        return CUDA_SUCCESS;
    struct function *function = allocate(sizeof *function);
    *function = (struct function){
        .next = module->functions, .kernel = kernel, .info = ptx_kernel_describe(kernel)};
    function->max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - function->info->shared_bytes;
    module->functions = function;
    *hfunc = object_add(&function->object, FUNCTION, context_current(), NULL);
    return CUDA_SUCCESS;
}

CUresult function_find(CUfunction handle, struct function **function)
{
    *function = object_find(handle, FUNCTION);
    REQUIRE(*function, INVALID_HANDLE, "not a function of a live module");
    REQUIRE((*function)->object.context == context_current(), INVALID_HANDLE,
            "the function is of another context");
    return CUDA_SUCCESS;
}

CUresult cuFuncLoad(CUfunction function)
{
    ENTER(NEEDS_CONTEXT);
    struct function *loaded;
    return function_find(function, &loaded);
}

/* PTX does not say, so assume all that the launch bounds leave to the assembler. */
static uint32_t registers_of(const struct function *function)
{
    uint32_t threads = round_up(function->info->max_threads, WARP_THREADS);
    uint32_t bound = SM_REGISTERS / (threads * MAX(function->info->min_blocks, 1));
    return MAX(MIN(bound / REGISTER_UNIT * REGISTER_UNIT, MOST_REGISTERS), REGISTER_UNIT);
}

uint32_t function_blocks_per_sm(const struct function *function, uint32_t threads,
                                uint64_t dynamic_shared_bytes)
{
    if (threads > function->info->max_threads ||
        dynamic_shared_bytes > function->max_dynamic_shared_bytes)
        return 0;
    struct sm_limits sm = sm_limits();
    uint32_t most_threads = MIN((uint32_t)sm.threads, SM_REGISTERS / registers_of(function));
    uint32_t shared =
        function->info->shared_bytes + dynamic_shared_bytes + sm.reserved_shared_bytes;
    uint32_t blocks = MIN(most_threads / round_up(threads, WARP_THREADS), (uint32_t)sm.blocks);
    return shared ? MIN(blocks, sm.shared_bytes / shared) : blocks;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *numBlocks, CUfunction func, int blockSize,
                                                     size_t dynamicSMemSize)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(numBlocks && blockSize > 0, INVALID_VALUE, "a null pointer or an empty block");
    struct function *function;
    TRY(function_find(func, &function));
    *numBlocks = (int)function_blocks_per_sm(function, blockSize, dynamicSMemSize);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *pi, CUfunction_attribute attrib, CUfunction hfunc)
{
    ENTER(NEEDS_CONTEXT);
    struct function *function;
    TRY(function_find(hfunc, &function));
    const ptx_kernel_info *info = function->info;
    const uint32_t values[] = {
        [CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = info->max_threads,
        [CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES] = info->shared_bytes,
        [CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES] = info->local_bytes,
        [CU_FUNC_ATTRIBUTE_NUM_REGS] = registers_of(function),
        [CU_FUNC_ATTRIBUTE_PTX_VERSION] = info->architecture,
        [CU_FUNC_ATTRIBUTE_BINARY_VERSION] = machine.architecture,
        [CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = function->max_dynamic_shared_bytes,
    };
    REQUIRE(pi && attrib < COUNT(values), INVALID_VALUE, "this attribute is not simulated");
    *pi = (int)values[attrib];
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value)
{
    ENTER(NEEDS_CONTEXT);
    struct function *function;
    TRY(function_find(hfunc, &function));
    if (attrib == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        REQUIRE(value >= -1 && value <= 100, INVALID_VALUE, "not a percentage");
        return CUDA_SUCCESS; /* only a hint */
    }
    REQUIRE(attrib == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE,
            "this attribute is read-only, or not simulated");
    struct sm_limits sm = sm_limits();
    int most = sm.shared_bytes - sm.reserved_shared_bytes - (int)function->info->shared_bytes;
    REQUIRE(value >= 0 && value <= most, INVALID_VALUE, "more shared memory than a block can have");
    function->max_dynamic_shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction hfunc, CUfunc_cache config)
{
    ENTER(NEEDS_CONTEXT);
    struct function *function;
    REQUIRE(config <= CU_FUNC_CACHE_PREFER_EQUAL, INVALID_VALUE, "not a configuration");
    return function_find(hfunc, &function); /* only a hint */
}
