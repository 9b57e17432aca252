/* A kernel runs the common case: contiguous tensors, on a communicator that is ready and takes the
 * call. Any other goes, with the same arguments, to the operator's general form in Python, which
 * also words the errors in arguments. */
#include "adapter/torch/operators.h"

#include <string.h>

#include "adapter/torch/handle.h"
#include "adapter/torch/shim.h"
#include "adapter/torch/signals.h"

#define MAX_DIMENSIONS 16
#define MAX_RESULTS 2
#define NOT_COMMON ONEHOP_ERR_UNSUPPORTED

static _Thread_local bool general_form_failed;

typedef struct {
    oh_tensor tensor;
    void *data;
    int64_t count;
    int32_t device; /* -1 for the CPU */
    onehop_dtype dtype;
} view;

typedef struct {
    const char *general_form;
    const char *arguments; /* a letter each: tensor, string or number; the group's name is last */
    onehop_status (*run)(oh_handle *, const view *input, const oh_value *stack, view *results);
} operation;

static bool look(oh_tensor tensor, view *seen)
{
    bool contiguous = false;
    int32_t code = -1;

    seen->tensor = tensor;
    if (oh_torch.is_contiguous(tensor, &contiguous) || !contiguous ||
        oh_torch.get_dtype(tensor, &code))
        return false;
    for (seen->dtype = 0; oh_torch.dtypes[seen->dtype] != code; seen->dtype++)
        if (seen->dtype == OH_TORCH_DTYPES - 1)
            return false;
    return !oh_torch.get_data_ptr(tensor, &seen->data) &&
           !oh_torch.get_numel(tensor, &seen->count) &&
           !oh_torch.get_device_index(tensor, &seen->device);
}

typedef struct {
    int64_t dimensions, sizes[MAX_DIMENSIONS];
} shape;

static bool measure(const view *of, shape *found)
{
    int64_t *sizes;

    if (oh_torch.get_dim(of->tensor, &found->dimensions) || found->dimensions > MAX_DIMENSIONS ||
        oh_torch.get_sizes(of->tensor, &sizes))
        return false;
    for (int64_t i = 0; i < found->dimensions; i++)
        found->sizes[i] = sizes[i];
    return true;
}

static onehop_status allocate(const shape *wanted, onehop_dtype dtype, int32_t device, view *made)
{
    int64_t strides[MAX_DIMENSIONS];
    int64_t stride = 1;

    for (int64_t i = wanted->dimensions - 1; i >= 0; i--) {
        strides[i] = stride;
        stride *= wanted->sizes[i] ? wanted->sizes[i] : 1;
    }
    /* The general form fails again, with PyTorch's own words. */
    if (oh_torch.empty_strided(wanted->dimensions, wanted->sizes, strides, oh_torch.dtypes[dtype],
                               device < 0 ? oh_torch.cpu : oh_torch.cuda, device, &made->tensor))
        return NOT_COMMON;
    return oh_torch.get_data_ptr(made->tensor, &made->data) ? NOT_COMMON : ONEHOP_OK;
}

static const char *text(oh_value value)
{
    const char *characters = "";

    oh_torch.string_c_str(value.string, &characters);
    return characters;
}

static bool read_op(oh_value value, onehop_op *op)
{
    static const char *const names[] = {"sum", "product", "max", "min", "avg"};
    const char *name = text(value);

    for (*op = ONEHOP_SUM; *op <= ONEHOP_AVG; (*op)++)
        if (strcmp(name, names[*op]) == 0)
            return true;
    return false;
}

static onehop_status run_into(oh_handle *handle, oh_request *request, const view *input,
                              const shape *result, view *output)
{
    request->send = input->data;
    request->dtype = input->dtype;
    if (input->device >= 0 && oh_handle_declines(handle, request))
        return NOT_COMMON;
    if (result)
        OH_TRY(allocate(result, input->dtype, input->device, output));
    request->recv = result ? output->data : input->data;
    return oh_handle_run(handle, request);
}

static onehop_status run_all_reduce_(oh_handle *handle, const view *input, const oh_value *stack,
                                     view *results)
{
    oh_request request = {.collective = ONEHOP_ALL_REDUCE, .count = input->count};

    if (!read_op(stack[1], &request.op))
        return NOT_COMMON;
    return run_into(handle, &request, input, NULL, results);
}

static onehop_status run_all_reduce(oh_handle *handle, const view *input, const oh_value *stack,
                                    view *results)
{
    oh_request request = {.collective = ONEHOP_ALL_REDUCE, .count = input->count};
    shape result;

    if (!read_op(stack[1], &request.op) || !measure(input, &result))
        return NOT_COMMON;
    return run_into(handle, &request, input, &result, results);
}

static onehop_status run_all_gather(oh_handle *handle, const view *input, const oh_value *stack,
                                    view *results)
{
    oh_request request = {.collective = ONEHOP_ALL_GATHER, .count = input->count};
    shape result;

    if (stack[1].integer != handle->world_size || !measure(input, &result) || result.dimensions < 1)
        return NOT_COMMON;
    result.sizes[0] *= handle->world_size;
    return run_into(handle, &request, input, &result, results);
}

static onehop_status run_reduce_scatter(oh_handle *handle, const view *input, const oh_value *stack,
                                        view *results)
{
    oh_request request = {.collective = ONEHOP_REDUCE_SCATTER,
                          .count = input->count / handle->world_size};
    shape result;

    if (stack[1].integer != handle->world_size || !read_op(stack[2], &request.op) ||
        !measure(input, &result) || result.dimensions < 1 || result.sizes[0] % handle->world_size)
        return NOT_COMMON;
    result.sizes[0] /= handle->world_size;
    return run_into(handle, &request, input, &result, results);
}

static bool look_beside(const view *input, oh_value value, onehop_dtype dtype, int64_t count,
                        view *seen)
{
    return look(value.tensor, seen) && seen->device == input->device && seen->dtype == dtype &&
           seen->count == count;
}

static bool has_shape(const view *seen, const shape *wanted)
{
    shape found;

    return measure(seen, &found) && found.dimensions == wanted->dimensions &&
           memcmp(found.sizes, wanted->sizes, found.dimensions * sizeof *found.sizes) == 0;
}

static onehop_status normalise(oh_handle *handle, const view *input, const oh_value *stack,
                               bool fp8, view *results)
{
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;
    view residual;
    view weight;
    view scale = {0};
    shape result;

    if (!measure(input, &result) || result.dimensions < 1)
        return NOT_COMMON;
    int64_t hidden_size = result.sizes[result.dimensions - 1];
    if (!hidden_size || !look_beside(input, stack[1], input->dtype, input->count, &residual) ||
        !has_shape(&residual, &result) ||
        !look_beside(input, stack[2], input->dtype, hidden_size, &weight) ||
        (fp8 && !look_beside(input, stack[3], ONEHOP_F32, 1, &scale)))
        return NOT_COMMON;
    OH_TRY(allocate(&result, fp8 ? ONEHOP_F8E4M3 : input->dtype, input->device, &results[0]));
    OH_TRY(allocate(&result, input->dtype, input->device, &results[1]));

    norm.rows = input->count / hidden_size;
    norm.hidden_size = hidden_size;
    norm.dtype = input->dtype;
    norm.input = input->data;
    norm.residual_in = residual.data;
    norm.residual_out = results[1].data;
    norm.weight = weight.data;
    norm.epsilon = (float)stack[3 + fp8].real;
    norm.weight_bias = (float)stack[4 + fp8].real;
    norm.fp8_scale = scale.data;
    *(fp8 ? &norm.output_fp8 : &norm.output) = results[0].data;
    return oh_handle_run(handle, &(oh_request){.rmsnorm = &norm});
}

static onehop_status run_all_reduce_rmsnorm(oh_handle *handle, const view *input,
                                            const oh_value *stack, view *results)
{
    return normalise(handle, input, stack, false, results);
}

static onehop_status run_all_reduce_rmsnorm_fp8(oh_handle *handle, const view *input,
                                                const oh_value *stack, view *results)
{
    return normalise(handle, input, stack, true, results);
}

static onehop_status try_common_case(const operation *called, const oh_value *stack,
                                     uint64_t arguments, view *results)
{
    view input;

    if (!look(stack[0].tensor, &input))
        return NOT_COMMON;
    oh_handle *handle = oh_handle_find(text(stack[arguments - 1]),
                                       input.device < 0 ? ONEHOP_DEVICE_CPU : input.device);
    if (!handle)
        return NOT_COMMON;
    onehop_status status =
        handle->queued ? NOT_COMMON : called->run(handle, &input, stack, results);
    oh_handle_release(handle);
    return status;
}

/* The exception passes through this file's frames, so nothing may be left to free. */
static void throw_last_error(void)
{
    oh_torch.check(false, "onehop", __FILE__, __LINE__, onehop_last_error());
}

void oh_operators_fail(const char *message)
{
    oh_set_error("%s", message);
    general_form_failed = true;
}

/* The shim would swallow an exception's text, so a general form reports through the call above. */
static void call_general_form(const operation *called, oh_value *stack, uint64_t results)
{
    if (oh_torch.call_dispatcher(called->general_form, "", stack, OH_TORCH_ABI)) {
        oh_set_error("%s could not be called", called->general_form);
        throw_last_error();
    }
    if (general_form_failed) {
        general_form_failed = false;
        for (uint64_t i = 0; i < results; i++)
            oh_torch.delete_tensor_object(stack[i].tensor);
        throw_last_error();
    }
    oh_signals_raise_later();
}

static void operate(const operation *called, oh_value *stack, uint64_t arguments, uint64_t results)
{
    view made[MAX_RESULTS] = {0};
    onehop_status status = try_common_case(called, stack, arguments, made);

    if (status == ONEHOP_ERR_ABORTED && oh_signals_raise_later())
        status = ONEHOP_OK;
    for (int i = 0; status && i < MAX_RESULTS; i++)
        if (made[i].tensor)
            oh_torch.delete_tensor_object(made[i].tensor);
    if (status == NOT_COMMON) {
        call_general_form(called, stack, results);
        return;
    }
    for (uint64_t i = 0; i < arguments; i++) {
        if (called->arguments[i] == 't')
            oh_torch.delete_tensor_object(stack[i].tensor);
        else if (called->arguments[i] == 's')
            oh_torch.delete_string(stack[i].string);
    }
    if (status)
        throw_last_error();
    for (uint64_t i = 0; i < results && i < MAX_RESULTS; i++)
        stack[i].tensor = made[i].tensor;
}

#define OPERATORS(X)                                                                               \
    X(all_reduce, "tss")                                                                           \
    X(all_reduce_, "tss")                                                                          \
    X(all_gather, "tns")                                                                           \
    X(reduce_scatter, "tnss")                                                                      \
    X(all_reduce_rmsnorm, "tttnns")                                                                \
    X(all_reduce_rmsnorm_fp8, "ttttnns")

#define DEFINE(name, letters)                                                                      \
    static void name(oh_value *stack, uint64_t arguments, uint64_t results)                        \
    {                                                                                              \
        static const operation called = {"_onehop_general::" #name, letters, run_##name};          \
        operate(&called, stack, arguments, results);                                               \
    }
OPERATORS(DEFINE)

static onehop_status register_for(const char *device)
{
    void *library;

    int32_t failed = oh_torch.library_init_impl("onehop", device, __FILE__, __LINE__, &library);
#define REGISTER(name, letters)                                                                    \
    failed = failed || oh_torch.library_impl(library, #name, name, OH_TORCH_ABI);
    OPERATORS(REGISTER)
    return failed ? oh_fail(ONEHOP_ERR_SYSTEM, "PyTorch refused onehop's %s kernels", device)
                  : ONEHOP_OK;
}

onehop_status oh_operators_register(void)
{
    OH_TRY(register_for("CPU"));
    return register_for("CUDA");
}
