#include "bench/run/workload.h"

#include <sys/param.h>

#define ALIGNMENT 256

/* RMSNorm's output depends on the order of a sum of squares in fp32. */
#define RMSNORM_TOLERANCE_16 1
#define RMSNORM_TOLERANCE_32 32

static size_t aligned(size_t bytes)
{
    return roundup(bytes, ALIGNMENT);
}

typedef struct {
    size_t start, bytes;
} extent;

/* What a rank holds of a tensor: all of it, or its shard. */
static extent extent_of(const bench_row *row, int tensor, int rank, bool is_input)
{
    const oh_traits *traits = oh_traits_of(row->what->collective);
    const bool gathers = traits->receiving == OH_CONCATENATES;
    const size_t unit = row->unit_bytes[tensor];
    const size_t start = bench_shard_start(row, rank) * unit;

    if (is_input && row->what->has_parts)
        return (extent){0, row->shape.parts * row->elements * sizeof(float)};
    if (is_input ? gathers && !traits->scatters : traits->scatters && !gathers)
        return (extent){start, bench_shard_start(row, rank + 1) * unit - start};
    return (extent){0, row->units * unit};
}

/* Every rank leaves room for the largest shard, since NCCL's windows must be laid out alike. */
static size_t room_for(const bench_row *row, int tensor, bool is_input)
{
    return aligned(extent_of(row, tensor, row->world_size - 1, is_input).bytes);
}

static size_t room_for_both(const bench_row *row, int tensor, bool in_place)
{
    const size_t input = room_for(row, tensor, true);
    const size_t output = room_for(row, tensor, false);

    return in_place ? MAX(input, output) : input + output;
}

size_t bench_call_bytes(const bench_row *row, bool in_place)
{
    size_t bytes = room_for_both(row, 0, in_place);

    for (int i = 1; i < row->what->tensors; i++)
        bytes += room_for_both(row, i, in_place);
    return bytes;
}

size_t bench_buffers_offset(const bench_patterns *patterns)
{
    return aligned(patterns->bytes);
}

/* A tensor's place in the patterns, as far as its extent decides that. */
static bench_tensor window(const bench_patterns *patterns, onehop_dtype dtype, extent held)
{
    const size_t bytes = oh_dtype_bytes(dtype);

    return (bench_tensor){.bytes = held.bytes,
                          .period = patterns->period * bytes,
                          .phase = held.start,
                          .step = patterns->step * bytes,
                          .jump = BENCH_JUMP_STEPS * patterns->step * bytes,
                          .element_bytes = bytes};
}

/* Makes the data differ by sender, by part and by tensor, where it would not otherwise. */
static void tell_apart(const bench_row *row, int tensor, int rank, bench_tensor *input,
                       bench_tensor *output)
{
    const oh_traits *traits = oh_traits_of(row->what->collective);

    if (row->what->has_parts) {
        input->part_bytes = input->bytes / row->shape.parts;
    } else if (traits->receiving == OH_TAKES_ROOTS) {
        input->phase += rank * input->jump;
        output->roots = row->world_size;
    } else if (traits->receiving == OH_CONCATENATES && traits->scatters) {
        input->phase += rank * input->jump;
        output->part_bytes = output->bytes / row->world_size;
        output->phase += rank * output->part_bytes;
    } else {
        input->phase += row->what->normalises ? 0 : tensor * input->jump;
        output->phase += row->what->normalises ? 0 : tensor * output->jump;
    }
}

void bench_lay_out(bench_workload *work, const bench_patterns *patterns, int rank,
                   unsigned char *memory)
{
    const bench_row *row = work->row;
    unsigned char *data = work->buffers = memory + bench_buffers_offset(patterns);

    work->tensors = row->what->tensors;
    for (int i = 0; i < work->tensors; i++) {
        const bool is_residual = i && row->what->normalises;
        const extent sent = extent_of(row, i, rank, true);
        const extent received = extent_of(row, i, rank, false);
        bench_tensor *input = &work->inputs[i];
        bench_tensor *output = &work->outputs[i];

        *input = window(patterns, row->what->has_parts ? ONEHOP_F32 : row->dtype, sent);
        *output = window(patterns, row->dtype, received);
        tell_apart(row, i, rank, input, output);
        input->pattern =
            memory + (is_residual ? BENCH_RESIDUAL_IN : BENCH_INPUT) * patterns->stride;
        output->pattern =
            memory + (is_residual ? BENCH_RESIDUAL_OUT : BENCH_OUTPUT) * patterns->stride;
        input->data = data + (work->in_place ? sent.start : 0);
        output->data = data + (work->in_place ? received.start : room_for(row, i, true));
        input->stride = output->stride = bench_call_bytes(row, work->in_place);
        data += room_for_both(row, i, work->in_place);
    }
    /* Several tensors are counted in rows, and one in elements. */
    for (int peer = 0; peer < row->world_size; peer++)
        work->counts[peer] = (bench_shard_start(row, peer + 1) - bench_shard_start(row, peer)) *
                             (work->tensors > 1 ? 1 : row->elements / row->units);
    if (row->what->normalises) {
        work->weight = memory + BENCH_WEIGHT * patterns->stride;
        work->outputs[0].tolerance =
            row->dtype == ONEHOP_F32 ? RMSNORM_TOLERANCE_32 : RMSNORM_TOLERANCE_16;
    }
}

static void advance(bench_tensor *tensor, int calls)
{
    const uint64_t distance = calls * tensor->step % tensor->period ?: tensor->step;

    tensor->phase = (tensor->phase + distance) % tensor->period;
}

void bench_advance(bench_workload *work)
{
    for (int i = 0; i < work->tensors; i++) {
        advance(&work->inputs[i], work->calls);
        advance(&work->outputs[i], work->calls);
    }
}

bench_workload bench_exact_view(const bench_workload *work, unsigned char *buffers)
{
    bench_workload view = *work;

    view.buffers = buffers;
    for (int i = 0; i < work->tensors; i++) {
        bench_tensor *input = &view.inputs[i];
        bench_tensor *output = &view.outputs[i];

        input->data = buffers + (input->data - work->buffers);
        output->data = buffers + (output->data - work->buffers);
        input->pattern += (BENCH_EXACT_INPUT - BENCH_INPUT) * input->period;
        output->pattern += (BENCH_EXACT_OUTPUT - BENCH_OUTPUT) * output->period;
    }
    return view;
}

static onehop_status call_rmsnorm(const bench_workload *work, int call, onehop_comm *comm,
                                  void *stream)
{
    const oh_shape *shape = &work->row->shape;
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;

    norm.rows = shape->count;
    norm.hidden_size = shape->hidden_size;
    norm.dtype = shape->dtype;
    norm.input = bench_buffer(&work->inputs[0], call);
    norm.output = bench_buffer(&work->outputs[0], call);
    norm.residual_in = bench_buffer(&work->inputs[1], call);
    norm.residual_out = bench_buffer(&work->outputs[1], call);
    norm.weight = work->weight;
    norm.epsilon = BENCH_EPSILON;
    return onehop_all_reduce_rmsnorm(&norm, comm, stream);
}

static onehop_status call_gather_many(const bench_workload *work, int call, onehop_comm *comm,
                                      void *stream)
{
    const void *send[BENCH_MAX_TENSORS];
    void *recv[BENCH_MAX_TENSORS];

    for (int i = 0; i < work->tensors; i++) {
        send[i] = bench_buffer(&work->inputs[i], call);
        recv[i] = bench_buffer(&work->outputs[i], call);
    }
    return onehop_all_gather_many(send, recv, work->row->unit_bytes, work->tensors, work->counts,
                                  comm, stream);
}

onehop_status bench_call(const bench_workload *work, int call, onehop_comm *comm, void *stream)
{
    const oh_shape *shape = &work->row->shape;
    const void *send = bench_buffer(&work->inputs[0], call);
    void *recv = bench_buffer(&work->outputs[0], call);

    switch ((onehop_collective)shape->collective) {
    case ONEHOP_ALL_REDUCE:
        if (shape->hidden_size)
            return call_rmsnorm(work, call, comm, stream);
        if (shape->parts)
            return onehop_all_reduce_partials(send, recv, shape->count, shape->parts,
                                              shape->parts_dtype, shape->dtype, comm, stream);
        return onehop_all_reduce(send, recv, shape->count, shape->dtype, shape->op, comm, stream);
    case ONEHOP_ALL_GATHER:
        return onehop_all_gather(send, recv, shape->count, shape->dtype, comm, stream);
    case ONEHOP_REDUCE_SCATTER:
        return onehop_reduce_scatter(send, recv, shape->count, shape->dtype, shape->op, comm,
                                     stream);
    case ONEHOP_BROADCAST:
        return onehop_broadcast(send, recv, shape->count, shape->dtype, bench_root(work, call),
                                comm, stream);
    case ONEHOP_ALL_TO_ALL:
        return onehop_all_to_all(send, recv, shape->count, shape->dtype, comm, stream);
    case ONEHOP_ALL_GATHER_V:
        if (work->tensors > 1)
            return call_gather_many(work, call, comm, stream);
        return onehop_all_gather_v(send, recv, work->counts, shape->dtype, comm, stream);
    case ONEHOP_REDUCE_SCATTER_V:
        return onehop_reduce_scatter_v(send, recv, work->counts, shape->dtype, shape->op, comm,
                                       stream);
    }
    __builtin_unreachable();
}
