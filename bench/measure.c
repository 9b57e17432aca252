#include "bench/measure.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/result_file.h"
#include "bench/sampling.h"
#include "bench/tune.h"
#include "driver/nccl.h"

static int count_rows(const bench_options *options, int world_size)
{
    bench_row rows[BENCH_MAX_SIZES];
    int count = 0;

    for (int i = 0; i < options->collective_count; i++)
        count += bench_make_rows(options, options->collectives[i], world_size, rows);
    return count;
}

/* The benchmark's own communicator never falls back, so it cannot be asked. */
static onehop_status foresee_routes(bench_run *self)
{
    const oh_world *world = self->world;
    oh_routes *routes = &self->report.routes;
    int nccl = self->report.machine.nccl.version ?: OH_NCCL_FIRST_WITH_FP8;

    self->report.has_limits = self->device != &bench_device_cpu && !self->rank.options->tuning_file;
    if (!self->report.has_limits)
        return ONEHOP_OK;
    routes->has_kernels = true;
    routes->fallback = ONEHOP_PATH_NCCL;
    routes->keeps_fp8 = !oh_nccl_reduces_fp8(nccl, world->machine.architecture);
    return oh_routes_find_limits(routes, &world->settings, &world->machine);
}

/* What only rank 0 needs, and what would fail it at the end. */
static onehop_status prepare_report(bench_run *self)
{
    const char *csv_file = self->rank.options->csv_file;

    OH_TRY(foresee_routes(self));
    return csv_file ? bench_check_writable(csv_file) : ONEHOP_OK;
}

static onehop_status start(bench_run *self)
{
    const bench_options *options = self->rank.options;
    const oh_world *world = self->world;
    bench_report *report = &self->report;
    bench_seat seat = {0};

    OH_TRY(self->device->open(&self->rank, &report->machine));
    OH_TRY(oh_agree(world, world->rank == 0 ? prepare_report(self) : ONEHOP_OK));
    if (options->tuning_file)
        OH_TRY(bench_tune_start(&self->rank, &report->machine));
    oh_host_name(seat.host);
    memcpy(seat.uuid, report->machine.uuid, sizeof seat.uuid);
    OH_TRY(oh_team_all_gather(world->team, &seat, report->seats, sizeof seat));
    report->timed = !oh_is_simulated(report->machine.name);
    if (world->rank == 0 && self->format->start) {
        self->format->start(report);
        fflush(stdout);
    }
    bench_progress_start(&self->progress, count_rows(options, world->world_size));
    return ONEHOP_OK;
}

/* Files are written only after a run that was right. The figures are printed even if that fails. */
static onehop_status finish(bench_run *self)
{
    const bench_options *options = self->rank.options;
    bench_report *report = &self->report;
    onehop_status saved = ONEHOP_OK;

    if (report->right && options->tuning_file)
        saved = bench_tune_finish(report, &self->world->machine);
    OH_TRY(self->format->finish(report));
    if (fflush(stdout) || ferror(stdout))
        return oh_fail(ONEHOP_ERR_SYSTEM, "the report could not be written: %m");
    return report->right && options->csv_file ? bench_write_csv(report) : saved;
}

static onehop_status measure_all(bench_run *self)
{
    const bench_options *options = self->rank.options;

    OH_TRY(start(self));
    for (int i = 0; i < options->collective_count; i++)
        OH_TRY(bench_measure_collective(self, options->collectives[i]));
    /* No rank exits before the report is out, since a launcher may then end the others. */
    return oh_agree(self->world, self->world->rank == 0 ? finish(self) : ONEHOP_OK);
}

onehop_status bench_measure(const bench_options *options, const bench_device *device,
                            onehop_comm *comm, bool *right)
{
    bench_run self = {
        .rank = {.options = options, .comm = comm},
        .world = &comm->world,
        .device = device,
        .format = options->json           ? &bench_format_json
                  : options->single_calls ? &bench_format_single_calls
                                          : &bench_format_table,
        .report = {.options = options,
                   .device = device,
                   .world_size = comm->world.world_size,
                   .right = true},
        .times = calloc((size_t)BENCH_CONTENDERS * options->samples, sizeof(float)),
    };
    char message[OH_MESSAGE_BYTES];

    if (!self.times)
        return bench_fail_all(self.world, oh_fail(ONEHOP_ERR_SYSTEM, "no memory for the samples"));
    onehop_status status = measure_all(&self);
    snprintf(message, sizeof message, "%s", onehop_last_error());
    onehop_comm_destroy(self.rank.two_shot);
    device->close(&self.rank);
    free(self.times);
    *right = self.report.right;
    return status ? oh_fail(status, "%s", message) : ONEHOP_OK;
}
