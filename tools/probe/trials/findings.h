/* The ranks that the report is about, and what running them showed. A plain record, which the
 * probe's processes share. */
#ifndef PROBE_TRIALS_FINDINGS_H
#define PROBE_TRIALS_FINDINGS_H

#include "plan/limits.h"
#include "tools/probe/survey/survey.h"

#define PROBE_MAX_PAIRS (ONEHOP_MAX_RANKS * (ONEHOP_MAX_RANKS - 1) / 2)
#define PROBE_MODES (ONEHOP_SHARING_HOST + 1)
#define PROBE_PEER_MODES                                                                           \
    (1U << ONEHOP_SHARING_FABRIC | 1U << ONEHOP_SHARING_VMM | 1U << ONEHOP_SHARING_IPC)
#define PROBE_MULTICAST PROBE_MODES /* in a list of the modes */
#define PROBE_REASON_BYTES 384

typedef struct {
    char host[OH_HOST_BYTES];
    int first_on_host; /* the lowest rank on its host */
    char label[96];    /* "GPU3", "CPU12"; among several hosts, "node7:GPU3" */
    probe_gpu gpu;     /* for a CPU rank, only `index`, which is its CPU, or -1 */
    bool imex_channel;
    /* By onehop_sharing, and then multicast: which of its settings rules that out, or "". */
    char opt_outs[PROBE_MODES + 1][40];
    oh_distance p2p_level;
    bool too_far[ONEHOP_MAX_RANKS];   /* for that level */
    oh_fact access[ONEHOP_MAX_RANKS]; /* to each rank on its host; unknown if that GPU is hidden */
} probe_member;

typedef struct {
    oh_fact works;
    char reason[PROBE_REASON_BYTES]; /* unless it does */
    bool refused;                    /* multicast was offered, and could not be mapped */
    bool lost_stores;                /* it was mapped, and then did not work */
} probe_trial;

typedef enum { PAIR_SKIPPED, PAIR_OK, PAIR_FAILED } probe_pair_state;

typedef struct {
    int a, b;
    probe_pair_state state;
    char reason[PROBE_REASON_BYTES]; /* unless it is OK */
    bool lost_stores;
    bool secondary; /* the failure is only the other end's, heard of */
    oh_link_kind link;
    onehop_sharing sharing;
    bool timed; /* not on a simulator, nor between ranks that take turns on a GPU or a core */
    double latency_us, bandwidth_gbps;
    bool slow_latency, slow_bandwidth;
} probe_pair;

typedef struct {
    probe_survey survey; /* of rank 0's host */
    bool shown[PROBE_MAX_GPUS];

    bool on_gpus, launched;
    int count;
    probe_member members[ONEHOP_MAX_RANKS];

    char stopped[OH_MESSAGE_BYTES]; /* why the trials or the check could not be finished */
    bool tried;                     /* the rest of this paragraph is known */
    probe_trial modes[PROBE_MODES], multicast;
    onehop_sharing sharing; /* the first mode that works */
    oh_machine machine;     /* as a communicator in that mode has it */
    oh_limits cpu_limits;

    int pair_count;
    probe_pair pairs[PROBE_MAX_PAIRS];
} probe_findings;

/* Of ranks a < b. */
static inline int probe_pair_index(int a, int b)
{
    return b * (b - 1) / 2 + a;
}

/* selection.c. The survey's GPUs that `list` names, as in --gpus; with NULL, all that can be used.
 */
onehop_status probe_choose_gpus(const probe_survey *survey, const char *list, int *chosen,
                                int *count);

/* members.c */

/* All but its place among the others. `gpu` is NULL for a CPU rank. */
void probe_describe_member(const probe_survey *survey, const oh_settings *settings,
                           const probe_gpu *gpu, probe_member *member);

/* Fills in `access` and `too_far` of a member on the survey's host. */
void probe_find_access(probe_findings *findings, int rank);
void probe_label_members(probe_findings *findings);

/* Makes members of this host's GPUs, or else of its CPUs. */
onehop_status probe_choose_members(probe_findings *findings, const oh_settings *settings,
                                   const char *list);

static inline bool probe_same_host(const probe_member *a, const probe_member *b)
{
    return a->first_on_host == b->first_on_host;
}

/* What lies between two members, by what is advertised. */
oh_link_kind probe_link(const probe_findings *findings, int a, int b);

/* Which setting keeps the members together from a mode or PROBE_MULTICAST, in words; or NULL. */
const char *probe_opt_out(const probe_findings *findings, int mode);
/* The same for peer access in any mode. */
static inline const char *probe_peer_opt_out(const probe_findings *findings)
{
    return probe_opt_out(findings, ONEHOP_SHARING_FABRIC) &&
                   probe_opt_out(findings, ONEHOP_SHARING_VMM)
               ? probe_opt_out(findings, ONEHOP_SHARING_IPC)
               : NULL;
}

/* A bit for each mode that the settings allow two members. */
unsigned probe_allowed_modes(const probe_findings *findings, int a, int b);

/* How many GPUs the members have, and how many hosts. */
int probe_count_gpus(const probe_findings *findings);
int probe_count_hosts(const probe_findings *findings);

/* Whether the GPUs say that they are a simulator's, whose times mean nothing. */
bool probe_is_simulated(const probe_findings *findings);

/* "fabric", "vmm", "ipc", "host", "cpu", or "nccl" for ONEHOP_SHARING_NONE. */
const char *probe_mode_name(onehop_sharing mode);

/* outliers.c. Sets each pair's two `slow` flags. */
void probe_flag_outliers(probe_findings *findings);
/* Sorts them. Of an even count, the lower of the middle two. */
double probe_median(double *costs, int count);

/* Between two members of the survey's host; unknown otherwise. */
probe_pcie probe_pcie_between(const probe_findings *findings, int a, int b);

#endif
