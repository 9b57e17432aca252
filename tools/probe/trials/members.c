#include <string.h>

#include "tools/probe/trials/findings.h"

void probe_describe_member(const probe_survey *survey, const oh_settings *settings,
                           const probe_gpu *gpu, probe_member *member)
{
    *member = (probe_member){.gpu.index = -1, .imex_channel = survey->imex_channel};
    PUT(member->host, "%s", survey->host);
    if (gpu)
        member->gpu = *gpu;
    for (onehop_sharing mode = 0; mode < PROBE_MODES; mode++)
        PUT(member->opt_outs[mode], "%s", oh_sharing_opt_out(settings, mode) ?: "");
    PUT(member->opt_outs[PROBE_MULTICAST], "%s", oh_multicast_opt_out(settings) ?: "");
    member->p2p_level = settings->p2p_level;
    oh_domain_set_clique(&member->gpu.domain, settings->clique);
}

static bool is_same_gpu(const probe_gpu *a, const probe_gpu *b)
{
    return a->pci == b->pci && !strcmp(a->uuid, b->uuid);
}

/* Another process may have another number for it. */
static int position_of(const probe_survey *survey, const probe_gpu *gpu)
{
    for (int i = 0; i < survey->count; i++)
        if (is_same_gpu(&survey->gpus[i], gpu))
            return i;
    return -1;
}

static oh_distance distance_between(const probe_findings *findings, int a, int b)
{
    static const oh_distance by_pcie[] = {
        [PCIE_UNKNOWN] = OH_SYS, [PCIE_PIX] = OH_PIX,  [PCIE_PXB] = OH_PXB,
        [PCIE_PHB] = OH_PHB,     [PCIE_NODE] = OH_PHB, [PCIE_SYS] = OH_SYS};
    const probe_gpu *one = &findings->members[a].gpu;
    const probe_gpu *other = &findings->members[b].gpu;

    if (is_same_gpu(one, other))
        return OH_LOC;
    return probe_nvlink_between(one, other) <= OH_LINK_NVLINK
               ? OH_NVL
               : by_pcie[probe_pcie_between(findings, a, b)];
}

void probe_find_access(probe_findings *findings, int rank)
{
    probe_member *member = &findings->members[rank];
    int ours = position_of(&findings->survey, &member->gpu);

    for (int peer = 0; ours >= 0 && peer < findings->count; peer++) {
        int theirs = position_of(&findings->survey, &findings->members[peer].gpu);
        if (!probe_same_host(member, &findings->members[peer]))
            continue;
        if (theirs >= 0)
            member->access[peer] = findings->survey.access[ours][theirs];
        member->too_far[peer] = distance_between(findings, rank, peer) > member->p2p_level;
    }
}

probe_pcie probe_pcie_between(const probe_findings *findings, int a, int b)
{
    int ours = position_of(&findings->survey, &findings->members[a].gpu);
    int theirs = position_of(&findings->survey, &findings->members[b].gpu);

    return ours < 0 || theirs < 0 ? PCIE_UNKNOWN : findings->survey.pcie[ours][theirs];
}

/* Where each rank sees only one GPU, all of them call it GPU 0. */
static bool numbers_clash(const probe_findings *findings)
{
    const probe_member *members = findings->members;

    for (int a = 0; a < findings->count; a++)
        for (int b = 0; b < a; b++)
            if (probe_same_host(&members[a], &members[b]) &&
                members[a].gpu.index == members[b].gpu.index &&
                !is_same_gpu(&members[a].gpu, &members[b].gpu))
                return true;
    return false;
}

void probe_label_members(probe_findings *findings)
{
    bool by_address = findings->on_gpus && numbers_clash(findings);

    for (int rank = 0; rank < findings->count; rank++) {
        probe_member *member = &findings->members[rank];
        member->label[0] = '\0';
        if (probe_count_hosts(findings) > 1)
            APPEND(member->label, "%s:", member->host);
        if (by_address)
            APPEND(member->label, "GPU@%s", probe_address(member->gpu.pci).text);
        else if (member->gpu.index >= 0)
            APPEND(member->label, "%s%d", findings->on_gpus ? "GPU" : "CPU", member->gpu.index);
        else
            APPEND(member->label, "rank %d", rank);
    }
}

/* Sharing takes two processes, so a lone GPU or core gets both. */
onehop_status probe_choose_members(probe_findings *findings, const oh_settings *settings,
                                   const char *list)
{
    const probe_survey *survey = &findings->survey;
    int chosen[PROBE_MAX_GPUS];
    int count = 0;

    OH_TRY(probe_choose_gpus(survey, list, chosen, &count));
    findings->on_gpus = count > 0;
    for (int i = 0; i < (list ? count : survey->count); i++)
        findings->shown[list ? chosen[i] : i] = true;
    int places = count ? count : survey->spread_count;
    findings->count = survey->from_file || places > 1 ? places : 2;
    for (int rank = 0; rank < findings->count; rank++) {
        probe_member *member = &findings->members[rank];
        probe_describe_member(survey, settings, count ? &survey->gpus[chosen[rank % count]] : NULL,
                              member);
        if (!count && places)
            member->gpu.index = survey->spread[rank % places];
    }
    for (int rank = 0; findings->on_gpus && rank < findings->count; rank++)
        probe_find_access(findings, rank);
    probe_label_members(findings);
    return ONEHOP_OK;
}

oh_link_kind probe_link(const probe_findings *findings, int a, int b)
{
    const probe_member *one = &findings->members[a];
    const probe_member *other = &findings->members[b];

    if (!probe_same_host(one, other)) {
        oh_fact same = oh_domain_same(&one->gpu.domain, &other->gpu.domain);
        return same == OH_YES                        ? OH_LINK_FABRIC
               : same == OH_NO || !findings->on_gpus ? OH_LINK_NONE
                                                     : OH_LINK_UNKNOWN;
    }
    if (!findings->on_gpus)
        return OH_LINK_HOST;
    if (is_same_gpu(&one->gpu, &other->gpu))
        return OH_LINK_SAME_GPU;
    if (one->access[b] == OH_NO || other->access[a] == OH_NO)
        return OH_LINK_HOST;
    return probe_nvlink_between(&one->gpu, &other->gpu);
}

const char *probe_opt_out(const probe_findings *findings, int mode)
{
    const probe_member *end = findings->members + findings->count;

    for (const probe_member *member = findings->members; member < end; member++) {
        if (*member->opt_outs[mode])
            return member->opt_outs[mode];
        if (PROBE_PEER_MODES >> mode & 1 && memchr(member->too_far, true, findings->count))
            return "some GPUs are further apart than NCCL_P2P_LEVEL allows";
    }
    return NULL;
}

unsigned probe_allowed_modes(const probe_findings *findings, int a, int b)
{
    const probe_member *one = &findings->members[a];
    const probe_member *other = &findings->members[b];
    unsigned modes = 0;

    for (onehop_sharing mode = 0; mode < PROBE_MODES; mode++)
        modes |= (unsigned)(!*one->opt_outs[mode] && !*other->opt_outs[mode]) << mode;
    return one->too_far[b] || other->too_far[a] ? modes & ~PROBE_PEER_MODES : modes;
}

int probe_count_gpus(const probe_findings *findings)
{
    int count = 0;

    for (int rank = 0; findings->on_gpus && rank < findings->count; rank++) {
        int first = 0;
        while (probe_link(findings, first, rank) != OH_LINK_SAME_GPU)
            first++;
        count += first == rank;
    }
    return count;
}

int probe_count_hosts(const probe_findings *findings)
{
    int count = 0;

    for (int rank = 0; rank < findings->count; rank++)
        count += findings->members[rank].first_on_host == rank;
    return count;
}

bool probe_is_simulated(const probe_findings *findings)
{
    return oh_is_simulated(findings->members[0].gpu.model);
}

const char *probe_mode_name(onehop_sharing mode)
{
    return mode == ONEHOP_SHARING_NONE ? "nccl" : oh_sharing_name(mode);
}
