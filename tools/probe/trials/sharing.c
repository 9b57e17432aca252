/* Which handles can really be shared: a communicator is made with each alone, which maps the peers'
 * buffers and runs the real kernel on them. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "core/comm.h"
#include "tools/probe/trials/team.h"

#ifdef OH_WITH_CUDA
#include "transport/cuda/sharing.h"
#endif

onehop_status probe_make_address(bool across_hosts, char address[ONEHOP_ADDRESS_BYTES])
{
    return across_hosts ? onehop_make_address(address) : onehop_make_local_address(address);
}

onehop_status probe_connect(const probe_team *team, onehop_config *config, unsigned modes,
                            onehop_comm **comm)
{
    const probe_findings *findings = team->findings;
    char list[64] = "";

    for (onehop_sharing mode = ONEHOP_SHARING_FABRIC; mode <= ONEHOP_SHARING_HOST; mode++)
        if (modes >> mode & 1)
            APPEND(list, "%s%s", *list ? "," : "", probe_mode_name(mode));
    setenv("ONEHOP_SHARING", list, 1);
    config->device =
        findings->on_gpus ? findings->members[team->rank].gpu.ordinal : ONEHOP_DEVICE_CPU;
    config->timeout_ms = team->settings->timeout_ms;
    return onehop_comm_create(config, comm);
}

bool probe_tells_of_lost_stores(const char *reason)
{
    return strstr(reason, "stores from");
}

/* A creation that no mode serves lists them all: "... vmm (rank 1: why), ipc (...". */
static bool find_part(const char *error, onehop_sharing mode, const char **start, const char **end)
{
    char opening[16];
    int depth = 1;

    PUT(opening, " %s (rank ", probe_mode_name(mode));
    *start = strstr(error, opening);
    if (!*start)
        return false;
    *start = strchr(*start, '(') + 1;
    for (*end = *start; **end && (depth += (**end == '(') - (**end == ')')); ++*end)
        continue;
    return true;
}

bool probe_take_reason(const probe_findings *findings, onehop_sharing mode, const int *ranks,
                       char reason[PROBE_REASON_BYTES])
{
    const char *error = onehop_last_error();
    const char *at = NULL;
    const char *end = NULL;
    bool found = find_part(error, mode, &at, &end);

    if (!found) {
        at = error;
        end = error + strlen(error);
    }
    reason[0] = '\0';
    while (at < end) {
        char *after = NULL;
        long rank = strncmp(at, "rank ", 5) || !isdigit((unsigned char)at[5])
                        ? -1
                        : strtol(at + 5, &after, 10);
        if (rank >= 0 && rank < (ranks ? 2 : findings->count)) {
            probe_append(reason, PROBE_REASON_BYTES, "%s",
                         findings->members[ranks ? ranks[rank] : rank].label);
            at = after;
        } else {
            probe_append(reason, PROBE_REASON_BYTES, "%c", *at++);
        }
    }
    return found;
}

#ifdef OH_WITH_CUDA
/* A communicator does without multicast in silence, and never tries it between two ranks. */
static onehop_status map_multicast(onehop_comm *comm, onehop_sharing mode)
{
    const oh_world *world = &comm->world;
    oh_shared shared;

    OH_TRY(oh_share(world, mode, 16 * OH_DEVICE_PAGE_BYTES, &shared));
    onehop_status status = oh_share_multicast(world, &shared);
    oh_unshare(world, &shared);
    return status;
}

static void try_multicast(const probe_team *team, onehop_comm *comm, const onehop_info *info)
{
    probe_findings *findings = team->findings;
    probe_trial *trial = &findings->multicast;

    *trial = (probe_trial){.works = info->multicast ? OH_YES : OH_NO};
    for (int rank = findings->count - 1; rank >= 0; rank--)
        if (findings->members[rank].gpu.multicast != OH_YES)
            PUT(trial->reason, "%s does not offer it", findings->members[rank].label);
    if (info->multicast || *trial->reason)
        return;
    if (probe_count_gpus(findings) < findings->count) {
        PUT(trial->reason, "it takes a GPU for each rank");
    } else if (info->sharing > ONEHOP_SHARING_VMM) {
        PUT(trial->reason, "it takes fabric or vmm handles");
    } else if (probe_opt_out(findings, PROBE_MULTICAST)) {
        PUT(trial->reason, "%s", probe_opt_out(findings, PROBE_MULTICAST));
    } else if (map_multicast(comm, info->sharing)) {
        probe_take_reason(findings, ONEHOP_SHARING_NONE, NULL, trial->reason);
        trial->refused = true;
    } else if (findings->count == 2) {
        trial->works = OH_YES;
    } else {
        PUT(trial->reason, "it can be mapped, but stores to it did not arrive");
        trial->lost_stores = true;
    }
}
#endif

static void learn_from(const probe_team *team, onehop_comm *comm)
{
    probe_findings *findings = team->findings;
    onehop_info info = ONEHOP_INFO_INIT;

    onehop_comm_info(comm, &info);
    findings->sharing = info.sharing;
    findings->machine = comm->world.machine;
    findings->cpu_limits = comm->world.routes.limits;
#ifdef OH_WITH_CUDA
    if (findings->on_gpus)
        try_multicast(team, comm, &info);
#endif
}

static onehop_status try_mode(const probe_team *team, onehop_sharing mode)
{
    probe_findings *findings = team->findings;
    probe_trial *trial = &findings->modes[mode];
    char addresses[ONEHOP_MAX_RANKS][ONEHOP_ADDRESS_BYTES];
    char address[ONEHOP_ADDRESS_BYTES] = "";
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_comm *comm = NULL;

    if (team->rank == 0)
        OH_TRY(probe_make_address(probe_count_hosts(findings) > 1, address));
    OH_TRY(oh_team_all_gather(team->team, address, addresses, sizeof address));
    config.rank = team->rank;
    config.world_size = findings->count;
    config.address = addresses[0];
    config.fallback = ONEHOP_FALLBACK_NEVER;
    onehop_status status = probe_connect(team, &config, 1U << mode, &comm);
    if (status) {
        bool of_this_mode = probe_take_reason(findings, mode, NULL, trial->reason);
        if (!of_this_mode && !(mode == ONEHOP_SHARING_CPU && status == ONEHOP_ERR_UNSUPPORTED))
            return oh_fail(status, "%s", trial->reason);
        trial->works = OH_NO;
        trial->lost_stores = probe_tells_of_lost_stores(trial->reason);
        return ONEHOP_OK;
    }
    trial->works = OH_YES;
    if (findings->sharing == ONEHOP_SHARING_NONE)
        learn_from(team, comm);
    return onehop_comm_destroy(comm);
}

/* What a setting rules out is not tried: people turn peer access off where it hangs the machine. */
onehop_status probe_try_modes(const probe_team *team)
{
    probe_findings *findings = team->findings;

    findings->sharing = ONEHOP_SHARING_NONE;
    if (!findings->on_gpus)
        OH_TRY(try_mode(team, ONEHOP_SHARING_CPU));
    for (onehop_sharing mode = ONEHOP_SHARING_FABRIC; findings->on_gpus && mode < PROBE_MODES;
         mode++) {
        if (probe_opt_out(findings, mode))
            PUT(findings->modes[mode].reason, "not tried: %s", probe_opt_out(findings, mode));
        else
            OH_TRY(try_mode(team, mode));
    }
    if (findings->sharing == ONEHOP_SHARING_NONE)
        findings->multicast = (probe_trial){OH_NO, .reason = "it takes fabric or vmm handles"};
    findings->tried = true;
    return ONEHOP_OK;
}
