/* The collectives' argument checks. */
#include <math.h>

#include "api/group.h"
#include "api/sized.h"

#define INLINE static inline __attribute__((always_inline))

typedef struct {
    const char *name;
    const void *start;
    size_t bytes;
} buffer;

INLINE bool overlap(buffer a, buffer b)
{
    uintptr_t x = (uintptr_t)a.start;
    uintptr_t y = (uintptr_t)b.start;
    return x && y && (x - y < b.bytes || y - x < a.bytes);
}

INLINE onehop_status check_present(buffer given)
{
    if (!given.start && given.bytes)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the %s buffer is null", given.name);
    return ONEHOP_OK;
}

INLINE onehop_status check_call(const onehop_comm *comm, const oh_call *call)
{
    if (!comm)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the communicator is null");
    if ((unsigned)call->shape.dtype >= OH_DTYPE_COUNT)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown data type %d", (int)call->shape.dtype);
    if ((unsigned)call->shape.op >= OH_OP_COUNT)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown operation %d", (int)call->shape.op);
    if (call->stream && comm->world.device == ONEHOP_DEVICE_CPU)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "a CPU communicator takes a null stream");
    return ONEHOP_OK;
}

/* The bytes in `count` groups of `each` elements. No address space holds 2^56 bytes, and the bound
 * keeps every later offset from overflowing. */
INLINE onehop_status count_bytes(const oh_shape *shape, size_t each, size_t *bytes)
{
    if (__builtin_mul_overflow(shape->count, each * oh_dtype_bytes(shape->dtype), bytes) ||
        *bytes >> 56)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the byte count overflows: %zu x %zu elements of %s",
                       shape->count, each, oh_dtype_name(shape->dtype));
    return ONEHOP_OK;
}

INLINE onehop_status submit(onehop_comm *comm, const oh_call *call)
{
    onehop_path path = oh_route(&comm->world.routes, &call->shape);

    if (comm->world.device != ONEHOP_DEVICE_CPU && oh_group_depth && path != ONEHOP_PATH_DECLINED)
        return oh_group_hold(comm, call, path);
    return oh_comm_run(comm, call, path, false);
}

INLINE onehop_status plain(oh_collective collective, const void *send, void *recv, size_t count,
                           onehop_dtype dtype, onehop_op op, onehop_comm *comm, void *stream)
{
    static const char *const in_place_rule[] = {
        [OH_ALL_REDUCE] = "send == recv",
        [OH_ALL_GATHER] = "send == recv + rank * count_per_rank",
        [OH_REDUCE_SCATTER] = "recv == send + rank * count_per_rank",
    };
    const oh_call call = {{count, collective, dtype, op, 0}, send, recv, NULL, stream};
    size_t whole_bytes;

    OH_TRY(check_call(comm, &call));
    bool sharded = oh_is_sharded(collective);
    OH_TRY(count_bytes(&call.shape, sharded ? comm->world.world_size : 1, &whole_bytes));
    size_t part_bytes = count * oh_dtype_bytes(dtype);

    bool gathers = collective == OH_ALL_GATHER;
    buffer input = {"send", send, gathers ? part_bytes : whole_bytes};
    buffer output = {"recv", recv, gathers ? whole_bytes : part_bytes};
    OH_TRY(check_present(input));
    OH_TRY(check_present(output));

    uintptr_t offset =
        gathers ? (uintptr_t)send - (uintptr_t)recv : (uintptr_t)recv - (uintptr_t)send;
    if (overlap(input, output) && offset != (sharded ? comm->world.rank * part_bytes : 0))
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the send and recv buffers overlap; in place, %s needs %s",
                       oh_collective_name(collective), in_place_rule[collective]);
    return submit(comm, &call);
}

onehop_status onehop_all_reduce(const void *send, void *recv, size_t count, onehop_dtype dtype,
                                onehop_op op, onehop_comm *comm, void *stream)
{
    return plain(OH_ALL_REDUCE, send, recv, count, dtype, op, comm, stream);
}

onehop_status onehop_all_gather(const void *send, void *recv, size_t count_per_rank,
                                onehop_dtype dtype, onehop_comm *comm, void *stream)
{
    return plain(OH_ALL_GATHER, send, recv, count_per_rank, dtype, ONEHOP_SUM, comm, stream);
}

onehop_status onehop_reduce_scatter(const void *send, void *recv, size_t count_per_rank,
                                    onehop_dtype dtype, onehop_op op, onehop_comm *comm,
                                    void *stream)
{
    return plain(OH_REDUCE_SCATTER, send, recv, count_per_rank, dtype, op, comm, stream);
}

onehop_status onehop_explain(onehop_comm *comm, onehop_collective collective, size_t count,
                             onehop_dtype dtype, onehop_op op, onehop_plan *plan)
{
    const oh_call call = {.shape = {count, (oh_collective)collective, dtype,
                                    collective == ONEHOP_ALL_GATHER ? ONEHOP_SUM : op, 0}};
    const oh_shape *shape = &call.shape;
    size_t bytes;

    if ((unsigned)collective > ONEHOP_REDUCE_SCATTER)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown collective %d", (int)collective);
    if (!plan || plan->size < sizeof *plan)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the onehop_plan is null or too small: start from ONEHOP_PLAN_INIT");
    OH_TRY(check_call(comm, &call));
    OH_TRY(
        count_bytes(shape, oh_is_sharded(shape->collective) ? comm->world.world_size : 1, &bytes));

    onehop_path path = oh_route(&comm->world.routes, shape);
    *plan = (onehop_plan){plan->size, path, 0, 0, oh_reason(&comm->world.routes, shape, path)};
    if (path <= ONEHOP_PATH_TWO_SHOT && comm->backend->grid)
        comm->backend->grid(comm->state, shape, plan);
    return ONEHOP_OK;
}

static onehop_status check_rmsnorm_values(const onehop_rmsnorm *norm)
{
    if (norm->dtype != ONEHOP_BF16 && norm->dtype != ONEHOP_F16 && norm->dtype != ONEHOP_F32)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "RMSNorm takes bf16, fp16 or fp32, not %s",
                       oh_dtype_name(norm->dtype));
    if (norm->hidden_size < 1 || norm->hidden_size > ONEHOP_MAX_HIDDEN_SIZE)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the hidden size is %zu; it must be 1 to %d",
                       norm->hidden_size, ONEHOP_MAX_HIDDEN_SIZE);
    if (!isfinite(norm->epsilon) || norm->epsilon < 0)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "epsilon is %g; it must be finite and not negative",
                       norm->epsilon);
    if (!isfinite(norm->weight_bias))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "weight_bias is %g; it must be finite",
                       norm->weight_bias);
    if (norm->output_fp8 && norm->fp8_dtype != ONEHOP_F8E4M3 && norm->fp8_dtype != ONEHOP_F8E5M2)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "fp8_dtype is %s, not an fp8 type",
                       oh_dtype_name(norm->fp8_dtype));
    return ONEHOP_OK;
}

static onehop_status check_rmsnorm_buffers(const onehop_rmsnorm *norm, size_t bytes)
{
    enum { OUTPUT, RESIDUAL_OUT, OUTPUT_FP8, INPUT, RESIDUAL_IN, WEIGHT, SCALE, BUFFERS };
    const buffer buffers[BUFFERS] = {
        {"output", norm->output, bytes},
        {"residual_out", norm->residual_out, bytes},
        {"output_fp8", norm->output_fp8, norm->rows * norm->hidden_size},
        {"input", norm->input, bytes},
        {"residual_in", norm->residual_in, bytes},
        {"weight", norm->weight, norm->hidden_size * oh_dtype_bytes(norm->dtype)},
        {"fp8_scale", norm->output_fp8 ? norm->fp8_scale : NULL, norm->output_fp8 ? 4 : 0},
    };

    if (!norm->output && !norm->output_fp8)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "output and output_fp8 are both null");
    OH_TRY(check_present(buffers[INPUT]));
    OH_TRY(check_present(buffers[WEIGHT]));
    OH_TRY(check_present(buffers[SCALE]));
    if ((uintptr_t)buffers[SCALE].start % sizeof(float))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "fp8_scale is not aligned as a float");
#pragma GCC unroll 3
    for (int written = OUTPUT; written <= OUTPUT_FP8; written++) {
#pragma GCC unroll 6
        for (int other = written + 1; other < BUFFERS; other++) {
            bool in_place = written != OUTPUT_FP8 && (other == INPUT || other == RESIDUAL_IN) &&
                            buffers[written].start == buffers[other].start;
            if (!in_place && overlap(buffers[written], buffers[other]))
                return oh_fail(ONEHOP_ERR_ARGUMENT, "the %s and %s buffers overlap",
                               buffers[written].name, buffers[other].name);
        }
    }
    return ONEHOP_OK;
}

onehop_status onehop_all_reduce_rmsnorm(const onehop_rmsnorm *rmsnorm, onehop_comm *comm,
                                        void *stream)
{
    OH_TRY(oh_check_struct(rmsnorm, sizeof *rmsnorm, "onehop_rmsnorm", "ONEHOP_RMSNORM_INIT"));
    const oh_call call = {
        .shape = {rmsnorm->rows, OH_RMSNORM, rmsnorm->dtype, ONEHOP_SUM, rmsnorm->hidden_size},
        .rmsnorm = rmsnorm,
        .stream = stream,
    };
    size_t bytes;

    OH_TRY(check_call(comm, &call));
    OH_TRY(check_rmsnorm_values(rmsnorm));
    OH_TRY(count_bytes(&call.shape, rmsnorm->hidden_size, &bytes));
    if (bytes)
        OH_TRY(check_rmsnorm_buffers(rmsnorm, bytes));
    return submit(comm, &call);
}
