/* What can be learnt of one host without running anything on its GPUs. Plain records, in which zero
 * and "" mean unknown. */
#ifndef PROBE_SURVEY_SURVEY_H
#define PROBE_SURVEY_SURVEY_H

#include "base/error.h"
#include "base/settings.h"
#include "tools/origin.h"
#include "tools/probe/words.h"

#define PROBE_MAX_GPUS ONEHOP_MAX_RANKS
#define PROBE_MAX_CPU_RANKS 8
#define PROBE_HIDDEN (-1)

/* What lies between two GPUs on PCIe, by nvidia-smi's names. */
typedef enum { PCIE_UNKNOWN, PCIE_PIX, PCIE_PXB, PCIE_PHB, PCIE_NODE, PCIE_SYS } probe_pcie;

typedef struct {
    int index;   /* nvidia-smi's number */
    int ordinal; /* CUDA's in this process, or PROBE_HIDDEN */
    char uuid[48], model[OH_MODEL_BYTES];
    bool has_pci; /* without one, `pci` is only distinct from the others */
    oh_pci pci;
    int architecture;
    oh_nvlinks nvlinks;
    bool links_uncounted; /* a file gave their bandwidth, but not that of one link */
    oh_domain domain;
    oh_fact multicast; /* as advertised */
    oh_fact mig;
    oh_fact iommu;       /* it translates this GPU's addresses */
    oh_fact acs;         /* a bridge above this GPU sends peer traffic through the CPU */
    char acs_bridge[16]; /* the first such */
    char cpus[128], numa[48];
} probe_gpu;

typedef struct {
    bool from_file;
    char host[OH_HOST_BYTES], product[96], cpu_model[96];
    int cores, numa_nodes;

    int count;
    probe_gpu gpus[PROBE_MAX_GPUS];
    probe_pcie pcie[PROBE_MAX_GPUS][PROBE_MAX_GPUS];
    oh_fact access[PROBE_MAX_GPUS][PROBE_MAX_GPUS]; /* peer access, as advertised */
    bool has_pci_tree;
    int on_the_bus; /* NVIDIA GPUs, those withheld from us too */

    /* The rest is of this process, and not in a file. */
    int usable_cpus, usable_numa_nodes;
    char halves[768];                              /* the usable cores in two lists, as "0-3|4-7" */
    double cpu_quota;                              /* in CPUs; 0 if there is none */
    int spread_count, spread[PROBE_MAX_CPU_RANKS]; /* CPUs on distinct cores, far apart */
    bool container, imex_channel;
    int cuda_driver, nccl; /* versions */
    char driver_release[80];
    /* Why each cannot be had, or "". */
    char no_cuda[OH_MESSAGE_BYTES], no_nvml[OH_MESSAGE_BYTES], no_nccl[OH_MESSAGE_BYTES];
} probe_survey;

/* host.c. What is missing is recorded, and is no failure. Starts the CUDA driver. */
onehop_status probe_survey_host(const oh_settings *settings, probe_survey *survey);

/* file.c. From hwloc's XML; "-" is the standard input. */
onehop_status probe_survey_file(const char *path, probe_survey *survey);

/* By NVLinks alone, given peer access. */
static inline oh_link_kind probe_nvlink_between(const probe_gpu *a, const probe_gpu *b)
{
    return oh_nvlinks_between(&a->nvlinks, a->pci, &b->nvlinks, b->pci);
}

/* For the parts of a survey */

/* host.c. A new GPU, hidden and at no address; or NULL, past the limit. */
probe_gpu *probe_add_gpu(probe_survey *survey);
/* Numbers them as nvidia-smi does, by address. Call it before filling in any pair. */
void probe_sort_gpus(probe_survey *survey);

/* cuda.c. The first adds the GPUs that NVML has not shown. */
onehop_status probe_ask_cuda(probe_survey *survey);
void probe_ask_peer_access(probe_survey *survey);

/* linux.c. Linux's part: the IOMMU, ACS, IMEX channels and a container's limits. */
void probe_ask_linux(probe_survey *survey);

#endif
