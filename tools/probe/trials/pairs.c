/* --check: every two ranks make a communicator of their own, and time calls on it. */
#include <string.h>
#include <sys/param.h>

#include "tools/probe/trials/team.h"
#include "tools/probe/trials/transfer.h"

#define NOBODY (-1)

static const probe_load latency_load = {4, 200, PROBE_MOST_SAMPLES};
static const probe_load bandwidth_load = {2 << 20, 4, 5};
static const probe_load untimed_load = {1024, 1, 1};

/* A round-robin tournament: the last rank meets rank `round`, and two others meet if their sum is
 * twice the round, modulo the number of others. */
static int partner_of(int rank, int round, int count)
{
    int circle = (count - 1) | 1;
    int partner = (2 * round - rank + 2 * circle) % circle;

    if (rank == circle)
        partner = round;
    else if (partner == rank)
        partner = circle;
    return partner < count ? partner : NOBODY;
}

/* Between hosts, a job has only NCCL if a setting rules out fabric handles, or if they are refused
 * and nothing tells of NVLink. */
static oh_link_kind link_to_check(const probe_findings *findings, int a, int b)
{
    const probe_trial *fabric = &findings->modes[ONEHOP_SHARING_FABRIC];
    oh_link_kind link = probe_link(findings, a, b);

    if (probe_same_host(&findings->members[a], &findings->members[b]))
        return link;
    bool ruled_out = !(probe_allowed_modes(findings, a, b) >> ONEHOP_SHARING_FABRIC & 1);
    bool refused = fabric->works == OH_NO && !fabric->lost_stores;
    return ruled_out || (refused && link == OH_LINK_UNKNOWN) ? OH_LINK_NONE : link;
}

/* Pairs on PCIe or in host memory share their bridges, so they are timed one at a time. */
static bool needs_quiet(oh_link_kind link)
{
    return link == OH_LINK_UNKNOWN || link == OH_LINK_PCIE || link == OH_LINK_HOST;
}

static bool can_be_timed(const probe_findings *findings, const probe_pair *pair)
{
    const probe_gpu *a = &findings->members[pair->a].gpu;
    const probe_gpu *b = &findings->members[pair->b].gpu;

    if (findings->on_gpus)
        return !probe_is_simulated(findings) && probe_count_gpus(findings) == findings->count;
    return a->index < 0 || a->index != b->index;
}

static onehop_status measure(onehop_comm *comm, probe_pair *pair)
{
    double microseconds = 0;

    if (!pair->timed)
        return probe_transfer(comm, untimed_load, &microseconds);
    OH_TRY(probe_transfer(comm, latency_load, &pair->latency_us));
    OH_TRY(probe_transfer(comm, bandwidth_load, &microseconds));
    pair->bandwidth_gbps = (double)bandwidth_load.words * sizeof(uint32_t) / microseconds / 1e3;
    return ONEHOP_OK;
}

/* Host memory is left out where peer access is advertised, or it would hide a broken link. Gives
 * the mode whose refusal tells most. */
static onehop_sharing choose_modes(const probe_findings *findings, probe_pair *pair,
                                   unsigned *modes)
{
    unsigned allowed = probe_allowed_modes(findings, pair->a, pair->b);

    if (!probe_same_host(&findings->members[pair->a], &findings->members[pair->b])) {
        *modes = allowed;
        return ONEHOP_SHARING_FABRIC;
    }
    if (pair->link == OH_LINK_HOST || !(allowed & PROBE_PEER_MODES)) {
        *modes = allowed & 1U << ONEHOP_SHARING_HOST;
        return ONEHOP_SHARING_HOST;
    }
    *modes = allowed & PROBE_PEER_MODES;
    onehop_sharing last = ONEHOP_SHARING_IPC;
    while (!(*modes >> last & 1))
        last--;
    /* Nothing is advertised of a hidden peer. */
    if (findings->members[pair->a].access[pair->b] != OH_YES && !findings->modes[last].lost_stores)
        *modes = allowed;
    return last;
}

/* Why there is nothing to run between them, or NULL. */
static const char *why_skipped(const probe_team *team, const probe_pair *pair, unsigned modes)
{
    if (!team->findings->on_gpus)
        return pair->link == OH_LINK_NONE ? "CPU ranks reach only their own host" : NULL;
    if (pair->link != OH_LINK_NONE)
        return modes ? NULL : "the settings leave no way to share memory";
    return team->settings->fallback == ONEHOP_FALLBACK_NCCL
               ? NULL
               : "no NVLink joins their hosts, and ONEHOP_FALLBACK keeps NCCL out";
}

static void check_pair(const probe_team *team, const char *address, probe_pair *pair)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_info info = ONEHOP_INFO_INIT;
    onehop_comm *comm = NULL;
    unsigned modes = 0;
    onehop_sharing telling = choose_modes(team->findings, pair, &modes);
    const char *skipped = why_skipped(team, pair, modes);

    if (skipped) {
        PUT(pair->reason, "%s", skipped);
        return;
    }
    bool by_nccl = pair->link == OH_LINK_NONE;
    config.rank = team->rank == pair->b;
    config.world_size = 2;
    config.address = address;
    config.fallback = by_nccl ? ONEHOP_FALLBACK_NCCL : ONEHOP_FALLBACK_NEVER;
    onehop_status status = probe_connect(team, &config, modes, &comm);
    if (!status) {
        onehop_comm_info(comm, &info);
        pair->sharing = info.sharing;
        pair->timed = can_be_timed(team->findings, pair);
        status = measure(comm, pair);
    }
    pair->state = status ? PAIR_FAILED : PAIR_OK;
    if (status)
        probe_take_reason(team->findings, by_nccl ? ONEHOP_SHARING_NONE : telling,
                          (const int[]){pair->a, pair->b}, pair->reason);
    pair->lost_stores = probe_tells_of_lost_stores(pair->reason);
    if (status && comm)
        onehop_comm_abort(comm);
    pair->secondary = status == ONEHOP_ERR_ABORTED || status == ONEHOP_ERR_PEER_LOST;
    onehop_comm_destroy(comm);
}

/* A pair has the cause that one end saw, and the figures of the slower. */
static probe_pair combine(const probe_pair *a, const probe_pair *b)
{
    probe_pair both =
        b->state == PAIR_FAILED && (a->state != PAIR_FAILED || a->secondary) ? *b : *a;

    both.timed &= both.state == PAIR_OK;
    both.latency_us = MAX(a->latency_us, b->latency_us);
    both.bandwidth_gbps = MIN(a->bandwidth_gbps, b->bandwidth_gbps);
    return both;
}

/* Runs the pairs that `partners` lists, at once. */
static onehop_status run_step(const probe_team *team, const int *partners)
{
    static char addresses[ONEHOP_MAX_RANKS][ONEHOP_ADDRESS_BYTES];
    static probe_pair ends[ONEHOP_MAX_RANKS];
    probe_findings *findings = team->findings;
    char address[ONEHOP_ADDRESS_BYTES] = "";
    int partner = partners[team->rank];
    probe_pair ours = {.a = MIN(team->rank, partner), .b = MAX(team->rank, partner)};

    if (partner > team->rank)
        OH_TRY(probe_make_address(!oh_team_same_host(team->team, partner), address));
    OH_TRY(oh_team_all_gather(team->team, address, addresses, sizeof address));
    if (partner != NOBODY) {
        ours.link = link_to_check(findings, ours.a, ours.b);
        check_pair(team, addresses[ours.a], &ours);
    }
    OH_TRY(oh_team_all_gather(team->team, &ours, ends, sizeof ours));
    for (int b = 0; b < findings->count; b++) {
        int a = partners[b];
        if (a != NOBODY && a < b)
            findings->pairs[probe_pair_index(a, b)] = combine(&ends[a], &ends[b]);
    }
    return ONEHOP_OK;
}

/* First the pairs that do not disturb each other, then each of the rest. */
static onehop_status run_round(const probe_team *team, int round)
{
    const probe_findings *findings = team->findings;

    for (int alone = NOBODY; alone < findings->count; alone++) {
        int partners[ONEHOP_MAX_RANKS] = {0};
        bool any = false;
        for (int rank = 0; rank < findings->count; rank++) {
            int partner = partner_of(rank, round, findings->count);
            bool now =
                partner != NOBODY &&
                alone == (needs_quiet(link_to_check(findings, rank, partner)) ? MIN(rank, partner)
                                                                              : NOBODY);
            partners[rank] = now ? partner : NOBODY;
            any |= now;
        }
        if (any)
            OH_TRY(run_step(team, partners));
    }
    return ONEHOP_OK;
}

onehop_status probe_check_pairs(const probe_team *team)
{
    probe_findings *findings = team->findings;

    for (int round = 0; round < ((findings->count - 1) | 1); round++)
        OH_TRY(run_round(team, round));
    findings->pair_count = probe_pair_index(0, findings->count);
    probe_flag_outliers(findings);
    return ONEHOP_OK;
}
