/* What keeps onehop from the GPUs at all: the software, the container, the settings. */
#include <stdlib.h>
#include <string.h>

#include "tools/probe/verdict.h"

static void find_missing_driver(const probe_survey *survey, probe_verdict *verdict)
{
    const char *cure =
        "Install NVIDIA's driver, release 550 or later, and see that `nvidia-smi` runs.";

    if (strstr(survey->no_cuda, OH_WITHOUT_NVCC))
        cure = "Install the CUDA toolkit, and build onehop again with nvcc on the PATH.";
    else if (strstr(survey->no_cuda, "SYSTEM_NOT_READY"))
        cure = "Start the fabric manager of the driver's version: `systemctl start "
               "nvidia-fabricmanager`.";
    else if (!strstr(survey->no_cuda, "no CUDA driver") && getenv("CUDA_VISIBLE_DEVICES"))
        cure = "Unset CUDA_VISIBLE_DEVICES, or list GPUs in it that exist, each once.";
    else if (survey->container)
        cure = "Give the container its GPUs: `docker run --gpus all`, `apptainer --nv`, or a limit "
               "on nvidia.com/gpu in Kubernetes.";
    probe_add_obstacle(verdict, "no-cuda", cure, "The GPUs cannot be used: %s.", survey->no_cuda);
}

static void find_hidden_gpus(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_survey *survey = &findings->survey;
    int visible = 0;

    for (int i = 0; i < survey->count; i++)
        visible += survey->gpus[i].ordinal != PROBE_HIDDEN;
    if (visible < survey->count)
        probe_add_obstacle(
            verdict, "hidden-gpus",
            "If a job is to use them, unset CUDA_VISIBLE_DEVICES. Show every rank "
            "all of the job's GPUs, and let it choose its own.",
            "CUDA shows only %d of this host's %d GPUs, so the others were not tried.", visible,
            survey->count);
    if (survey->on_the_bus > survey->count)
        probe_add_obstacle(verdict, "withheld-gpus",
                           "If a job is to use them, give it all in one container or step: "
                           "`docker run --gpus all`, or Slurm's --gpus-per-node in place of "
                           "--gpus-per-task. On a bare host, look for Xid errors in `dmesg`.",
                           "The PCI bus has %d GPUs, and the driver shows %d: %sa container or a "
                           "scheduler withholds the rest, or they have failed.",
                           survey->on_the_bus, survey->count,
                           *survey->no_nvml ? "CUDA_VISIBLE_DEVICES, " : "");
}

static void find_hidden_peers(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_member *members = findings->members;

    for (int rank = 0; rank < findings->count; rank++) {
        for (int peer = 0; peer < findings->count; peer++) {
            if (!probe_same_host(&members[rank], &members[peer]) || members[rank].access[peer])
                continue;
            probe_add_obstacle(
                verdict, "hidden-peers",
                "Show every rank all of the job's GPUs on its host, and let it "
                "choose its own: with Slurm, --gpus-per-node or --gpu-bind=none "
                "in place of --gpus-per-task; else one CUDA_VISIBLE_DEVICES, and "
                "one container, for all.",
                "Rank %d cannot see %s, which rank %d has. A driver may refuse to map a hidden "
                "GPU's memory.",
                rank, members[peer].label, peer);
            return;
        }
    }
}

static void find_unfit_gpus(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_member *old = NULL;
    const probe_member *split = NULL;

    for (int rank = findings->count - 1; rank >= 0; rank--) {
        const probe_member *member = &findings->members[rank];
        if (oh_is_too_old(member->gpu.architecture))
            old = member;
        if (member->gpu.mig == OH_YES)
            split = member;
    }
    if (old)
        probe_add_obstacle(
            verdict, "old-gpu", "Use NCCL here.",
            "%s is sm_%d, and onehop needs sm_%d (Turing) or later. The paths above are those of "
            "newer GPUs with such links.",
            old->label, old->gpu.architecture, OH_OLDEST_ARCHITECTURE);
    if (split)
        probe_add_obstacle(verdict, "mig", "Turn it off: `nvidia-smi -mig 0`, as root.",
                           "%s is in MIG mode, in which a GPU has no NVLink and no peers.",
                           split->label);
    if (findings->launched && probe_count_gpus(findings) < findings->count)
        probe_add_obstacle(
            verdict, "shared-gpu", "Start one rank for each GPU.",
            "%d ranks have %d GPU%s. Processes take turns on a GPU, so their calls take "
            "milliseconds.",
            findings->count, probe_count_gpus(findings), probe_plural(probe_count_gpus(findings)));
}

static void find_missing_libraries(const oh_settings *settings, const probe_survey *survey,
                                   probe_verdict *verdict)
{
    if (*survey->no_nvml)
        probe_add_obstacle(
            verdict, "no-nvml",
            survey->container
                ? "Start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
                : "Install the driver's libnvidia-ml.so.1, of the driver's version.",
            "Without NVML, NVLink cannot be told from PCIe, so onehop takes only the calls that it "
            "would win on PCIe: %s.",
            survey->no_nvml);
    if (*survey->no_nccl && settings->fallback == ONEHOP_FALLBACK_NCCL)
        probe_add_obstacle(verdict, "no-nccl",
                           "Install NCCL 2.18 or later, or name its file in ONEHOP_NCCL_LIBRARY. "
                           "A program that loads its own, as PyTorch does, needs neither.",
                           "Nothing can take the calls that onehop would lose: %s.",
                           survey->no_nccl);
}

/* A launcher binds each rank to a few CPUs, so only a quota tells there. */
static void find_cpu_limit(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_survey *survey = &findings->survey;
    double cpus = survey->cpu_quota;
    int ranks = 0;

    for (int rank = 0; rank < findings->count; rank++)
        ranks += probe_same_host(&findings->members[0], &findings->members[rank]);
    if (!findings->launched && survey->usable_cpus < survey->cores &&
        (!cpus || survey->usable_cpus < cpus))
        cpus = survey->usable_cpus;
    if (cpus && cpus < ranks)
        probe_add_obstacle(
            verdict, "cpu-limit",
            "Allow at least a CPU for each rank: docker's --cpus and "
            "--cpuset-cpus, limits.cpu in Kubernetes, Slurm's --cpus-per-task.",
            "This process is limited to %g of the host's CPUs, for %d ranks. A rank that waits for "
            "a CPU holds up all the others.",
            cpus, ranks);
}

static void find_gaps_in_file(const probe_findings *findings, probe_verdict *verdict)
{
    if (!findings->survey.has_pci_tree)
        probe_add_obstacle(verdict, "unrecorded-pci",
                           "Export it again on that machine: `lstopo --whole-io FILE.xml`.",
                           "The file does not record the PCI devices.");
    if (findings->on_gpus && verdict->paths.machine.link == OH_LINK_UNKNOWN)
        probe_add_obstacle(
            verdict, "unrecorded-nvlink",
            "Run onehop-probe on that machine. hwloc records NVLink only from "
            "version 2.5, if built with NVML, and not to switches outside the host.",
            "The file does not say whether NVLink joins these GPUs, so the paths are those for "
            "PCIe.");
}

void probe_find_host_obstacles(const probe_options *options, const oh_settings *settings,
                               const probe_findings *findings, probe_verdict *verdict)
{
    const probe_survey *survey = &findings->survey;

    /* An old GPU stops the trials too, and has an obstacle of its own. */
    if (*findings->stopped && !oh_is_too_old(verdict->paths.machine.architecture))
        probe_add_obstacle(verdict, "unfinished",
                           "See that the GPUs have memory free and are not in exclusive use. "
                           "ONEHOP_LOG=info shows each step.",
                           "The probe's ranks could not finish: %s.", findings->stopped);
    if (*verdict->paths.tuning_refusal)
        probe_add_obstacle(verdict, "tuning",
                           "Add this machine to the file: `onehop-bench --tune`.",
                           "The fitted model decides, since %s.", verdict->paths.tuning_refusal);
    if (findings->on_gpus)
        find_unfit_gpus(findings, verdict);
    if (survey->from_file) {
        find_gaps_in_file(findings, verdict);
        return;
    }
    if (survey->count && !findings->on_gpus)
        find_missing_driver(survey, verdict);
    if (findings->on_gpus && findings->launched)
        find_hidden_peers(findings, verdict);
    else if (findings->on_gpus && !options->gpus)
        find_hidden_gpus(findings, verdict);
    if (probe_count_gpus(findings) > 1)
        find_missing_libraries(settings, survey, verdict);
    find_cpu_limit(findings, verdict);
}
