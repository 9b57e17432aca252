#include "bench/sampling.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static float *times_of(const bench_run *self, bench_contender contender)
{
    return self->times + (size_t)contender * self->rank.options->samples;
}

/* Contenders take turns, so that a drift in the machine's speed falls on all alike. */
static onehop_status take_samples(bench_run *self, bench_workload *work, unsigned contenders)
{
    const bench_options *options = self->rank.options;
    int replays = options->warmups + options->samples;

    memset(self->faults, 0, sizeof self->faults);
    for (int replay = 0; replay < replays; replay++) {
        int sample = MAX(0, replay - options->warmups);
        for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++) {
            uint64_t wrong = 0;
            if (!(contenders >> contender & 1))
                continue;
            OH_TRY(self->device->sample(&self->rank, work, contender,
                                        &times_of(self, contender)[sample], &wrong));
            bool counts = !bench_is_nccl(contender) || self->report.machine.nccl.checked;
            if (counts && !self->faults[contender].place)
                self->faults[contender] = (bench_fault){wrong, replay};
        }
        if (self->world->rank == 0)
            bench_progress_show(&self->progress, work->row, replay + 1, replays);
    }
    return ONEHOP_OK;
}

/* Turns this rank's times into those of the slowest rank in each sample. */
static onehop_status take_slowest(bench_run *self, float *times)
{
    for (int left = self->rank.options->samples; left > 0; left -= BENCH_TIMES_AT_ONCE) {
        int count = MIN(left, BENCH_TIMES_AT_ONCE);
        OH_TRY(oh_team_all_gather(self->world->team, times, self->gathered, count * sizeof *times));
        for (int i = 0; i < count * self->world->world_size; i++)
            times[i % count] = fmaxf(times[i % count], self->gathered[i]);
        times += count;
    }
    return ONEHOP_OK;
}

static void complain(const bench_row *row, const char *culprit, int rank, const bench_fault *found)
{
    fprintf(stderr,
            "onehop-bench: wrong result: %s of %zu elements by %s, on rank %d, at element %llu of "
            "call %d in replay %d\n",
            oh_shape_name(&row->shape), row->elements, culprit, rank,
            (unsigned long long)(found->place % (UINT64_C(1) << BENCH_PLACE_SHIFT)),
            (int)(found->place >> BENCH_PLACE_SHIFT) - 1, (int)found->replay);
}

static onehop_status count_wrong_ranks(bench_run *self, const bench_row *row, const char *culprit,
                                       const bench_fault *mine, int *wrong_ranks)
{
    bench_fault all[ONEHOP_MAX_RANKS];

    OH_TRY(oh_team_all_gather(self->world->team, mine, all, sizeof *mine));
    for (int rank = 0; rank < self->world->world_size; rank++) {
        if (!all[rank].place)
            continue;
        self->report.right = false;
        if ((*wrong_ranks)++ == 0 && self->world->rank == 0)
            complain(row, culprit, rank, &all[rank]);
    }
    return ONEHOP_OK;
}

static onehop_status collect(bench_run *self, bench_contender contender, bench_outcome *outcome)
{
    bench_result *result = &outcome->results[contender];
    char culprit[64];

    OH_TRY(take_slowest(self, times_of(self, contender)));
    result->ran = true;
    result->us = bench_summarise(times_of(self, contender), self->rank.options->samples);
    snprintf(culprit, sizeof culprit, "%s%s", bench_is_nccl(contender) ? "NCCL with " : "",
             bench_contender_name(contender));
    return count_wrong_ranks(self, &outcome->row, culprit, &self->faults[contender],
                             &result->wrong_ranks);
}

/* Each is held to the same expected bits, so the two agree if neither is wrong. */
static onehop_status cross_check(bench_run *self, bench_workload *work, bench_outcome *outcome)
{
    bench_result *ours = &outcome->results[BENCH_ONEHOP];
    bench_fault mine = {0};
    int wrong_ranks = 0;

    OH_TRY(bench_fail_all(self->world, self->device->cross_check(&self->rank, work, &mine.place)));
    OH_TRY(count_wrong_ranks(self, &outcome->row, "onehop on NCCL's inputs", &mine, &wrong_ranks));
    ours->wrong_ranks = MAX(ours->wrong_ranks, wrong_ranks);
    outcome->cross_checked = true;
    outcome->agrees = !wrong_ranks && bench_nccl_was_right(outcome);
    return ONEHOP_OK;
}

static onehop_status measure_workload(bench_run *self, bench_workload *work)
{
    onehop_comm *comm = self->rank.comm;
    bench_outcome *outcome = &self->report.outcomes[self->report.count++];
    unsigned contenders = 0;

    outcome->row = *work->row;
    OH_TRY(self->device->prepare(&self->rank, work, &contenders));
    onehop_status status = take_samples(self, work, contenders);
    bench_progress_end_row(&self->progress);
    OH_TRY(bench_fail_all(self->world, status));
    for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++)
        if (contenders >> contender & 1)
            OH_TRY(collect(self, contender, outcome));
    if (outcome->results[BENCH_NCCL].ran && self->report.machine.nccl.checked)
        OH_TRY(cross_check(self, work, outcome));
    comm->transport->path(comm->state, &work->row->shape, outcome->path);
    if (self->world->rank == 0 && self->format->row) {
        self->format->row(&self->report, outcome);
        fflush(stdout);
    }
    return ONEHOP_OK;
}

static onehop_status measure_row(bench_run *self, const bench_row *row,
                                 const bench_patterns *patterns)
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

onehop_status bench_measure_collective(bench_run *self, oh_collective collective)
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
