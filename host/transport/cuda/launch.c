/* The fast path: from a checked call to one launch. */
#include "transport/cuda/state.h"

/* Kernel X is oh_X. "any" takes every type, operation, count and alignment. The others need whole,
 * aligned vectors; of those, "small" also needs one round of one vector per thread. All of one
 * family speak the same protocol, so each rank picks by its own pointers. (RMSNorm's small kernels
 * are a family of their own.) */
/* clang-format off */
#define OH_FLOAT_KERNELS(X, family, kind) \
    X(family##_f16##kind) X(family##_f32##kind) X(family##_bf16##kind)
#define OH_REDUCING_KERNELS(X, family) \
    X(family##_any) OH_FLOAT_KERNELS(X, family, ) OH_FLOAT_KERNELS(X, family, _small)
#define OH_KERNELS(X) \
    OH_REDUCING_KERNELS(X, one_shot) \
    OH_REDUCING_KERNELS(X, two_shot) \
    OH_REDUCING_KERNELS(X, reduce_scatter) \
    X(all_gather_any) X(all_gather_whole) X(all_gather_small) \
    OH_FLOAT_KERNELS(X, rmsnorm, _small_any) OH_FLOAT_KERNELS(X, rmsnorm, _small) \
    OH_FLOAT_KERNELS(X, rmsnorm, _any) OH_FLOAT_KERNELS(X, rmsnorm, )
/* clang-format on */

#define ID(name) OH_KERNEL_##name,
typedef enum { OH_KERNELS(ID) OH_KERNEL_COUNT } oh_kernel;
_Static_assert(OH_KERNEL_COUNT <= OH_MOST_KERNELS, "oh_cuda has no room for every kernel");

const char *oh_cuda_kernel(int id, int *shared_bytes)
{
#define NAME(name) "oh_" #name,
    static const char *const names[] = {OH_KERNELS(NAME) NULL};

    *shared_bytes = id >= OH_KERNEL_rmsnorm_f16_any ? OH_ROW_STORE_BYTES : 0;
    return names[id];
}

#define COUNT_MASK ((UINT32_C(1) << 30) - 1)

static oh_header write_header(const oh_shape *shape)
{
    const oh_signature signature = oh_signature_of(shape);

    return (oh_header){{signature.count & COUNT_MASK, signature.count >> 30, signature.kind, 0}};
}

oh_signature oh_cuda_read_header(const oh_header *header)
{
    return (oh_signature){header->words[0] | (uint64_t)header->words[1] << 30, header->words[2]};
}

/* A type's place among a family's kernels for sums, or -1. */
static int sum_variant(const oh_shape *shape)
{
    if (shape->op != ONEHOP_SUM)
        return -1;
    return shape->dtype == ONEHOP_BF16  ? 2
           : shape->dtype == ONEHOP_F32 ? 1
           : shape->dtype == ONEHOP_F16 ? 0
                                        : -1;
}

static oh_kernel prepare_plain(const oh_call *call, const oh_plan *plan, oh_arguments *arguments)
{
    arguments->input = (uintptr_t)call->send;
    arguments->output = (uintptr_t)call->recv;
    arguments->bytes = call->shape.count * oh_dtype_bytes(call->shape.dtype);
    arguments->lane_vectors = plan->lane_vectors;

    bool whole = (arguments->input | arguments->output | arguments->bytes) % OH_VECTOR_BYTES == 0;
    if (!oh_reduces(call->shape.collective))
        return !whole        ? OH_KERNEL_all_gather_any
               : plan->small ? OH_KERNEL_all_gather_small
                             : OH_KERNEL_all_gather_whole;

    oh_kernel any = call->shape.collective == OH_REDUCE_SCATTER ? OH_KERNEL_reduce_scatter_any
                    : plan->two_shot                            ? OH_KERNEL_two_shot_any
                                                                : OH_KERNEL_one_shot_any;
    int variant = sum_variant(&call->shape);
    if (!whole || variant < 0)
        return any;
    oh_kernel in_one_shot =
        (plan->small ? OH_KERNEL_one_shot_f16_small : OH_KERNEL_one_shot_f16) + variant;
    return any + (in_one_shot - OH_KERNEL_one_shot_any);
}

static oh_kernel prepare_rmsnorm(const oh_call *call, const oh_plan *plan, oh_arguments *arguments)
{
    const onehop_rmsnorm *given = call->rmsnorm;
    oh_rmsnorm_arguments *norm = &arguments->rmsnorm;

    arguments->input = (uintptr_t)given->input;
    arguments->output = (uintptr_t)given->output;
    *norm = (oh_rmsnorm_arguments){
        .residual_in = (uintptr_t)given->residual_in,
        .residual_out = (uintptr_t)given->residual_out,
        .weight = (uintptr_t)given->weight,
        .output_fp8 = (uintptr_t)given->output_fp8,
        .fp8_scale = (uintptr_t)given->fp8_scale,
        .rows = given->rows,
        .lane_rows = plan->lane_rows,
        .pass_rows = plan->pass_rows,
        .row_lanes = plan->row_lanes,
        .hidden_size = given->hidden_size,
        .row_vectors = plan->row_vectors,
        .weight_bias = given->weight_bias,
        .epsilon = given->epsilon,
        .fp8_dtype = given->fp8_dtype,
    };

    size_t element_bytes = oh_dtype_bytes(given->dtype);
    uint64_t addresses = arguments->input | arguments->output | norm->residual_in |
                         norm->residual_out | norm->weight | norm->output_fp8 * element_bytes;
    bool whole = (addresses | given->hidden_size * element_bytes) % OH_VECTOR_BYTES == 0;
    static const oh_kernel first_of_three[2][2] = {
        {OH_KERNEL_rmsnorm_f16_any, OH_KERNEL_rmsnorm_f16},
        {OH_KERNEL_rmsnorm_f16_small_any, OH_KERNEL_rmsnorm_f16_small}};
    return first_of_three[plan->small][whole] + sum_variant(&call->shape);
}

onehop_status oh_cuda_launch(oh_cuda *cuda, const oh_call *call)
{
    static CUlaunchAttribute dependent_launch = {
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value.programmaticStreamSerializationAllowed = 1,
    };
    oh_arguments *arguments = &cuda->arguments;
    oh_plan plan;

    if ((call->shape.collective > OH_REDUCE_SCATTER && call->shape.collective != OH_REFUSED) ||
        call->shape.parts)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "%s has no kernel", oh_shape_name(&call->shape));
    oh_plan_call(&cuda->facts, &call->shape, &plan);
    arguments->multicast = call->shape.collective == OH_REDUCE_SCATTER ? 0 : cuda->shared.multicast;
    arguments->data_threads = plan.data_threads;
    arguments->round_vectors = plan.round_vectors;
    arguments->shard_factor = plan.shard_factor;
    arguments->header = write_header(&call->shape);
    arguments->dtype = call->shape.dtype;
    arguments->op = call->shape.op;
    oh_kernel kernel = call->rmsnorm ? prepare_rmsnorm(call, &plan, arguments)
                                     : prepare_plain(call, &plan, arguments);

    const CUlaunchConfig config = {
        .gridDimX = plan.lanes,
        .gridDimY = 1,
        .gridDimZ = 1,
        .blockDimX = plan.data_threads + OH_WARP_THREADS,
        .blockDimY = 1,
        .blockDimZ = 1,
        .sharedMemBytes = plan.pass_rows * plan.row_vectors * OH_VECTOR_BYTES,
        .hStream = call->stream,
        .attrs = &dependent_launch,
        .numAttrs = cuda->dependent_launch,
    };
    void *parameters[] = {arguments};
    return oh_cuda_launch_in(cuda->context, &config, cuda->kernels[kernel], parameters);
}
