#include "tools/probe/trials/team.h"

#include <sched.h>
#include <stdlib.h>

#include "tools/children.h"
#include "tools/probe/trials/transfer.h"

/* While a pair is at work, the others wait through several of its waits. */
#define WAITS_PER_STEP 4

static onehop_status join(probe_team *team, int count, const char *address, bool check)
{
    static oh_settings lengthened;

    lengthened = *team->settings;
    if (lengthened.timeout_ms != ONEHOP_FOREVER)
        lengthened.timeout_ms *= WAITS_PER_STEP;
    const oh_join request = {team->rank, count, address, &lengthened,
                             .terms = check ? "onehop-probe --check" : "onehop-probe"};
    return oh_team_join(&request, &team->team);
}

static onehop_status agree(const probe_team *team, onehop_status mine)
{
    onehop_status agreed = ONEHOP_OK;

    OH_TRY(oh_team_agree(team->team, mine, &agreed));
    return agreed;
}

static onehop_status work(const probe_team *team, bool check)
{
    /* Refusals are the probe's to report, and the limits are not what is being tried. */
    if (!oh_environment("ONEHOP_LOG"))
        setenv("ONEHOP_LOG", "off", 1);
    unsetenv("ONEHOP_TUNING");
    oh_settings quiet; /* Reading them applies the log level. */
    OH_TRY(oh_settings_read(&quiet));
#ifdef OH_WITH_CUDA
    if (team->findings->on_gpus)
        OH_TRY(agree(team, probe_gpu_hold(team->findings->members[team->rank].gpu.ordinal)));
#endif
    OH_TRY(probe_try_modes(team));
    return check ? probe_check_pairs(team) : ONEHOP_OK;
}

typedef struct {
    const probe_options *options;
    const oh_settings *settings;
    probe_findings *findings;
    char address[ONEHOP_ADDRESS_BYTES];
} local_job;

static onehop_status run_local_rank(void *argument, int rank)
{
    static probe_findings own;
    const local_job *job = argument;
    probe_team team = {rank, NULL, job->settings, job->findings};
    int cpu = job->findings->members[rank].gpu.index;

    /* Rank 0 writes nothing until all have joined. */
    if (rank != 0)
        team.findings = memcpy(&own, job->findings, offsetof(probe_findings, pairs));
    if (!job->findings->on_gpus && cpu >= 0 && cpu < CPU_SETSIZE) {
        cpu_set_t one;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        sched_setaffinity(0, sizeof one, &one);
    }
    OH_TRY(join(&team, job->findings->count, job->address, job->options->check));
    /* After a failure the exit closes it, so that the peers' failures come after ours. */
    OH_TRY(work(&team, job->options->check));
    oh_team_close(team.team);
    return ONEHOP_OK;
}

void probe_run_here(const probe_options *options, const oh_settings *settings,
                    probe_findings *findings)
{
    local_job job = {options, settings, findings, ""};

    if (onehop_make_local_address(job.address) ||
        oh_run_children(run_local_rank, &job, findings->count))
        PUT(findings->stopped, "%s", onehop_last_error());
}

/* Each takes the GPU that ONEHOP_DEVICE_LOCAL_RANK would, and ranks share if there are too few. */
static onehop_status introduce(const probe_team *team, const probe_options *options,
                               const oh_launcher *launcher, probe_member *self)
{
    const probe_survey *survey = &team->findings->survey;
    int chosen[PROBE_MAX_GPUS];
    int count = 0;
    int local_rank = 0;
    int first = team->rank;

    OH_TRY(probe_survey_host(team->settings, &team->findings->survey));
    OH_TRY(probe_choose_gpus(survey, options->gpus, chosen, &count));
    for (int peer = team->rank - 1; peer >= 0; peer--) {
        if (oh_team_same_host(team->team, peer)) {
            local_rank++;
            first = peer;
        }
    }
    int turn = launcher->local_rank >= 0 ? launcher->local_rank : local_rank;
    const probe_gpu *gpu = NULL;
    for (int i = 0; i < count; i++)
        if ((options->gpus ? i : survey->gpus[chosen[i]].ordinal) == turn % count)
            gpu = &survey->gpus[chosen[i]];
    for (int i = 0; i < (options->gpus ? count : survey->count); i++)
        team->findings->shown[options->gpus ? chosen[i] : i] = true;
    probe_describe_member(survey, team->settings, gpu, self);
    self->first_on_host = first;
    /* Hosts that only ONEHOP_HOST_ID tells apart have one name. */
    if (*team->settings->host_id)
        PUT(self->host, "%s", team->settings->host_id);
    return ONEHOP_OK;
}

static onehop_status meet(const probe_team *team, const probe_options *options,
                          const oh_launcher *launcher)
{
    probe_findings *findings = team->findings;
    probe_member self = {0};

    OH_TRY(agree(team, introduce(team, options, launcher, &self)));
    OH_TRY(oh_team_all_gather(team->team, &self, findings->members, sizeof self));
    findings->launched = true;
    findings->count = launcher->world_size;
    for (int rank = 0; rank < findings->count; rank++)
        findings->on_gpus |= *findings->members[rank].gpu.uuid != '\0';
    OH_TRY(agree(team, findings->on_gpus && !*self.gpu.uuid
                           ? oh_fail(ONEHOP_ERR_CUDA, "on %s it has no GPU, as others do: %s",
                                     self.host, findings->survey.no_cuda)
                           : ONEHOP_OK));
    /* One host without NCCL leaves all without it. */
    if (agree(team, findings->survey.nccl
                        ? ONEHOP_OK
                        : oh_fail(ONEHOP_ERR_NCCL, "%s", findings->survey.no_nccl)))
        PUT(findings->survey.no_nccl, "%s", onehop_last_error());
    probe_find_access(findings, team->rank);
    self = findings->members[team->rank];
    OH_TRY(oh_team_all_gather(team->team, &self, findings->members, sizeof self));
    probe_label_members(findings);
    return ONEHOP_OK;
}

onehop_status probe_run_launched(const probe_options *options, const oh_settings *settings,
                                 const oh_launcher *launcher, probe_findings *findings)
{
    probe_team team = {launcher->rank, NULL, settings, findings};

    if (launcher->world_size > ONEHOP_MAX_RANKS)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "%s started %d ranks, and onehop joins at most %d",
                       launcher->name, launcher->world_size, ONEHOP_MAX_RANKS);
    OH_TRY(join(&team, launcher->world_size, NULL, options->check));
    onehop_status status = meet(&team, options, launcher);
    if (!status && work(&team, options->check))
        PUT(findings->stopped, "%s", onehop_last_error());
    oh_team_close(team.team);
    return status;
}
