#include "bench/measure.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/backend.h"
#include "base/error.h"
#include "bench/report.h"

/* What a rank saw of one contender in one row. */
typedef struct {
    uint64_t wrong; /* a bench_place */
    int wrong_replay;
    float microseconds[BENCH_MAX_SAMPLES];
} record;

typedef struct {
    bench_rank rank;
    const oh_world *world;
    const bench_device *device;
    bench_report report;
    bool right;
    record mine[BENCH_CONTENDERS];
    record all[ONEHOP_MAX_RANKS];
} run;

/* Contenders take turns, so that a drift in the machine's speed falls on all alike. */
static onehop_status take_samples(run *self, bench_workload *work, unsigned contenders)
{
    const bench_options *options = self->rank.options;

    for (int replay = 0; replay < options->warmups + options->samples; replay++) {
        int sample = replay < options->warmups ? 0 : replay - options->warmups;
        for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++) {
            record *mine = &self->mine[contender];
            uint64_t wrong = 0;
            if (!(contenders >> contender & 1))
                continue;
            OH_TRY(self->device->sample(&self->rank, work, contender, &mine->microseconds[sample],
                                        &wrong));
            if (replay == 0 || !mine->wrong) {
                mine->wrong = wrong;
                mine->wrong_replay = replay;
            }
        }
    }
    return ONEHOP_OK;
}

static int ascending(const void *left, const void *right)
{
    float a = *(const float *)left;
    float b = *(const float *)right;

    return (a > b) - (a < b);
}

static void summarise_times(const run *self, bench_result *result)
{
    int samples = self->rank.options->samples;
    float slowest[BENCH_MAX_SAMPLES] = {0};

    for (int rank = 0; rank < self->world->world_size; rank++)
        for (int sample = 0; sample < samples; sample++)
            if (self->all[rank].microseconds[sample] > slowest[sample])
                slowest[sample] = self->all[rank].microseconds[sample];
    qsort(slowest, samples, sizeof *slowest, ascending);
    result->median_us = (slowest[(samples - 1) / 2] + slowest[samples / 2]) / 2;
    result->least_us = slowest[0];
    result->most_us = slowest[samples - 1];
}

static void complain(const bench_row *row, bench_contender contender, int rank, const record *found)
{
    fprintf(stderr,
            "onehop-bench: wrong result: %s of %zu elements by %s, on rank %d, at element %llu of "
            "call %d in replay %d\n",
            oh_collective_name(row->shape.collective), row->elements,
            bench_contender_name(contender), rank,
            (unsigned long long)(found->wrong % (UINT64_C(1) << BENCH_PLACE_SHIFT)),
            (int)(found->wrong >> BENCH_PLACE_SHIFT) - 1, found->wrong_replay);
}

static onehop_status collect(run *self, bench_contender contender, bench_outcome *outcome)
{
    bench_result *result = &outcome->results[contender];

    OH_TRY(oh_bootstrap_all_gather(self->world->bootstrap, &self->mine[contender], self->all,
                                   sizeof(record)));
    result->ran = true;
    summarise_times(self, result);
    for (int rank = 0; rank < self->world->world_size; rank++) {
        if (!self->all[rank].wrong)
            continue;
        self->right = false;
        if (result->wrong_ranks++ == 0 && self->world->rank == 0)
            complain(outcome->row, contender, rank, &self->all[rank]);
    }
    return ONEHOP_OK;
}

static onehop_status measure_workload(run *self, bench_workload *work)
{
    const oh_world *world = self->world;
    onehop_comm *comm = self->rank.comm;
    bench_outcome outcome = {.row = work->row};
    unsigned contenders = 0;

    OH_TRY(oh_agree(world, self->device->prepare(&self->rank, work, &contenders)));
    onehop_status status = take_samples(self, work, contenders);
    if (status) /* The peers may be waiting in a call, where only this reaches them. */
        return oh_bootstrap_fail(world->bootstrap, status, world->rank, "rank %d: %s", world->rank,
                                 onehop_last_error());
    for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++)
        if (contenders >> contender & 1)
            OH_TRY(collect(self, contender, &outcome));
    comm->backend->path(comm->state, &work->row->shape, outcome.path);
    if (world->rank == 0)
        bench_report_row(&self->report, &outcome);
    return ONEHOP_OK;
}

static onehop_status measure_row(run *self, const bench_row *row, const bench_patterns *patterns)
{
    const bench_options *options = self->rank.options;
    const oh_world *world = self->world;
    size_t call_bytes = bench_call_bytes(row, world->world_size, options->in_place);
    bench_workload work = {.row = row,
                           .in_place = options->in_place,
                           .calls = self->device->batch_calls(options, call_bytes)};
    size_t bytes = bench_buffers_offset(patterns) + work.calls * call_bytes;
    unsigned char *memory = NULL;

    onehop_status status =
        oh_agree(world, self->device->allocate(&self->rank, patterns, bytes, &memory));
    if (!status) {
        bench_lay_out(&work, patterns, world->rank, world->world_size, memory);
        status = measure_workload(self, &work);
    }
    self->device->release(&self->rank, memory);
    return status;
}

static onehop_status measure_collective(run *self, oh_collective collective)
{
    const oh_world *world = self->world;
    bench_row rows[BENCH_MAX_SIZES];
    int count = bench_make_rows(self->rank.options, collective, world->world_size, rows);
    bench_patterns patterns = {0};

    onehop_status status = oh_agree(
        world, bench_make_patterns(&rows[0].shape, world->rank, world->world_size, &patterns));
    for (int i = 0; i < count && !status; i++)
        status = measure_row(self, &rows[i], &patterns);
    free(patterns.data);
    return status;
}

static onehop_status measure_all(run *self)
{
    const bench_options *options = self->rank.options;
    bool reports = self->world->rank == 0;
    bench_machine machine = {0};

    OH_TRY(self->device->open(&self->rank, &machine));
    if (reports)
        bench_report_start(&self->report, &self->rank, self->device, &machine);
    for (int i = 0; i < options->collective_count; i++)
        OH_TRY(measure_collective(self, options->collectives[i]));
    /* No rank exits before the report is out, since a launcher may then end the others. */
    return oh_agree(self->world,
                    reports ? bench_report_finish(&self->report, self->right) : ONEHOP_OK);
}

onehop_status bench_measure(const bench_options *options, const bench_device *device,
                            onehop_comm *comm, bool *right)
{
    run self = {
        .rank = {options, comm, NULL}, .world = &comm->world, .device = device, .right = true};
    char message[OH_MESSAGE_BYTES];

    onehop_status status = measure_all(&self);
    snprintf(message, sizeof message, "%s", onehop_last_error());
    device->close(&self.rank);
    bench_report_free(&self.report);
    *right = self.right;
    return status ? oh_fail(status, "%s", message) : ONEHOP_OK;
}
