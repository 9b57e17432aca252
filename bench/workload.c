#include "bench/workload.h"

#include <sys/param.h>

#define ALIGNMENT 256

/* RMSNorm's output depends on the order of a sum of squares in fp32. */
#define RMSNORM_TOLERANCE_16 1
#define RMSNORM_TOLERANCE_32 32

static size_t aligned(size_t bytes)
{
    return roundup(bytes, ALIGNMENT);
}

static int tensor_count(const bench_row *row)
{
    return row->shape.hidden_size ? 2 : 1;
}

/* The smaller of the input and the output. */
static size_t part_bytes(const bench_row *row, int world_size)
{
    return oh_is_sharded(bench_kind(row)) ? row->bytes / world_size : row->bytes;
}

size_t bench_call_bytes(const bench_row *row, int world_size, bool in_place)
{
    size_t apart = in_place ? 0 : aligned(part_bytes(row, world_size));

    return tensor_count(row) * (aligned(row->bytes) + apart);
}

size_t bench_buffers_offset(const bench_patterns *patterns)
{
    return aligned(patterns->bytes);
}

void bench_lay_out(bench_workload *work, const bench_patterns *patterns, int rank, int world_size,
                   unsigned char *memory)
{
    const bench_row *row = work->row;
    bool gathers = bench_kind(row) == OH_ALL_GATHER;
    size_t part = part_bytes(row, world_size);
    size_t part_offset = part < row->bytes ? rank * part : 0;
    bench_tensor whole = {
        .data = memory + bench_buffers_offset(patterns),
        .stride = bench_call_bytes(row, world_size, work->in_place),
        .bytes = row->bytes,
        .period = patterns->period,
        .step = patterns->step,
        .element_bytes = oh_dtype_bytes(row->shape.dtype),
    };

    work->buffers = whole.data;
    work->tensors = tensor_count(row);
    for (int i = 0; i < work->tensors; i++) {
        bench_tensor shard = whole;
        shard.data += work->in_place ? part_offset : aligned(row->bytes);
        shard.bytes = part;
        shard.phase = part_offset;
        work->inputs[i] = gathers ? shard : whole;
        work->outputs[i] = gathers ? whole : shard;
        work->inputs[i].pattern = memory + (i ? BENCH_RESIDUAL_IN : BENCH_INPUT) * whole.period;
        work->outputs[i].pattern = memory + (i ? BENCH_RESIDUAL_OUT : BENCH_OUTPUT) * whole.period;
        whole.data += whole.stride / work->tensors;
    }
    if (row->shape.hidden_size) {
        work->weight = memory + BENCH_WEIGHT * whole.period;
        work->outputs[0].tolerance =
            whole.element_bytes == 2 ? RMSNORM_TOLERANCE_16 : RMSNORM_TOLERANCE_32;
    }
}

void bench_advance(bench_workload *work)
{
    uint64_t step = work->inputs[0].step;
    uint64_t period = work->inputs[0].period;
    uint64_t distance = work->calls * step % period ? work->calls * step : step;

    for (int i = 0; i < work->tensors; i++) {
        work->inputs[i].phase = (work->inputs[i].phase + distance) % period;
        work->outputs[i].phase = (work->outputs[i].phase + distance) % period;
    }
}

bench_workload bench_exact_view(const bench_workload *work, unsigned char *buffers)
{
    bench_workload view = *work;
    bench_tensor *input = &view.inputs[0];
    bench_tensor *output = &view.outputs[0];

    view.buffers = buffers;
    input->data = buffers + (input->data - work->buffers);
    output->data = buffers + (output->data - work->buffers);
    input->pattern += (BENCH_EXACT_INPUT - BENCH_INPUT) * input->period;
    output->pattern += (BENCH_EXACT_OUTPUT - BENCH_OUTPUT) * output->period;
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

onehop_status bench_call(const bench_workload *work, int call, onehop_comm *comm, void *stream)
{
    const oh_shape *shape = &work->row->shape;
    const void *send = bench_buffer(&work->inputs[0], call);
    void *recv = bench_buffer(&work->outputs[0], call);

    switch (shape->hidden_size ? BENCH_RMSNORM : shape->collective) {
    case OH_ALL_REDUCE:
        return onehop_all_reduce(send, recv, shape->count, shape->dtype, shape->op, comm, stream);
    case OH_ALL_GATHER:
        return onehop_all_gather(send, recv, shape->count, shape->dtype, comm, stream);
    case OH_REDUCE_SCATTER:
        return onehop_reduce_scatter(send, recv, shape->count, shape->dtype, shape->op, comm,
                                     stream);
    default:
        return call_rmsnorm(work, call, comm, stream);
    }
}
