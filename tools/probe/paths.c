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

/* Gives false where creation would fail. */
static bool choose_fallback(const oh_settings *settings, const probe_findings *findings,
                            probe_paths *paths)
{
    const probe_survey *survey = &findings->survey;
    bool by_nccl = settings->fallback == ONEHOP_FALLBACK_NCCL;

    paths->fallback = by_nccl ? ONEHOP_PATH_NCCL : ONEHOP_PATH_DECLINED;
    if (paths->machine.link == OH_LINK_SAME_GPU)
        PUT(paths->keeps_all, "%s",
            findings->count > 1 ? "ranks share a GPU" : "there is one rank");
    else if (settings->fallback == ONEHOP_FALLBACK_NEVER)
        PUT(paths->keeps_all, "ONEHOP_FALLBACK is never");
    else if (by_nccl && *survey->no_nccl)
        PUT(paths->keeps_all, "there is no NCCL");
    paths->keeps_fp8 = by_nccl && !*paths->keeps_all && paths->machine.link != OH_LINK_NONE &&
                       survey->nccl && survey->nccl < OH_NCCL_FIRST_WITH_FP8;
    return paths->machine.link != OH_LINK_NONE || !*paths->keeps_all;
}

static void fill_rows(const oh_limits *limits, bool on_gpus, probe_paths *paths)
{
    for (oh_collective collective = 0; collective <= OH_RMSNORM; collective++) {
        for (int general = 0; general < 2; general++) {
            const oh_shape shape = {.collective = collective,
                                    .dtype = general ? ONEHOP_I8 : ONEHOP_F32};
            bool fused = collective == OH_RMSNORM;
            if (general && (fused || !oh_is_general(&shape) || *paths->keeps_all))
                continue;
            if (fused && (!on_gpus || paths->machine.link == OH_LINK_NONE))
                continue;
            paths->rows[paths->row_count++] = (probe_row){
                collective, general, oh_is_sharded(collective) ? SIZE_MAX : limits->one_shot_bytes,
                fused ? SIZE_MAX : oh_fallback_bytes(limits, &shape)};
        }
    }
}

onehop_status probe_find_paths(const oh_settings *settings, const probe_findings *findings,
                               probe_paths *paths)
{
    oh_limits limits;
    bool refused = false;

    if (!findings->on_gpus) {
        PUT(paths->basis, "the CPU back end's own switch point");
        PUT(paths->keeps_all, "NCCL is for GPUs");
        paths->fallback = ONEHOP_PATH_NCCL;
        if (findings->modes[ONEHOP_SHARING_CPU].works == OH_YES)
            fill_rows(&findings->cpu_limits, false, paths);
        return ONEHOP_OK;
    }
    if (findings->tried && findings->sharing != ONEHOP_SHARING_NONE)
        paths->machine = findings->machine;
    else
        foresee_machine(findings, paths);
    if (findings->tried && findings->sharing == ONEHOP_SHARING_NONE) {
        paths->machine.link = OH_LINK_NONE;
        paths->machine.multicast = false;
        paths->assumption[0] = '\0';
    }

    OH_TRY(oh_find_limits(settings->tuning, &paths->machine, &limits, paths->basis, &refused));
    if (refused)
        PUT(paths->tuning_refusal, "%s", onehop_last_error());
    paths->measured = *settings->tuning && !refused && paths->machine.link != OH_LINK_NONE;
    oh_force_algorithm(&limits, settings->algorithm);
    if (settings->algorithm != OH_ALGORITHM_AUTO)
        APPEND(paths->basis, ", and ONEHOP_ALGORITHM");
    if (!choose_fallback(settings, findings, paths) ||
        (paths->machine.link == OH_LINK_NONE && probe_count_gpus(findings) < findings->count))
        return ONEHOP_OK;
    if (*paths->keeps_all)
        oh_keep_every_call(&limits);
    fill_rows(&limits, true, paths);
    return ONEHOP_OK;
}
