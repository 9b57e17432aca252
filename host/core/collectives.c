/* The collectives' entry points. Each fills in a call, has it checked, and submits it. */
#include <math.h>

#include "core/sized.h"
#include "core/submit.h"

/* Like OH_TRY, for a check of a call's arguments. */
#define CHECK(comm, call, expression)                                                              \
    do {                                                                                           \
        onehop_status refusal = (expression);                                                      \
        if (__builtin_expect(refusal != ONEHOP_OK, 0))                                             \
            return oh_refuse(comm, (call)->stream, refusal);                                       \
    } while (0)

typedef struct {
    const char *name;
    const void *start;
    size_t bytes;
} buffer;

OH_INLINE bool overlap(buffer a, buffer b)
{
    uintptr_t x = (uintptr_t)a.start;
    uintptr_t y = (uintptr_t)b.start;
    return x && y && a.bytes && b.bytes && (x - y < b.bytes || y - x < a.bytes);
}

OH_INLINE onehop_status check_apart(buffer a, buffer b)
{
    if (overlap(a, b))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the %s and %s buffers overlap", a.name, b.name);
    return ONEHOP_OK;
}

OH_INLINE onehop_status check_present(buffer given)
{
    if (!given.start && given.bytes)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the %s buffer is null", given.name);
    return ONEHOP_OK;
}

/* The bytes in `count` groups of `each`. No address space holds 2^56 bytes, and the bound keeps
 * every later offset from overflowing. */
OH_INLINE onehop_status check_bytes(size_t count, size_t each, onehop_dtype dtype)
{
    size_t bytes;

    if (__builtin_mul_overflow(count, each * oh_dtype_bytes(dtype), &bytes) ||
        bytes >> OH_COUNT_BITS)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the byte count overflows: %zu x %zu elements of %s",
                       count, each, oh_dtype_name(dtype));
    return ONEHOP_OK;
}

OH_INLINE onehop_status check_call(const onehop_comm *comm, const oh_call *call)
{
    const oh_shape *shape = &call->shape;

    if (!comm)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the communicator is null");
    if ((unsigned)shape->dtype >= OH_DTYPE_COUNT)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown data type %d", (int)shape->dtype);
    if ((unsigned)shape->op >= OH_OP_COUNT)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown operation %d", (int)shape->op);
    if (call->stream && !comm->order)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "a CPU communicator takes a null stream");
    return check_bytes(shape->count, oh_is_sharded(shape->collective) ? comm->world.world_size : 1,
                       shape->dtype);
}

/* One tensor's buffers. All the ranks' parts take `whole` bytes, and this rank's `own` bytes start
 * at `start` among them. */
OH_INLINE onehop_status check_buffers(const onehop_comm *comm, const oh_shape *shape,
                                      const void *send, void *recv, size_t whole, size_t start,
                                      size_t own)
{
    const oh_traits *traits = oh_traits_of(shape->collective);
    const bool gathers = traits->receiving == OH_CONCATENATES;
    const bool sends = traits->receiving != OH_TAKES_ROOTS || shape->root == comm->world.rank;
    const buffer input = {"send", send, !sends ? 0 : traits->scatters ? whole : own};
    const buffer output = {"recv", recv, gathers ? whole : own};

    OH_TRY(check_present(input));
    OH_TRY(check_present(output));
    if (gathers && traits->scatters)
        return check_apart(input, output);
    if (overlap(input, output) &&
        (uintptr_t)send + (traits->scatters ? start : 0) != (uintptr_t)recv + (gathers ? start : 0))
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the send and recv buffers overlap; in place, %s needs %s%s", traits->name,
                       traits->scatters ? "recv == send" : "send == recv",
                       !oh_is_sharded(shape->collective) ? ""
                       : traits->is_uneven               ? " + the lower ranks' counts"
                                                         : " + rank * count_per_rank");
    return ONEHOP_OK;
}

OH_INLINE onehop_status submit_even(onehop_comm *comm, oh_shape shape, const void *send, void *recv,
                                    void *stream)
{
    oh_call call = {.shape = shape, .send = send, .recv = recv, .stream = stream};

    CHECK(comm, &call, check_call(comm, &call));
    OH_TRY(oh_choose(comm, &call));
    const size_t own = shape.count * oh_dtype_bytes(shape.dtype);
    CHECK(comm, &call,
          check_buffers(comm, &shape, send, recv, comm->world.world_size * own,
                        comm->world.rank * own, own));
    return oh_submit(comm, &call);
}

#define SHAPE(kind, elements, ...)                                                                 \
    ((oh_shape){.collective = (kind), .count = (elements), .dtype = __VA_ARGS__})

onehop_status onehop_all_reduce(const void *send, void *recv, size_t count, onehop_dtype dtype,
                                onehop_op op, onehop_comm *comm, void *stream)
{
    return submit_even(comm, SHAPE(OH_ALL_REDUCE, count, dtype, .op = op), send, recv, stream);
}

onehop_status onehop_all_gather(const void *send, void *recv, size_t count_per_rank,
                                onehop_dtype dtype, onehop_comm *comm, void *stream)
{
    return submit_even(comm, SHAPE(OH_ALL_GATHER, count_per_rank, dtype), send, recv, stream);
}

onehop_status onehop_reduce_scatter(const void *send, void *recv, size_t count_per_rank,
                                    onehop_dtype dtype, onehop_op op, onehop_comm *comm,
                                    void *stream)
{
    return submit_even(comm, SHAPE(OH_REDUCE_SCATTER, count_per_rank, dtype, .op = op), send, recv,
                       stream);
}

onehop_status onehop_broadcast(const void *send, void *recv, size_t count, onehop_dtype dtype,
                               int root, onehop_comm *comm, void *stream)
{
    if (comm && (unsigned)root >= (unsigned)comm->world.world_size)
        return oh_refuse(comm, stream,
                         oh_fail(ONEHOP_ERR_ARGUMENT, "root %d is out of range for %d ranks", root,
                                 comm->world.world_size));
    return submit_even(comm, SHAPE(OH_BROADCAST, count, dtype, .root = root), send, recv, stream);
}

onehop_status onehop_all_to_all(const void *send, void *recv, size_t count_per_rank,
                                onehop_dtype dtype, onehop_comm *comm, void *stream)
{
    return submit_even(comm, SHAPE(OH_ALL_TO_ALL, count_per_rank, dtype), send, recv, stream);
}

/* Uneven parts */

/* Each step is one to one, so two lists that differ in one place never mix to the same 64 bits. */
static uint64_t mix(uint64_t checksum, uint64_t value)
{
    checksum = (checksum ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return checksum ^ checksum >> 29;
}

/* Copies the counts into the call. The tensors' row sizes are there already. */
static onehop_status take_counts(const onehop_comm *comm, const size_t *counts, oh_call *call,
                                 oh_uneven *uneven)
{
    uint64_t checksum = 1;
    size_t row_bytes = 0;
    size_t most = 0;

    if (!counts)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the counts are null");
    for (int i = 0; i < uneven->tensor_count; i++) {
        OH_TRY(check_bytes(uneven->tensors[i].row_bytes, 1, ONEHOP_U8));
        row_bytes += uneven->tensors[i].row_bytes;
        checksum = mix(checksum, uneven->tensors[i].row_bytes);
    }
    uneven->starts[0] = 0;
    for (int rank = 0; rank < comm->world.world_size; rank++) {
        OH_TRY(check_bytes(counts[rank], MAX(row_bytes, 1), ONEHOP_U8));
        uneven->starts[rank + 1] = uneven->starts[rank] + counts[rank];
        most = MAX(most, counts[rank]);
        checksum = mix(checksum, counts[rank]);
    }
    call->shape.count = most * row_bytes / oh_dtype_bytes(call->shape.dtype);
    call->shape.checksum = checksum >> (64 - OH_COUNT_BITS) | 1;
    return check_bytes(uneven->starts[comm->world.world_size], row_bytes, ONEHOP_U8);
}

static onehop_status check_tensors(const onehop_comm *comm, const oh_call *call)
{
    const oh_uneven *uneven = call->uneven;
    const size_t *mine = &uneven->starts[comm->world.rank];
    const size_t rows = uneven->starts[comm->world.world_size];

    for (int i = 0; i < uneven->tensor_count; i++) {
        const size_t row_bytes = uneven->tensors[i].row_bytes;
        const buffer output = {"recv", uneven->tensors[i].recv, rows * row_bytes};

        OH_TRY(check_buffers(comm, &call->shape, uneven->tensors[i].send, uneven->tensors[i].recv,
                             rows * row_bytes, mine[0] * row_bytes,
                             (mine[1] - mine[0]) * row_bytes));
        for (int other = 0; other < uneven->tensor_count; other++) {
            const size_t others = uneven->tensors[other].row_bytes;
            if (other != i &&
                (overlap(output, (buffer){"", uneven->tensors[other].recv, rows * others}) ||
                 overlap(output,
                         (buffer){"", uneven->tensors[other].send, (mine[1] - mine[0]) * others})))
                return oh_fail(ONEHOP_ERR_ARGUMENT, "the buffers of tensors %d and %d overlap", i,
                               other);
        }
    }
    return ONEHOP_OK;
}

/* `row_bytes` is NULL for one tensor whose rows are elements. */
static onehop_status submit_uneven(onehop_comm *comm, oh_shape shape, const void *const *send,
                                   void *const *recv, const size_t *row_bytes, int tensors,
                                   const size_t *counts, void *stream)
{
    oh_uneven uneven;
    oh_call call = {shape, .send = send[0], .recv = recv[0], .stream = stream, .uneven = &uneven};

    CHECK(comm, &call, check_call(comm, &call));
    uneven.tensor_count = tensors;
    for (int i = 0; i < tensors; i++) {
        uneven.tensors[i].send = send[i];
        uneven.tensors[i].recv = recv[i];
        uneven.tensors[i].row_bytes = row_bytes ? row_bytes[i] : oh_dtype_bytes(shape.dtype);
    }
    CHECK(comm, &call, take_counts(comm, counts, &call, &uneven));
    OH_TRY(oh_choose(comm, &call));
    CHECK(comm, &call, check_tensors(comm, &call));
    return oh_submit(comm, &call);
}

onehop_status onehop_all_gather_v(const void *send, void *recv, const size_t *counts,
                                  onehop_dtype dtype, onehop_comm *comm, void *stream)
{
    return submit_uneven(comm, SHAPE(OH_ALL_GATHER_V, 0, dtype), &send, &recv, NULL, 1, counts,
                         stream);
}

onehop_status onehop_reduce_scatter_v(const void *send, void *recv, const size_t *counts,
                                      onehop_dtype dtype, onehop_op op, onehop_comm *comm,
                                      void *stream)
{
    return submit_uneven(comm, SHAPE(OH_REDUCE_SCATTER_V, 0, dtype, .op = op), &send, &recv, NULL,
                         1, counts, stream);
}

onehop_status onehop_all_gather_many(const void *const *send, void *const *recv,
                                     const size_t *row_bytes, int tensors, const size_t *rows,
                                     onehop_comm *comm, void *stream)
{
    if (tensors < 1 || tensors > ONEHOP_MAX_TENSORS)
        return oh_refuse(comm, stream,
                         oh_fail(ONEHOP_ERR_ARGUMENT, "there are %d tensors; there must be 1 to %d",
                                 tensors, ONEHOP_MAX_TENSORS));
    if (!send || !recv || !row_bytes)
        return oh_refuse(comm, stream,
                         oh_fail(ONEHOP_ERR_ARGUMENT, "the list of %s is null",
                                 !send   ? "send buffers"
                                 : !recv ? "recv buffers"
                                         : "row sizes"));
    return submit_uneven(comm, SHAPE(OH_ALL_GATHER_V, 0, ONEHOP_U8), send, recv, row_bytes, tensors,
                         rows, stream);
}

/* Fusions */

static onehop_status check_model_float(const char *taker, onehop_dtype dtype)
{
    if ((unsigned)dtype >= OH_DTYPE_COUNT)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown data type %d", (int)dtype);
    if (!oh_dtype_is(dtype, OH_MODEL_FLOAT))
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "%s takes bf16, fp16 or fp32, not %s", taker,
                       oh_dtype_name(dtype));
    return ONEHOP_OK;
}

/* Makes partial sums the source of a shape that is otherwise complete. */
static onehop_status take_parts(int parts, onehop_dtype parts_dtype, oh_shape *shape)
{
    if (parts < 1 || parts > ONEHOP_MAX_PARTS || parts & (parts - 1))
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "there are %d parts on a rank; there must be a power of two, up to %d",
                       parts, ONEHOP_MAX_PARTS);
    OH_TRY(check_model_float("a sum of parts", shape->dtype));
    OH_TRY(check_model_float("a sum of parts", parts_dtype));
    shape->parts = parts;
    shape->parts_dtype = parts_dtype;
    return check_bytes(oh_shape_elements(shape), parts, ONEHOP_F32);
}

static buffer source_of(const oh_call *call, const char *name)
{
    const oh_shape *shape = &call->shape;

    return (buffer){name, call->send,
                    oh_shape_elements(shape) * MAX(shape->parts, 1) *
                        oh_dtype_bytes(shape->parts ? shape->parts_dtype : shape->dtype)};
}

onehop_status onehop_all_reduce_partials(const void *send, void *recv, size_t count, int parts,
                                         onehop_dtype parts_dtype, onehop_dtype dtype,
                                         onehop_comm *comm, void *stream)
{
    oh_call call = {SHAPE(OH_ALL_REDUCE, count, dtype), .send = send, .recv = recv,
                    .stream = stream};

    CHECK(comm, &call, check_call(comm, &call));
    CHECK(comm, &call, take_parts(parts, parts_dtype, &call.shape));
    OH_TRY(oh_choose(comm, &call));
    const buffer input = source_of(&call, "send");
    const buffer output = {"recv", recv, count * oh_dtype_bytes(dtype)};
    CHECK(comm, &call, check_present(input));
    CHECK(comm, &call, check_present(output));
    CHECK(comm, &call, check_apart(input, output));
    return oh_submit(comm, &call);
}

/* Makes RMSNorm the call's sink. */
static onehop_status take_rmsnorm(const onehop_comm *comm, const onehop_rmsnorm *norm,
                                  oh_call *call)
{
    call->shape = SHAPE(OH_ALL_REDUCE, norm->rows, norm->dtype, .hidden_size = norm->hidden_size);
    call->send = norm->input;
    call->recv = norm->output;
    call->rmsnorm = norm;

    OH_TRY(check_call(comm, call));
    OH_TRY(check_model_float("RMSNorm", norm->dtype));
    if (norm->hidden_size < 1 || norm->hidden_size > ONEHOP_MAX_HIDDEN_SIZE)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the hidden size is %zu; it must be 1 to %d",
                       norm->hidden_size, ONEHOP_MAX_HIDDEN_SIZE);
    if (!isfinite(norm->epsilon) || norm->epsilon < 0)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "epsilon is %g; it must be finite and not negative",
                       norm->epsilon);
    if (!isfinite(norm->weight_bias))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "weight_bias is %g; it must be finite",
                       norm->weight_bias);
    if (norm->output_fp8 &&
        ((unsigned)norm->fp8_dtype >= OH_DTYPE_COUNT || !oh_dtype_is(norm->fp8_dtype, OH_FP8)))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "fp8_dtype is %s, not an fp8 type",
                       oh_dtype_name(norm->fp8_dtype));
    OH_TRY(check_bytes(norm->rows, norm->hidden_size, norm->dtype));
    return norm->parts ? take_parts(norm->parts, norm->parts_dtype, &call->shape) : ONEHOP_OK;
}

static onehop_status check_rmsnorm_buffers(const oh_call *call)
{
    enum { OUTPUT, RESIDUAL_OUT, OUTPUT_FP8, INPUT, RESIDUAL_IN, WEIGHT, SCALE, BUFFERS };
    const onehop_rmsnorm *norm = call->rmsnorm;
    const size_t row_bytes = norm->hidden_size * oh_dtype_bytes(norm->dtype);
    const buffer buffers[BUFFERS] = {
        {"output", norm->output, norm->rows * row_bytes},
        {"residual_out", norm->residual_out, norm->rows * row_bytes},
        {"output_fp8", norm->output_fp8, norm->rows * norm->hidden_size},
        source_of(call, "input"),
        {"residual_in", norm->residual_in, norm->rows * row_bytes},
        {"weight", norm->weight, row_bytes},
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
            bool may_be_same =
                written != OUTPUT_FP8 && (other == RESIDUAL_IN || (other == INPUT && !norm->parts));
            if (!may_be_same || buffers[written].start != buffers[other].start)
                OH_TRY(check_apart(buffers[written], buffers[other]));
        }
    }
    return ONEHOP_OK;
}

onehop_status onehop_all_reduce_rmsnorm(const onehop_rmsnorm *rmsnorm, onehop_comm *comm,
                                        void *stream)
{
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;
    oh_call call = {.stream = stream};

    CHECK(comm, &call, oh_sized_read(OH_SIZED_RMSNORM, &norm, rmsnorm));
    CHECK(comm, &call, take_rmsnorm(comm, &norm, &call));
    OH_TRY(oh_choose(comm, &call));
    if (norm.rows)
        CHECK(comm, &call, check_rmsnorm_buffers(&call));
    return oh_submit(comm, &call);
}

onehop_status onehop_explain(onehop_comm *comm, onehop_collective collective, size_t count,
                             onehop_dtype dtype, onehop_op op, onehop_plan *plan)
{
    if ((unsigned)collective >= OH_COLLECTIVES)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown collective %d", (int)collective);
    const oh_collective kind = (oh_collective)collective;
    const oh_call call = {.shape =
                              SHAPE(kind, count, dtype, .op = oh_reduces(kind) ? op : ONEHOP_SUM)};
    onehop_plan ours = ONEHOP_PLAN_INIT;

    OH_TRY(oh_sized_check(OH_SIZED_PLAN, plan));
    OH_TRY(check_call(comm, &call));
    ours.path = oh_route(&comm->world.routes, &call.shape);
    ours.reason = oh_reason(&comm->world.routes, &call.shape, ours.path);
    if (oh_is_ours(ours.path) && comm->transport->grid)
        comm->transport->grid(comm->state, &call.shape, &ours);
    oh_sized_copy(OH_SIZED_PLAN, plan, &ours);
    return ONEHOP_OK;
}
