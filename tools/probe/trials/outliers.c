/* A pair is judged against the pairs that are linked in the same way. */
#include <stdlib.h>

#include "tools/probe/trials/findings.h"

/* Of fewer figures than this, the median is one of the suspects. */
#define FEWEST_ALIKE 3
#define TOLERANCE 1.5

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* One bad GPU of four spoils half of the pairs, so a tie goes to the better side. */
double probe_median(double *costs, int count)
{
    qsort(costs, count, sizeof *costs, ascending);
    return costs[(count - 1) / 2];
}

static int kind_of(const probe_findings *findings, const probe_pair *pair)
{
    const probe_gpu *a = &findings->members[pair->a].gpu;
    const probe_gpu *b = &findings->members[pair->b].gpu;
    int detail = 0;

    if (pair->link == OH_LINK_NVLINK)
        detail = oh_nvlinks_to(&a->nvlinks, b->pci);
    else if (pair->link == OH_LINK_PCIE || pair->link == OH_LINK_HOST)
        detail = (int)probe_pcie_between(findings, pair->a, pair->b);
    return (int)pair->link << 16 | (int)pair->sharing << 8 | detail;
}

void probe_flag_outliers(probe_findings *findings)
{
    static int kinds[PROBE_MAX_PAIRS];
    static double latencies[PROBE_MAX_PAIRS], slownesses[PROBE_MAX_PAIRS];
    probe_pair *pairs = findings->pairs;

    for (int i = 0; i < findings->pair_count; i++)
        kinds[i] = pairs[i].timed ? kind_of(findings, &pairs[i]) : -1;
    /* Cores that share a cache are several times closer than others, and that is no fault. */
    for (int first = 0; findings->on_gpus && first < findings->pair_count; first++) {
        int kind = kinds[first];
        int count = 0;
        for (int i = first; kind >= 0 && i < findings->pair_count; i++) {
            if (kinds[i] == kind) {
                latencies[count] = pairs[i].latency_us;
                slownesses[count++] = 1 / pairs[i].bandwidth_gbps;
            }
        }
        if (count < FEWEST_ALIKE)
            continue;
        double latency = probe_median(latencies, count);
        double slowness = probe_median(slownesses, count);
        for (int i = first; i < findings->pair_count; i++) {
            if (kinds[i] == kind) {
                pairs[i].slow_latency = pairs[i].latency_us > TOLERANCE * latency;
                pairs[i].slow_bandwidth = 1 / pairs[i].bandwidth_gbps > TOLERANCE * slowness;
                kinds[i] = -1;
            }
        }
    }
}
