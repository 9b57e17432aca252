/* What is in onehop's way, and the cures. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "tools/probe/verdict/verdict.h"

#ifdef OH_WITH_CUDA
#include "driver/cuda.h"
#endif

__attribute__((format(printf, 4, 5))) static probe_obstacle *
add_obstacle(probe_verdict *verdict, const char *id, const char *cure, const char *format, ...)
{
    va_list arguments;

    verdict->obstacle_count = MIN(verdict->obstacle_count + 1, PROBE_MAX_OBSTACLES);
    probe_obstacle *obstacle = &verdict->obstacles[verdict->obstacle_count - 1];
    obstacle->id = id;
    va_start(arguments, format);
    vsnprintf(obstacle->text, sizeof obstacle->text, format, arguments);
    va_end(arguments);
    PUT(obstacle->cure, "%s", cure);
    return obstacle;
}

/* On a host: the software, the container, the settings */

static void find_missing_driver(const probe_survey *survey, probe_verdict *verdict)
{
    char cure[OH_MESSAGE_BYTES] =
        "Install the CUDA toolkit, and build onehop again with nvcc on the PATH.";

#ifdef OH_WITH_CUDA
    const bool is_old = strstr(survey->no_cuda, "Install driver");

    if (strstr(survey->no_cuda, "SYSTEM_NOT_READY"))
        PUT(cure, "Start the fabric manager of the driver's version: `systemctl start "
                  "nvidia-fabricmanager`.");
    else if (!is_old && !strstr(survey->no_cuda, "no CUDA driver") &&
             getenv("CUDA_VISIBLE_DEVICES"))
        PUT(cure, "Unset CUDA_VISIBLE_DEVICES, or list GPUs in it that exist, each once.");
    else if (!is_old && survey->container)
        PUT(cure, "Give the container its GPUs: `docker run --gpus all`, `apptainer --nv`, or a "
                  "limit on nvidia.com/gpu in Kubernetes.");
    else
        PUT(cure,
            "Install NVIDIA's driver, release %d or later, on the host, and see that `nvidia-smi` "
            "runs.",
            OH_OLDEST_DRIVER);
#endif
    add_obstacle(verdict, "no-cuda", cure, "The GPUs cannot be used: %s.", survey->no_cuda);
}

static void find_hidden_gpus(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_survey *survey = &findings->survey;
    int visible = 0;

    for (int i = 0; i < survey->count; i++)
        visible += survey->gpus[i].ordinal != PROBE_HIDDEN;
    if (visible < survey->count)
        add_obstacle(verdict, "hidden-gpus",
                     "If a job is to use them, unset CUDA_VISIBLE_DEVICES. Show every rank "
                     "all of the job's GPUs, and let it choose its own.",
                     "CUDA shows only %d of this host's %d GPUs, so the others were not tried.",
                     visible, survey->count);
    if (survey->on_the_bus > survey->count)
        add_obstacle(verdict, "withheld-gpus",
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
            add_obstacle(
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
        add_obstacle(
            verdict, "old-gpu", "Use NCCL here.",
            "%s is sm_%d, and onehop needs sm_%d (Turing) or later. The paths above are those of "
            "newer GPUs with such links.",
            old->label, old->gpu.architecture, OH_OLDEST_ARCHITECTURE);
    if (split)
        add_obstacle(verdict, "mig", "Turn it off: `nvidia-smi -mig 0`, as root.",
                     "%s is in MIG mode, in which a GPU has no NVLink and no peers.", split->label);
    if (findings->launched && probe_count_gpus(findings) < findings->count)
        add_obstacle(verdict, "shared-gpu", "Start one rank for each GPU.",
                     "%d ranks have %d GPU%s. Processes take turns on a GPU, so their calls take "
                     "milliseconds.",
                     findings->count, probe_count_gpus(findings),
                     probe_plural(probe_count_gpus(findings)));
}

static void find_missing_libraries(const oh_settings *settings, const probe_survey *survey,
                                   probe_verdict *verdict)
{
    if (*survey->no_nvml)
        add_obstacle(
            verdict, "no-nvml",
            survey->container
                ? "Start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
                : "Install the driver's libnvidia-ml.so.1, of the driver's version.",
            "Without NVML, NVLink cannot be told from PCIe, so onehop takes only the calls that it "
            "would win on PCIe: %s.",
            survey->no_nvml);
    if (*survey->no_nccl && settings->fallback == ONEHOP_FALLBACK_NCCL)
        add_obstacle(verdict, "no-nccl",
                     "Install NCCL 2.18 or later, or name its file in ONEHOP_NCCL_LIBRARY. "
                     "A program that loads its own, as PyTorch does, needs neither.",
                     "Nothing can take the calls that onehop would lose: %s.", survey->no_nccl);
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
        add_obstacle(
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
        add_obstacle(verdict, "unrecorded-pci",
                     "Export it again on that machine: `lstopo --whole-io FILE.xml`.",
                     "The file does not record the PCI devices.");
    if (findings->on_gpus && verdict->paths.machine.link == OH_LINK_UNKNOWN)
        add_obstacle(
            verdict, "unrecorded-nvlink",
            "Run onehop-probe on that machine. hwloc records NVLink only from "
            "version 2.5, if built with NVML, and not to switches outside the host.",
            "The file does not say whether NVLink joins these GPUs, so the paths are those for "
            "PCIe.");
}

static void find_host_obstacles(const probe_options *options, const oh_settings *settings,
                                const probe_findings *findings, probe_verdict *verdict)
{
    const probe_survey *survey = &findings->survey;

    /* An old GPU stops the trials too, and has an obstacle of its own. */
    if (*findings->stopped && !oh_is_too_old(verdict->paths.machine.architecture))
        add_obstacle(verdict, "unfinished",
                     "See that the GPUs have memory free and are not in exclusive use. "
                     "ONEHOP_LOG=info shows each step.",
                     "The probe's ranks could not finish: %s.", findings->stopped);
    if (*verdict->paths.tuning_refusal)
        add_obstacle(verdict, "tuning", "Add this machine to the file: `onehop-bench --tune`.",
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

/* Between the ranks */

#define NVLINK_CURE                                                                                \
    "Look at `nvidia-smi nvlink -s`, for Xid errors in `dmesg`, and at the fabric manager's log. " \
    "Reset the GPUs; if the fault stays, it is the hardware's."
#define PCIE_CURE                                                                                  \
    "ACS or the IOMMU is the usual cause: on a bare host, turn off ACS and VT-d or AMD-Vi in the " \
    "firmware, or boot with iommu=pt. Until then, NCCL_P2P_DISABLE=1 skips the attempt."

static const char *cure_for(oh_link_kind link)
{
    if (link == OH_LINK_SAME_GPU || link >= OH_LINK_HOST)
        return "Look for Xid and memory errors in `dmesg`.";
    return link <= OH_LINK_NVLINK ? NVLINK_CURE : PCIE_CURE;
}

static bool has_lost_stores(const probe_pair *pair)
{
    return pair->state == PAIR_FAILED && pair->lost_stores;
}

static bool was_refused(const probe_pair *pair)
{
    return pair->state == PAIR_FAILED && !pair->lost_stores;
}

static bool is_outlier(const probe_pair *pair)
{
    return pair->slow_latency || pair->slow_bandwidth;
}

typedef struct {
    const probe_pair *first; /* or NULL */
    char names[OH_MESSAGE_BYTES];
} pair_list;

static pair_list list_pairs(const probe_findings *findings, bool (*wanted)(const probe_pair *))
{
    const int most = 6;
    pair_list list = {0};
    int count = 0;

    for (const probe_pair *pair = findings->pairs; pair < findings->pairs + findings->pair_count;
         pair++) {
        if (!wanted(pair))
            continue;
        list.first = list.first ?: pair;
        if (count++ < most)
            APPEND(list.names, "%s%s and %s", count > 1 ? "; " : "",
                   findings->members[pair->a].label, findings->members[pair->b].label);
    }
    if (count > most)
        APPEND(list.names, "; and %d more pairs", count - most);
    return list;
}

static void find_bad_pairs(const probe_findings *findings, probe_verdict *verdict)
{
    pair_list broken = list_pairs(findings, has_lost_stores);
    pair_list refused = list_pairs(findings, was_refused);
    pair_list slow = list_pairs(findings, is_outlier);

    if (broken.first)
        add_obstacle(verdict, "broken-link", cure_for(broken.first->link),
                     "A link is advertised and does not work, between %s.", broken.names);
    if (refused.first)
        add_obstacle(verdict, "failed-pair",
                     "See each pair's reason, and the other obstacles. ONEHOP_LOG=info shows "
                     "each step, and NCCL_DEBUG=WARN shows NCCL's.",
                     "Nothing could be sent between %s.", refused.names);
    if (slow.first)
        add_obstacle(verdict, "outlier",
                     "Run again on idle GPUs. If it stays, compare the links in `nvidia-smi "
                     "nvlink -s`, and the PCIe widths and clocks in `nvidia-smi -q`.",
                     "Transfers are much slower than for like pairs between %s.", slow.names);
}

static void find_imex(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_trial *fabric = &findings->modes[ONEHOP_SHARING_FABRIC];
    const probe_member *lacking = NULL;

    for (int rank = findings->count - 1; rank >= 0; rank--) {
        const probe_member *member = &findings->members[rank];
        if (oh_domain_same(&member->gpu.domain, &findings->members[0].gpu.domain) != OH_YES &&
            !(probe_count_hosts(findings) > 1 && !member->gpu.domain.joined))
            return;
        if (!member->imex_channel)
            lacking = member;
    }
    if (fabric->works != OH_NO || fabric->lost_stores)
        return;
    probe_obstacle *obstacle = add_obstacle(
        verdict, "imex", "", "Fabric handles, which NVLink between hosts needs, are refused: %s.",
        fabric->reason);
    if (lacking)
        PUT(obstacle->cure,
            "This user has no IMEX channel on %s. On each host, make "
            "/dev/nvidia-caps-imex-channels/channel0 with `mknod`, with the major number in "
            "/proc/devices; give a container NVIDIA_IMEX_CHANNELS=0. ",
            lacking->host);
    APPEND(obstacle->cure,
           "See that the nvidia-imex service runs on every host, with all of them in "
           "/etc/nvidia-imex/nodes_config.cfg: `nvidia-imex-ctl -N`.");
}

static void find_peer_failure(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_trial *failure = probe_peer_failure(findings);
    const probe_member *members = findings->members;
    int a = 0;
    int b = 0;
    oh_link_kind link = probe_worst_link(findings, &a, &b);

    if (link == OH_LINK_NONE)
        add_obstacle(verdict, "no-domain",
                     "None is needed where hosts have only a network between them. In a "
                     "rack with NVLink, place the job within one domain: the fabric's "
                     "ClusterUUID and CliqueId in `nvidia-smi -q` must match.",
                     "No NVLink joins %s and %s.", members[a].label, members[b].label);
    else if (link == OH_LINK_HOST)
        add_obstacle(verdict, "no-peer-access",
                     "`nvidia-smi topo -p2p w` shows why. GeForce cards have none; "
                     "elsewhere, choose GPUs under one switch or socket, or fit NVLink bridges.",
                     "The driver offers no peer access between %s and %s.", members[a].label,
                     members[b].label);
    else if (failure && failure->lost_stores && !list_pairs(findings, has_lost_stores).first)
        add_obstacle(verdict, "broken-link", cure_for(link),
                     "A link is advertised and does not work: %s.%s", failure->reason,
                     findings->pair_count ? "" : " --check tries every pair.");
    else if (failure && !failure->lost_stores && probe_count_hosts(findings) == 1)
        add_obstacle(verdict, "handles-refused",
                     "Run all ranks of a host in one container, as one user, and let each "
                     "see all of the job's GPUs.",
                     "The processes cannot map each other's GPU memory: %s.", failure->reason);
}

static void find_switch_trouble(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_trial *multicast = &findings->multicast;
    int most = 0;
    int degraded = probe_find_degraded(findings, &most);

    if (degraded >= 0)
        add_obstacle(verdict, "nvlinks-down", NVLINK_CURE,
                     "%s has %d NVLinks up, where others have %d.",
                     findings->members[degraded].label,
                     findings->members[degraded].gpu.nvlinks.active, most);
    if (multicast->refused || multicast->lost_stores)
        add_obstacle(verdict, "multicast",
                     "Stop the fabric manager, reset the GPUs, and start it again. Until "
                     "then, ONEHOP_MULTICAST=0 skips the attempt.",
                     "Multicast is advertised and does not work: %s.", multicast->reason);
}

/* Neither matters to traffic that takes NVLink. */
static void find_pcie_trouble(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_member *redirected = NULL;
    const probe_member *translated = NULL;

    for (int rank = findings->count - 1; rank >= 0; rank--) {
        const probe_member *member = &findings->members[rank];
        for (int peer = 0; peer < findings->count; peer++) {
            oh_link_kind link = probe_link(findings, rank, peer);
            if (link < OH_LINK_UNKNOWN || !probe_same_host(member, &findings->members[peer]))
                continue;
            redirected = member->gpu.acs == OH_YES ? member : redirected;
            translated = member->gpu.iommu == OH_YES ? member : translated;
        }
    }
    if (redirected) {
        probe_obstacle *obstacle =
            add_obstacle(verdict, "acs", "",
                         "ACS on the bridge %s, above %s, sends peer traffic through the CPU, "
                         "which slows or stops it.",
                         redirected->gpu.acs_bridge, redirected->label);
        PUT(obstacle->cure,
            "On a bare host, turn ACS off in the firmware, or after each boot with "
            "`setpci -s %s ECAP_ACS+0x6.w=0000` for each such bridge. A host of virtual machines "
            "needs it on.",
            redirected->gpu.acs_bridge);
    }
    if (translated)
        add_obstacle(
            verdict, "iommu",
            "On a bare host, boot with iommu=pt, or turn off VT-d or AMD-Vi in the firmware.",
            "The IOMMU translates the addresses of %s, which can slow or stop peer traffic over "
            "PCIe.",
            translated->label);
}

static void find_settings(const probe_findings *findings, probe_verdict *verdict)
{
    const char *opt_out = probe_peer_opt_out(findings);

    if (opt_out)
        add_obstacle(verdict, "p2p-disabled",
                     "Unless the job needs it, as for a broken link, unset it, in the environment "
                     "and in NCCL's configuration files.",
                     "A setting keeps the GPUs from each other's memory (%s).", opt_out);
}

static void find_link_obstacles(const probe_findings *findings, probe_verdict *verdict)
{
    if (findings->on_gpus) {
        find_settings(findings, verdict);
        find_peer_failure(findings, verdict);
        find_imex(findings, verdict);
        find_switch_trouble(findings, verdict);
        find_pcie_trouble(findings, verdict);
    } else if (probe_count_hosts(findings) > 1) {
        add_obstacle(verdict, "cpu-hosts", "Make a communicator for each host.",
                     "CPU ranks share memory only within one host, and these are on %d.",
                     probe_count_hosts(findings));
    }
    find_bad_pairs(findings, verdict);
}

void probe_find_obstacles(const probe_options *options, const oh_settings *settings,
                          const probe_findings *findings, probe_verdict *verdict)
{
    find_host_obstacles(options, settings, findings, verdict);
    find_link_obstacles(findings, verdict);
}
