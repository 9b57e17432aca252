/* The path of each size of call, decided as a communicator of the members would decide it. */
#include <string.h>
#include <sys/param.h>

#include "driver/nccl.h"
#include "tools/probe/verdict.h"

static void foresee_machine(const probe_findings *findings, probe_paths *paths)
{
    const probe_gpu *first = &findings->members[0].gpu;
    unsigned modes = findings->members[0].modes;
    oh_machine *machine = &paths->machine;
    int a = 0;
    int b = 0;

    *machine = (oh_machine){findings->count, first->architecture,
                            probe_worst_link(findings, &a, &b), false, ""};
    PUT(machine->model, "%s", first->model);
    for (int rank = 0; rank < findings->count; rank++) {
        const probe_gpu *gpu = &findings->members[rank].gpu;
        machine->architecture = MIN(machine->architecture, gpu->architecture);
        if (strcmp(gpu->model, first->model) != 0)
            PUT(machine->model, "mixed");
    }
    if (probe_count_gpus(findings) < MAX(findings->count, 2)) {
        machine->link = OH_LINK_SAME_GPU;
        return;
    }
    if (!(modes & PROBE_PEER_MODES))
        machine->link =
            modes >> ONEHOP_SHARING_HOST & 1 ? MAX(machine->link, OH_LINK_HOST) : OH_LINK_NONE;
    machine->multicast = machine->link <= OH_LINK_FABRIC && machine->architecture >= 90 &&
                         machine->world_size > 2 && modes & PROBE_MULTICAST_BIT &&
                         modes & (1U << ONEHOP_SHARING_FABRIC | 1U << ONEHOP_SHARING_VMM);
    PUT(paths->assumption, "%s",
        machine->link >= OH_LINK_HOST ? "host memory can be shared"
        : machine->multicast          ? "peer access and multicast work"
                                      : "peer access works");
    if (findings->survey.from_file)
        APPEND(paths->assumption, ", and NCCL is installed");
}

static void fill_rows(bool has_rmsnorm, probe_paths *paths)
{
    const oh_limits *limits = &paths->routes.limits;

    for (oh_collective collective = 0; collective <= OH_REDUCE_SCATTER; collective++) {
        const oh_shape other = {.collective = collective, .dtype = ONEHOP_I8};
        probe_row row = {collective, false,
                         oh_is_sharded(collective) ? SIZE_MAX : limits->one_shot_bytes,
                         limits->fallback_bytes[collective], false};

        paths->rows[paths->row_count++] = row;
        if (oh_fallback_bytes(limits, &other) != row.fallback_bytes)
            paths->rows[paths->row_count++] = (probe_row){collective, true, row.one_shot_bytes,
                                                          oh_fallback_bytes(limits, &other), false};
    }
    if (has_rmsnorm)
        paths->rows[paths->row_count++] =
            (probe_row){OH_ALL_REDUCE, false, limits->one_shot_bytes, SIZE_MAX, true};
}

static void find_cpu_paths(const oh_settings *settings, const probe_findings *findings,
                           probe_paths *paths)
{
    oh_routes *routes = &paths->routes;

    PUT(routes->basis, "the CPU back end's own switch point, for %d ranks", findings->count);
    routes->has_kernels = true;
    routes->limits = findings->cpu_limits;
    oh_routes_need_nccl(routes, settings->fallback, NULL);
    if (findings->modes[ONEHOP_SHARING_CPU].works == OH_YES)
        fill_rows(false, paths);
}

static void find_machine(const probe_findings *findings, probe_paths *paths)
{
    if (findings->tried && findings->sharing != ONEHOP_SHARING_NONE)
        paths->machine = findings->machine;
    else
        foresee_machine(findings, paths);
    if (findings->tried && findings->sharing == ONEHOP_SHARING_NONE) {
        paths->machine.link = OH_LINK_NONE;
        paths->machine.multicast = false;
        paths->assumption[0] = '\0';
    }
}

static void choose_fallback(const oh_settings *settings, const probe_survey *survey,
                            probe_paths *paths)
{
    oh_routes *routes = &paths->routes;

    if (!oh_routes_need_nccl(routes, settings->fallback, &paths->machine))
        return;
    if (*survey->no_nccl) {
        oh_routes_keep_every_call(routes, "there is no NCCL");
        return;
    }
    routes->fallback = ONEHOP_PATH_NCCL;
    routes->keeps_fp8 =
        paths->machine.architecture &&
        !oh_nccl_reduces_fp8(survey->nccl ?: OH_NCCL_FIRST_WITH_FP8, paths->machine.architecture);
}

onehop_status probe_find_paths(const oh_settings *settings, const probe_findings *findings,
                               probe_paths *paths)
{
    oh_routes *routes = &paths->routes;

    if (!findings->on_gpus) {
        find_cpu_paths(settings, findings, paths);
        return ONEHOP_OK;
    }
    find_machine(findings, paths);
    OH_TRY(oh_routes_find_limits(routes, settings, &paths->machine));
    if (routes->source == OH_TUNING_REFUSED)
        PUT(paths->tuning_refusal, "%s", onehop_last_error());
    routes->has_kernels = paths->machine.link != OH_LINK_NONE;
    if (!routes->has_kernels)
        PUT(routes->basis, "the fallback alone, since the GPUs cannot share memory");
    choose_fallback(settings, &findings->survey, paths);
    /* Without kernels, creation fails unless every call can fall back. */
    if (routes->has_kernels ||
        (!*routes->obstacle && probe_count_gpus(findings) == findings->count))
        fill_rows(routes->has_kernels, paths);
    return ONEHOP_OK;
}
