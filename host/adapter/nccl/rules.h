/* What a program may have asked of NCCL that onehop cannot promise. Such a communicator is left to
 * NCCL. */
#ifndef OH_ADAPTER_NCCL_RULES_H
#define OH_ADAPTER_NCCL_RULES_H

#include <stdbool.h>
#include <stddef.h>

/* ncclConfig_t, of NCCL 2.32. A field that is not set is INT_MIN. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, trafficClass;
    const char *commName;
    int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
    int graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering, launchOrderImplicit;
    int numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} oh_nccl_config;

/* From any version's, or from NULL. */
oh_nccl_config oh_nccl_config_read(const void *given);

/* Whether NCCL orders the calls of a communicator with those of its splits. */
bool oh_splits_share(const oh_nccl_config *config);

/* On the thread that makes the communicator. Gives 0, or the number of a rule that stands in the
 * way, below OH_MOST_RULES, with the last error set. `takes_every_size`: no reduction will go to
 * NCCL for its size. */
int oh_find_rule(const oh_nccl_config *config, bool shares_with_parent, bool takes_every_size);
#define OH_MOST_RULES 16

#endif
