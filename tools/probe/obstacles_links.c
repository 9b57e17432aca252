/* What is wrong between the ranks. */
#include "tools/probe/verdict.h"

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
        probe_add_obstacle(verdict, "broken-link", cure_for(broken.first->link),
                           "A link is advertised and does not work, between %s.", broken.names);
    if (refused.first)
        probe_add_obstacle(verdict, "failed-pair",
                           "See each pair's reason, and the other obstacles. ONEHOP_LOG=info shows "
                           "each step, and NCCL_DEBUG=WARN shows NCCL's.",
                           "Nothing could be sent between %s.", refused.names);
    if (slow.first)
        probe_add_obstacle(verdict, "outlier",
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
    probe_obstacle *obstacle = probe_add_obstacle(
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
        probe_add_obstacle(verdict, "no-domain",
                           "None is needed where hosts have only a network between them. In a "
                           "rack with NVLink, place the job within one domain: the fabric's "
                           "ClusterUUID and CliqueId in `nvidia-smi -q` must match.",
                           "No NVLink joins %s and %s.", members[a].label, members[b].label);
    else if (link == OH_LINK_HOST)
        probe_add_obstacle(
            verdict, "no-peer-access",
            "`nvidia-smi topo -p2p w` shows why. GeForce cards have none; "
            "elsewhere, choose GPUs under one switch or socket, or fit NVLink bridges.",
            "The driver offers no peer access between %s and %s.", members[a].label,
            members[b].label);
    else if (failure && failure->lost_stores && !list_pairs(findings, has_lost_stores).first)
        probe_add_obstacle(verdict, "broken-link", cure_for(link),
                           "A link is advertised and does not work: %s.%s", failure->reason,
                           findings->pair_count ? "" : " --check tries every pair.");
    else if (failure && !failure->lost_stores && probe_count_hosts(findings) == 1)
        probe_add_obstacle(verdict, "handles-refused",
                           "Run all ranks of a host in one container, as one user, and let each "
                           "see all of the job's GPUs.",
                           "The processes cannot map each other's GPU memory: %s.",
                           failure->reason);
}

static void find_switch_trouble(const probe_findings *findings, probe_verdict *verdict)
{
    const probe_trial *multicast = &findings->multicast;
    int most = 0;
    int degraded = probe_find_degraded(findings, &most);

    if (degraded >= 0)
        probe_add_obstacle(verdict, "nvlinks-down", NVLINK_CURE,
                           "%s has %d NVLinks up, where others have %d.",
                           findings->members[degraded].label,
                           findings->members[degraded].gpu.nvlinks.active, most);
    if (multicast->refused || multicast->lost_stores)
        probe_add_obstacle(verdict, "multicast",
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
        probe_obstacle *obstacle = probe_add_obstacle(
            verdict, "acs", "",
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
        probe_add_obstacle(
            verdict, "iommu",
            "On a bare host, boot with iommu=pt, or turn off VT-d or AMD-Vi in the firmware.",
            "The IOMMU translates the addresses of %s, which can slow or stop peer traffic over "
            "PCIe.",
            translated->label);
}

static void find_settings(const probe_findings *findings, probe_verdict *verdict)
{
    if (!(probe_allowed_modes(findings) & PROBE_PEER_MODES))
        probe_add_obstacle(
            verdict, "p2p-disabled",
            "Unless it works around a broken link, unset NCCL_P2P_DISABLE and ONEHOP_SHARING.",
            "NCCL_P2P_DISABLE or ONEHOP_SHARING keeps the GPUs from each other's memory.");
}

void probe_find_link_obstacles(const probe_findings *findings, probe_verdict *verdict)
{
    if (findings->on_gpus) {
        find_settings(findings, verdict);
        find_peer_failure(findings, verdict);
        find_imex(findings, verdict);
        find_switch_trouble(findings, verdict);
        find_pcie_trouble(findings, verdict);
    } else if (probe_count_hosts(findings) > 1) {
        probe_add_obstacle(verdict, "cpu-hosts", "Make a communicator for each host.",
                           "CPU ranks share memory only within one host, and these are on %d.",
                           probe_count_hosts(findings));
    }
    find_bad_pairs(findings, verdict);
}
