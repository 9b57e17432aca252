/* The path of each size of call, decided as a communicator of the members would decide it. */
#include <string.h>
#include <sys/param.h>

#include "driver/nccl.h"
#include "tools/probe/verdict/verdict.h"

#define VLLM "VLLM_PLUGINS=onehop vllm serve MODEL -tp %d"
#define SGLANG "SGLANG_PLUGINS=onehop sglang serve --model-path MODEL --tp-size %d"

static void foresee_machine(const probe_findings *findings, probe_paths *paths)
{
    const probe_gpu *first = &findings->members[0].gpu;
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
    if (probe_peer_opt_out(findings))
        machine->link = probe_opt_out(findings, ONEHOP_SHARING_HOST)
                            ? OH_LINK_NONE
                            : MAX(machine->link, OH_LINK_HOST);
    machine->multicast = machine->link <= OH_LINK_FABRIC && machine->architecture >= 90 &&
                         machine->world_size > 2 && !probe_opt_out(findings, PROBE_MULTICAST) &&
                         !(probe_opt_out(findings, ONEHOP_SHARING_FABRIC) &&
                           probe_opt_out(findings, ONEHOP_SHARING_VMM));
    PUT(paths->assumption, "%s",
        machine->link >= OH_LINK_HOST ? "host memory can be shared"
        : machine->multicast          ? "peer access and multicast work"
                                      : "peer access works");
    if (findings->survey.from_file)
        APPEND(paths->assumption, ", and NCCL is installed");
}

static void add_row(probe_paths *paths, oh_shape shape)
{
    const oh_limits *limits = &paths->routes.limits;

    paths->rows[paths->row_count++] = (probe_row){
        shape, oh_traits_of(shape.collective)->has_two_shots ? limits->one_shot_bytes : SIZE_MAX,
        oh_is_fused(&shape) ? SIZE_MAX : oh_fallback_bytes(limits, &shape)};
}

static void fill_rows(bool has_fusions, probe_paths *paths)
{
    const oh_limits *limits = &paths->routes.limits;

    for (oh_collective collective = 0; collective < OH_COLLECTIVES; collective++) {
        const oh_shape sum = {.collective = collective, .dtype = ONEHOP_BF16};
        const oh_shape general = {.collective = collective, .dtype = ONEHOP_I8};

        add_row(paths, sum);
        if (oh_fallback_bytes(limits, &general) != oh_fallback_bytes(limits, &sum))
            add_row(paths, general);
    }
    if (has_fusions) {
        add_row(paths, (oh_shape){.dtype = ONEHOP_BF16, .hidden_size = 1});
        add_row(paths, (oh_shape){.dtype = ONEHOP_BF16, .parts = 1});
    }
}

static void find_cpu_paths(const oh_settings *settings, const probe_findings *findings,
                           probe_paths *paths)
{
    oh_routes *routes = &paths->routes;

    PUT(routes->basis, "the CPU back end's own switch point, for %d ranks", findings->count);
    routes->has_kernels = true;
    routes->limits = findings->cpu_limits;
    oh_routes_need_nccl(routes, settings->fallback, NULL);
    if (findings->modes[ONEHOP_SHARING_CPU].works != OH_YES)
        return;
    fill_rows(false, paths);
    paths->engine_bytes = SIZE_MAX;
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
    else /* A plugin leaves the rest to the engine, and so needs no NCCL. */
        paths->engine_bytes = settings->fallback == ONEHOP_FALLBACK_NEVER
                                  ? SIZE_MAX
                                  : routes->limits.fallback_bytes[OH_LIMIT_ALL_REDUCE];
    choose_fallback(settings, &findings->survey, paths);
    /* Without kernels, creation fails unless every call can fall back. */
    if (routes->has_kernels ||
        (!*routes->obstacle && probe_count_gpus(findings) == findings->count))
        fill_rows(routes->has_kernels, paths);
    return ONEHOP_OK;
}

/* Both engines give a rank a NUMA node, and refuse more ranks unless told where to bind them. */
static void command_cpus(const probe_survey *survey, probe_engines *engines)
{
    const int ranks = MAX(survey->usable_numa_nodes, 2);

    if (survey->usable_numa_nodes < 2 && *survey->halves) {
        PUT(engines->vllm, "VLLM_CPU_OMP_THREADS_BIND='%s' ", survey->halves);
        PUT(engines->sglang, "SGLANG_CPU_OMP_THREADS_BIND='%s' ", survey->halves);
    }
    APPEND(engines->vllm, VLLM, ranks);
    APPEND(engines->sglang, SGLANG " --device cpu", ranks);
}

/* The command for rank 0's host. */
static void command_gpus(const probe_options *options, const probe_findings *findings,
                         probe_engines *engines)
{
    char devices[512] = "";

    for (int rank = 0; options->gpus && rank < findings->count; rank++)
        if (probe_same_host(&findings->members[rank], &findings->members[0]))
            APPEND(devices, "%s%d",
                   rank ? "," : "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=",
                   findings->members[rank].gpu.index);
    if (*devices)
        APPEND(devices, " ");
    PUT(engines->vllm, "%s" VLLM, devices, findings->count);
    PUT(engines->sglang, "%s" SGLANG, devices, findings->count);
}

probe_engines probe_foresee_engines(const probe_options *options, const probe_findings *findings,
                                    const probe_paths *paths)
{
    const size_t row_bytes = options->hidden_size * oh_dtype_bytes(ONEHOP_BF16);
    probe_engines engines = {0};

    /* An engine gives each rank a GPU of its own. */
    if (findings->count < 2 || paths->engine_bytes <= row_bytes ||
        (findings->on_gpus && paths->machine.link == OH_LINK_SAME_GPU) ||
        oh_is_too_old(paths->machine.architecture))
        return engines;
    engines.most_tokens =
        paths->engine_bytes == SIZE_MAX ? SIZE_MAX : (paths->engine_bytes - 1) / row_bytes;
    if (findings->on_gpus)
        command_gpus(options, findings, &engines);
    else
        command_cpus(&findings->survey, &engines);
    return engines;
}
