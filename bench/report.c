#include "bench/report.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"

#define COLUMNS "%-24s %7s %11s %11s %10s %10s %10s  %-5s  %s\n"

typedef struct {
    char text[24];
} cell;

const char *bench_contender_name(bench_contender contender)
{
    static const char *const names[] = {"onehop", "pull-between-barriers", "push-with-flags",
                                        "empty-kernel", "empty-kernel-dependent"};
    return names[contender];
}

/* The two bandwidths are nccl-tests', in GB/s. */
static double algorithm_bandwidth(const bench_row *row, const bench_result *result)
{
    return (double)row->bytes / result->median_us / 1e3;
}

static double bus_bandwidth(const bench_row *row, const bench_result *result, int world_size)
{
    oh_collective collective = row->shape.collective;
    double passes = collective == OH_ALL_REDUCE || collective == OH_RMSNORM ? 2 : 1;

    return algorithm_bandwidth(row, result) * passes * (world_size - 1) / world_size;
}

static cell figure(bool known, int decimals, double value)
{
    cell made = {"-"};

    if (known)
        snprintf(made.text, sizeof made.text, "%.*f", decimals, value);
    return made;
}

static void print_heading(const bench_report *report, const bench_machine *machine, bool gpu)
{
    const bench_options *options = report->options;

    printf("onehop %d.%d.%d on %s: %d rank%s, %s\n", ONEHOP_VERSION_MAJOR, ONEHOP_VERSION_MINOR,
           ONEHOP_VERSION_PATCH, machine->name, report->world_size,
           report->world_size == 1 ? "" : "s", machine->placement);
    printf("%s, %s, %s", oh_dtype_name(options->dtype), oh_op_name(options->op),
           options->in_place ? "in place" : "out of place");
    if (options->unit == BENCH_TOKENS)
        printf(", rows of %zu", options->hidden_size);
    printf("; %d %s of %d calls, after %d to warm up\n", options->samples,
           gpu ? "replays of a graph" : "samples", options->repeats, options->warmups);
    puts(report->timed ? "Measured: time per call of the slowest rank, median over the samples."
                       : "Simulated: results are checked, but a simulated time is no time.");
    printf("\n" COLUMNS, "collective", "tokens", "elements", "bytes", "time us", "algbw GB/s",
           "busbw GB/s", "check", "path");
}

static void describe_ratio(const bench_outcome *outcome, bench_contender contender, char *text,
                           size_t size)
{
    double ours = outcome->results[BENCH_ONEHOP].median_us;
    double theirs = outcome->results[contender].median_us;

    if (bench_has_result(contender))
        snprintf(text, size, "%.2f x onehop's time", theirs / ours);
    else
        snprintf(text, size, "onehop: %+.2f us", ours - theirs);
}

static void print_line(const bench_report *report, const bench_outcome *outcome,
                       bench_contender contender)
{
    const bench_row *row = outcome->row;
    const bench_result *result = &outcome->results[contender];
    bool ours = contender == BENCH_ONEHOP;
    bool moves_data = bench_has_result(contender);
    bool rated = report->timed && moves_data;
    char name[32];
    char ratio[64] = "-";

    snprintf(name, sizeof name, "%s%s", ours ? "" : "  ",
             ours ? oh_collective_name(row->shape.collective) : bench_contender_name(contender));
    if (report->timed && !ours)
        describe_ratio(outcome, contender, ratio, sizeof ratio);
    printf(COLUMNS, name, figure(moves_data && row->tokens, 0, (double)row->tokens).text,
           figure(moves_data, 0, (double)row->elements).text,
           figure(moves_data, 0, (double)row->bytes).text,
           figure(report->timed, 2, result->median_us).text,
           figure(rated, 2, algorithm_bandwidth(row, result)).text,
           figure(rated, 2, bus_bandwidth(row, result, report->world_size)).text,
           !moves_data           ? "-"
           : result->wrong_ranks ? "WRONG"
                                 : "ok",
           ours ? outcome->path : ratio);
}

/* Null where there is no such figure. */
static void set_figure(json_t *object, const char *key, bool known, double value)
{
    json_t *number = known ? json_real(value) : NULL;

    json_object_set_new(object, key, number ? number : json_null());
}

static json_t *result_json(const bench_report *report, const bench_outcome *outcome,
                           bench_contender contender)
{
    const bench_result *result = &outcome->results[contender];
    double ours = outcome->results[BENCH_ONEHOP].median_us;
    bool timed = report->timed;
    json_t *object = json_object();

    set_figure(object, "time_us", timed, result->median_us);
    set_figure(object, "min_us", timed, result->least_us);
    set_figure(object, "max_us", timed, result->most_us);
    if (!bench_has_result(contender)) {
        set_figure(object, "onehop_extra_us", timed, ours - result->median_us);
        return object;
    }
    set_figure(object, "algbw_gbps", timed, algorithm_bandwidth(outcome->row, result));
    set_figure(object, "busbw_gbps", timed,
               bus_bandwidth(outcome->row, result, report->world_size));
    if (contender != BENCH_ONEHOP)
        set_figure(object, "time_over_onehop", timed, result->median_us / ours);
    json_object_set_new(object, "correct", json_boolean(!result->wrong_ranks));
    return object;
}

static json_t *row_json(const bench_report *report, const bench_outcome *outcome)
{
    const bench_row *row = outcome->row;
    json_t *object = json_pack(
        "{ss so sI sI ss}", "collective", oh_collective_name(row->shape.collective), "tokens",
        row->tokens ? json_integer((json_int_t)row->tokens) : json_null(), "elements",
        (json_int_t)row->elements, "bytes", (json_int_t)row->bytes, "path", outcome->path);

    json_object_update_new(object, result_json(report, outcome, BENCH_ONEHOP));
    if (report->options->baselines) {
        json_t *others = json_object();
        for (bench_contender other = BENCH_ONEHOP + 1; other < BENCH_CONTENDERS; other++)
            if (outcome->results[other].ran)
                json_object_set_new(others, bench_contender_name(other),
                                    result_json(report, outcome, other));
        json_object_set_new(object, "baselines", others);
    }
    return object;
}

void bench_report_start(bench_report *report, const bench_rank *self, const bench_device *device,
                        const bench_machine *machine)
{
    const bench_options *options = self->options;

    *report = (bench_report){options, self->comm->world.world_size,
                             !strcasestr(machine->name, "simulated"), NULL};
    if (!options->json) {
        print_heading(report, machine, device != &bench_device_cpu);
        fflush(stdout);
        return;
    }
    report->document = json_pack(
        "{si ss ss ss si ss sb ss ss sb sI si si si s[]}", "version", onehop_version(), "device",
        device->name, "device_name", machine->name, "times",
        report->timed ? "measured" : "simulated: no time", "ranks", report->world_size, "placement",
        machine->placement, "shared", machine->shared, "dtype", oh_dtype_name(options->dtype), "op",
        oh_op_name(options->op), "in_place", options->in_place, "hidden_size",
        (json_int_t)options->hidden_size, "graph_repeats", options->repeats, "warmup_replays",
        options->warmups, "samples", options->samples, "rows");
}

void bench_report_row(bench_report *report, const bench_outcome *outcome)
{
    if (report->options->json) {
        json_array_append_new(json_object_get(report->document, "rows"), row_json(report, outcome));
        return;
    }
    for (bench_contender contender = 0; contender < BENCH_CONTENDERS; contender++)
        if (outcome->results[contender].ran)
            print_line(report, outcome, contender);
    if (report->options->baselines && outcome->row->shape.collective == OH_ALL_REDUCE &&
        !outcome->results[BENCH_PULL].ran)
        puts("  (the two baselines take multiples of 16 bytes, up to 16 MiB)");
    fflush(stdout);
}

onehop_status bench_report_finish(bench_report *report, bool right)
{
    if (!report->options->json) {
        puts(right ? "\nEvery result was checked and is right." : "\nSome results are WRONG.");
    } else if (json_object_set_new(report->document, "correct", json_boolean(right))) {
        return oh_fail(ONEHOP_ERR_SYSTEM, "the JSON report could not be made");
    } else {
        json_dumpf(report->document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
    }
    if (fflush(stdout) || ferror(stdout))
        return oh_fail(ONEHOP_ERR_SYSTEM, "the report could not be written: %m");
    return ONEHOP_OK;
}

void bench_report_free(bench_report *report)
{
    json_decref(report->document);
}
