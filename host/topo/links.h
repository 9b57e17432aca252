/* What NVML says of a GPU's NVLinks and of its NVLink domain. Needs no CUDA header. */
#ifndef OH_TOPO_LINKS_H
#define OH_TOPO_LINKS_H

#include <stdint.h>

#include "driver/nvml.h"
#include "topo/machine.h"

typedef enum { OH_UNKNOWN, OH_NO, OH_YES } oh_fact;

/* A PCI address with function 0, which names a GPU within its host. */
typedef uint64_t oh_pci;
#define OH_PCI(domain, bus, device) ((oh_pci)(domain) << 16 | (oh_pci)(bus) << 8 | (oh_pci)(device))

/* All zeros is "unknown". */
typedef struct {
    bool known;
    int active, down;
    /* Of the active links. The rest lead to a CPU, or carry no peer traffic. */
    int to_switches, to_gpus, to_unknown;
    oh_pci gpus[OH_NVML_NVLINK_MAX_LINKS]; /* the far end of each link to a GPU */
} oh_nvlinks;

/* The NVLink domain that spans hosts. All zeros is "unknown". */
typedef struct {
    oh_fact joined;
    bool pending; /* the fabric manager has yet to answer */
    unsigned char cluster[16];
    unsigned clique;
} oh_domain;

/* Both need oh_nvml_open to have succeeded. `architecture` is 90 for sm_90. */
void oh_nvlinks_ask(oh_nvml_device device, int architecture, oh_nvlinks *links);
void oh_domain_ask(oh_nvml_device device, oh_domain *domain);

/* How many of the links lead straight to that GPU. */
int oh_nvlinks_to(const oh_nvlinks *links, oh_pci gpu);

/* Between two GPUs of one host, given peer access: NVSWITCH, NVLINK, PCIE or UNKNOWN. */
oh_link_kind oh_nvlinks_between(const oh_nvlinks *a, oh_pci a_address, const oh_nvlinks *b,
                                oh_pci b_address);

/* A site may cut a domain into parts. `id` is NCCL_MNNVL_CLIQUE_ID, or "". */
void oh_domain_set_clique(oh_domain *domain, const char *id);

oh_fact oh_domain_same(const oh_domain *a, const oh_domain *b);

#endif
