/* --require: a need is met only by what was seen to work, or by what a file records. */
#include <stdarg.h>
#include <stdio.h>

#include "tools/probe/verdict/verdict.h"

static const probe_trial met = {.works = OH_YES};

__attribute__((format(printf, 2, 3))) static probe_trial because(oh_fact fact, const char *format,
                                                                 ...)
{
    probe_trial trial = {.works = fact};
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(trial.reason, sizeof trial.reason, format, arguments);
    va_end(arguments);
    return trial;
}

static probe_trial untried(const probe_findings *findings)
{
    return because(OH_UNKNOWN, findings->survey.from_file ? "a file does not record it"
                                                          : "it could not be tried");
}

static probe_trial weigh_gpu(const probe_findings *findings)
{
    const probe_survey *survey = &findings->survey;

    if (!findings->on_gpus && survey->from_file)
        return survey->has_pci_tree ? because(OH_NO, "there is no NVIDIA GPU") : untried(findings);
    if (!findings->on_gpus)
        return because(OH_NO, "%s", survey->no_cuda);
    for (int rank = 0; rank < findings->count; rank++) {
        const probe_member *member = &findings->members[rank];
        if (!member->gpu.architecture)
            return because(OH_UNKNOWN, "the architecture of %s is unknown", member->label);
        if (oh_is_too_old(member->gpu.architecture))
            return because(OH_NO, "%s is too old", member->label);
    }
    return findings->tried || survey->from_file ? met : untried(findings);
}

static probe_trial weigh_peer_access(const probe_findings *findings)
{
    const probe_trial *failure = probe_peer_failure(findings);

    if (probe_count_gpus(findings) < 2)
        return because(OH_NO, "there is one GPU");
    if (!findings->tried)
        return untried(findings);
    if (findings->sharing <= ONEHOP_SHARING_IPC)
        return met;
    return because(OH_NO, "%s", failure ? failure->reason : probe_peer_opt_out(findings));
}

static probe_trial weigh_nvlink(const probe_findings *findings)
{
    const probe_member *members = findings->members;
    int a = 0;
    int b = 0;
    int most = 0;
    oh_link_kind link = probe_worst_link(findings, &a, &b);
    int degraded = probe_find_degraded(findings, &most);

    if (link == OH_LINK_SAME_GPU)
        return because(OH_NO, "there is one GPU");
    if (link > OH_LINK_UNKNOWN)
        return because(OH_NO, "no NVLink joins %s and %s", members[a].label, members[b].label);
    if (degraded >= 0)
        return because(OH_NO, "%s has %d of %d links up", members[degraded].label,
                       members[degraded].gpu.nvlinks.active, most);
    if (link == OH_LINK_UNKNOWN)
        return because(OH_UNKNOWN, "nothing tells what joins %s and %s", members[a].label,
                       members[b].label);
    return findings->survey.from_file ? met : weigh_peer_access(findings);
}

static probe_trial weigh_fabric(const probe_findings *findings)
{
    const probe_member *first = &findings->members[0];
    const probe_trial *trial = &findings->modes[ONEHOP_SHARING_FABRIC];
    bool vouched = true;

    if (!findings->tried)
        return untried(findings);
    for (const probe_member *member = first; member < first + findings->count; member++) {
        if (member->gpu.domain.joined == OH_NO)
            return because(OH_NO, "%s is in no NVLink domain that spans hosts", member->label);
        vouched &= member->gpu.domain.joined == OH_YES;
    }
    if (trial->works != OH_YES)
        return because(OH_NO, "%s", trial->reason);
    return vouched || probe_count_hosts(findings) > 1
               ? met
               : because(OH_UNKNOWN, "fabric handles work, but NVML does not tell the domain");
}

probe_trial probe_weigh_need(const probe_findings *findings, probe_need need)
{
    const probe_survey *survey = &findings->survey;

    if (need == NEED_NCCL)
        return survey->from_file   ? untried(findings)
               : !*survey->no_nccl ? met
                                   : because(OH_NO, "%s", survey->no_nccl);
    if (need == NEED_GPU || !findings->on_gpus)
        return weigh_gpu(findings);
    if (need == NEED_MULTICAST)
        return findings->tried ? findings->multicast : untried(findings);
    return need == NEED_PEER_ACCESS ? weigh_peer_access(findings)
           : need == NEED_NVLINK    ? weigh_nvlink(findings)
                                    : weigh_fabric(findings);
}
