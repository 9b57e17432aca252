/* A sample is one replay of a graph. On each rank's stream:
 *
 *     fill the inputs, gate, line up, event, the graph, event, line up, check the outputs
 *
 * The gate opens once all of that is enqueued, and lining up waits for every rank's gate, so the
 * hosts' pace is not between the events. Nothing in a sample copies, allocates or loads, any of
 * which could wait for the kernel of a rank that shares the GPU. */
#include "bench/replay.h"

#include "bench/patience.h"
#include "tools/capture.h"

#define THREADS 128
#define BYTES_PER_BLOCK (THREADS * 16 * 16)
#define MOST_BLOCKS 1024

/* Launching one of NCCL's graphs can block the host. The gate then opens by itself. */
#define NCCL_GATE_MS 200

/* NCCL reduces in an order of its own, so it gets inputs for which the order does not matter. */
static bench_workload view_of(const bench_gpu *self, const bench_workload *work,
                              bench_contender contender)
{
    if (!bench_is_nccl(contender))
        return *work;
    return bench_exact_view(work, contender == BENCH_NCCL_WINDOWS ? self->window : work->buffers);
}

static onehop_status enqueue_call(bench_rank *rank, const bench_workload *work,
                                  bench_contender contender, int call)
{
    bench_gpu *self = rank->state;
    bool dependent = contender == BENCH_EMPTY_DEPENDENT;

    if (contender == BENCH_ONEHOP)
        return bench_call(work, call, rank->comm, self->stream);
    if (contender == BENCH_TWO_SHOT)
        return bench_call(work, call, rank->two_shot, self->stream);
    if (bench_is_nccl(contender))
        return bench_nccl_call(self->nccl, contender, work, call, self->stream);
    if (bench_has_result(contender))
        return bench_baselines_launch(
            self->baselines, contender == BENCH_PULL ? BENCH_BASELINE_PULL : BENCH_BASELINE_FLAGS,
            bench_buffer(&work->inputs[0], call), bench_buffer(&work->outputs[0], call),
            work->row->elements, self->stream);
    return bench_launch(self->kernels[dependent ? EMPTY_DEPENDENT : EMPTY],
                        (bench_grid){1, 1, 32, dependent}, NULL, self->stream);
}

static onehop_status capture(bench_rank *rank, const bench_workload *work,
                             bench_contender contender)
{
    bench_gpu *self = rank->state;
    onehop_status status = ONEHOP_OK;

    OH_TRY(oh_capture_start(self->stream));
    for (int call = 0; call < work->calls && !status; call++)
        status = enqueue_call(rank, work, contender, call);
    return oh_capture_end(self->stream, status, &self->graphs[contender]);
}

static onehop_status capture_own(bench_rank *rank, const bench_workload *work, unsigned *contenders)
{
    bench_gpu *self = rank->state;

    *contenders = 1U << BENCH_ONEHOP;
    if (rank->two_shot && bench_kind(work->row) == OH_ALL_REDUCE)
        *contenders |= 1U << BENCH_TWO_SHOT;
    if (self->baselines) {
        *contenders |= 1U << BENCH_EMPTY | self->has_dependent_launch << BENCH_EMPTY_DEPENDENT;
        if (bench_has_baselines(work->row))
            *contenders |= 1U << BENCH_PULL | 1U << BENCH_FLAGS;
    }
    for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++)
        if (*contenders >> contender & 1)
            OH_TRY(capture(rank, work, contender));
    return ONEHOP_OK;
}

/* NCCL connects and loads kernels at a first call, which is therefore made outside the graph. */
static onehop_status capture_nccl(bench_rank *rank, const bench_workload *work,
                                  bench_contender contender)
{
    bench_gpu *self = rank->state;
    bench_workload view = view_of(self, work, contender);

    OH_TRY(enqueue_call(rank, &view, contender, 0));
    OH_TRY(bench_nccl_wait(self->nccl, self->stream));
    return capture(rank, &view, contender);
}

onehop_status bench_prepare_graphs(bench_rank *rank, const bench_workload *work,
                                   unsigned *contenders)
{
    const oh_world *world = &rank->comm->world;
    bench_gpu *self = rank->state;

    OH_TRY(oh_agree(world, capture_own(rank, work, contenders)));
    if (!self->nccl || work->row->shape.hidden_size)
        return ONEHOP_OK;
    OH_TRY(bench_nccl_start_row(self->nccl, work->calls * work->inputs[0].stride, &self->window));
    for (bench_contender setting = BENCH_NCCL; bench_is_nccl(setting); setting++) {
        if (!bench_nccl_runs(self->nccl, setting))
            continue;
        OH_TRY(oh_agree(world, bench_fail_all(world, capture_nccl(rank, work, setting))));
        *contenders |= 1U << setting;
    }
    return ONEHOP_OK;
}

/* Fills or checks the buffers of every call. */
static onehop_status sweep(const bench_gpu *self, int kernel, const bench_workload *work,
                           const bench_tensor *tensors)
{
    CUdeviceptr wrong = self->mailbox_address + offsetof(bench_mailbox, wrong);

    for (int i = 0; i < work->tensors; i++) {
        bench_tensor tensor = tensors[i];
        size_t blocks = (tensor.bytes + BYTES_PER_BLOCK - 1) / BYTES_PER_BLOCK;
        bench_grid grid = {blocks < MOST_BLOCKS ? blocks : MOST_BLOCKS, work->calls, THREADS,
                           false};
        OH_TRY(
            bench_launch(self->kernels[kernel], grid, (void *[]){&tensor, &wrong}, self->stream));
    }
    return ONEHOP_OK;
}

static onehop_status enqueue_gate(const bench_rank *rank, bench_contender contender,
                                  uint32_t ticket)
{
    const bench_gpu *self = rank->state;
    CUdeviceptr mailbox = self->mailbox_address;
    CUdeviceptr gate = mailbox + offsetof(bench_mailbox, gate);
    bench_patience patience =
        bench_is_nccl(contender)
            ? bench_make_patience(NCCL_GATE_MS, mailbox + offsetof(bench_mailbox, opened_early))
            : bench_make_patience(rank->comm->world.settings.timeout_ms,
                                  mailbox + offsetof(bench_mailbox, expired));

    self->mailbox->opened_early = 0;
    return bench_launch(self->kernels[GATE], (bench_grid){1, 1, 1, false},
                        (void *[]){&gate, &ticket, &patience}, self->stream);
}

static onehop_status enqueue_replay(bench_rank *rank, const bench_workload *work,
                                    bench_contender contender, uint32_t ticket)
{
    bench_gpu *self = rank->state;

    if (bench_has_result(contender))
        OH_TRY(sweep(self, FILL, work, work->inputs));
    OH_TRY(enqueue_gate(rank, contender, ticket));
    OH_TRY(bench_line_up(rank->comm, self->stream));
    OH_TRY(OH_CU(EventRecord, self->start, self->stream));
    OH_TRY(OH_CU(GraphLaunch, self->graphs[contender], self->stream));
    OH_TRY(OH_CU(EventRecord, self->stop, self->stream));
    OH_TRY(bench_line_up(rank->comm, self->stream));
    return bench_has_result(contender) ? sweep(self, CHECK, work, work->outputs) : ONEHOP_OK;
}

static onehop_status replay(bench_rank *rank, const bench_workload *work, bench_contender contender,
                            uint64_t *wrong)
{
    bench_gpu *self = rank->state;
    uint32_t ticket = self->mailbox->gate + 1;

    self->mailbox->wrong = 0;
    onehop_status status = enqueue_replay(rank, work, contender, ticket);
    self->mailbox->gate = ticket;
    OH_TRY(status);
    if (bench_is_nccl(contender))
        OH_TRY(bench_nccl_wait(self->nccl, self->stream));
    OH_TRY(OH_CU(StreamSynchronize, self->stream));

    OH_TRY(onehop_comm_status(rank->comm));
    if (rank->two_shot)
        OH_TRY(onehop_comm_status(rank->two_shot));
    if (self->baselines)
        OH_TRY(bench_baselines_status(self->baselines));
    if (self->mailbox->expired)
        return oh_fail(ONEHOP_ERR_TIMEOUT, "a replay could not be enqueued within the timeout");
    *wrong = self->mailbox->wrong;
    return ONEHOP_OK;
}

onehop_status bench_time_replay(bench_rank *rank, bench_workload *work, bench_contender contender,
                                float *microseconds_per_call, uint64_t *wrong)
{
    bench_gpu *self = rank->state;
    float milliseconds;

    if (bench_has_result(contender))
        bench_advance(work);
    bench_workload view = view_of(self, work, contender);
    OH_TRY(replay(rank, &view, contender, wrong));
    OH_TRY(OH_CU(EventElapsedTime, &milliseconds, self->start, self->stop));
    *microseconds_per_call = milliseconds * 1e3F / (float)work->calls;
    return ONEHOP_OK;
}

onehop_status bench_cross_check(bench_rank *rank, bench_workload *work, uint64_t *wrong)
{
    bench_workload view = view_of(rank->state, work, BENCH_NCCL);

    /* NCCL's results are still in the outputs, so the other pattern goes over them first. */
    OH_TRY(sweep(rank->state, FILL, work, work->outputs));
    return replay(rank, &view, BENCH_ONEHOP, wrong);
}
