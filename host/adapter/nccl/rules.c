#include "adapter/nccl/rules.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "adapter/nccl/real.h"
#include "base/nccl_settings.h"
#include "driver/cuda.h"

#define UNSET INT_MIN
#define CONFIG_MAGIC 0xcafebeef
/* The most that a kernel of onehop's has. */
#define MOST_BLOCKS 64

oh_nccl_config oh_nccl_config_read(const void *given)
{
    oh_nccl_config config = {.maxCTAs = UNSET,
                             .splitShare = UNSET,
                             .shrinkShare = UNSET,
                             .graphUsageMode = UNSET,
                             .launchOrderImplicit = UNSET,
                             .nvlsHostMode = UNSET};
    const oh_nccl_config *theirs = given;

    if (theirs && theirs->magic == CONFIG_MAGIC)
        memcpy(&config, given, MIN(theirs->size, sizeof config));
    return config;
}

/* As in NCCL, a variable overrides the config. */
static bool is_on(const char *variable, int configured)
{
    const int64_t value = oh_nccl_number(variable, configured);

    return value && value != UNSET;
}

bool oh_splits_share(const oh_nccl_config *config)
{
    return is_on("NCCL_COMM_SPLIT_SHARE_RESOURCES", config->splitShare);
}

static bool is_set(const char *variable)
{
    oh_nccl_value value;

    return oh_nccl_setting(variable, &value);
}

static bool is_one(const char *variable)
{
    const char *value = getenv(variable);

    return value && strtol(value, NULL, 10) == 1;
}

static bool limits_blocks(const char *variable, int configured)
{
    const int64_t limit = oh_nccl_number(variable, configured);

    return limit > 0 && limit < MOST_BLOCKS;
}

/* NCCL works in whichever context is current, and onehop in the primary one. */
static bool is_in_other_context(void)
{
    CUcontext current = NULL;
    CUcontext primary = NULL;
    CUdevice device;
    unsigned flags;
    int is_active = 0;

    if (oh_cuda_open() || oh_cu.CtxGetCurrent(&current) || !current ||
        oh_cu.CtxGetDevice(&device) || oh_cu.DevicePrimaryCtxGetState(device, &flags, &is_active))
        return false;
    if (is_active && oh_cu.DevicePrimaryCtxRetain(&primary, device) == CUDA_SUCCESS)
        oh_cu.DevicePrimaryCtxRelease(device);
    return current != primary;
}

int oh_find_rule(const oh_nccl_config *config, bool shares_with_parent, bool takes_every_size)
{
    const struct {
        bool applies;
        const char *reason;
    } rules[] = {
        {oh_real.version < OH_NCCL_OLDEST, "the drop-in needs NCCL 2.18 or later"},
        {oh_real.version >= OH_NCCL_FIRST_UNKNOWN,
         "this NCCL is newer than the drop-in, and may have calls that it cannot keep in order"},
        {!takes_every_size && oh_nccl_is_pinned(),
         "NCCL_ALGO, NCCL_PROTO or VLLM_BATCH_INVARIANT pins its arithmetic, which must not change "
         "with the size. ONEHOP_FALLBACK=never gives every size to onehop instead"},
        {is_on("NCCL_LAUNCH_ORDER_IMPLICIT", config->launchOrderImplicit),
         "NCCL_LAUNCH_ORDER_IMPLICIT or launchOrderImplicit orders its calls with those of other "
         "communicators"},
        {is_one("CUDA_DEVICE_MAX_CONNECTIONS") || is_one("CUDA_LAUNCH_BLOCKING"),
         "with CUDA_DEVICE_MAX_CONNECTIONS=1 or CUDA_LAUNCH_BLOCKING=1, onehop's kernels cannot "
         "run beside NCCL's"},
        {shares_with_parent, "splitShare or NCCL_COMM_SPLIT_SHARE_RESOURCES orders its calls with "
                             "its parent's, whose later calls go to NCCL too"},
        {is_on("NCCL_COMM_SHRINK_SHARE_RESOURCES", config->shrinkShare),
         "shrinkShare or NCCL_COMM_SHRINK_SHARE_RESOURCES orders its calls with its children's"},
        {(config->graphUsageMode == 0 || config->graphUsageMode == 1) &&
             !is_set("NCCL_GRAPH_MIXING_SUPPORT"),
         "graphUsageMode keeps event nodes out of its graphs. NCCL_GRAPH_MIXING_SUPPORT=0 does so "
         "for onehop too"},
        {limits_blocks("NCCL_MAX_CTAS", config->maxCTAs) ||
             limits_blocks("NCCL_MAX_NCHANNELS", UNSET),
         "maxCTAs, NCCL_MAX_CTAS or NCCL_MAX_NCHANNELS allows fewer blocks than onehop's kernels "
         "may take"},
        {config->nvlsHostMode > 0 && oh_nccl_number("NCCL_NVLS_ENABLE", 2),
         "nvlsHostMode turns multicast off. NCCL_NVLS_ENABLE=0 does so for onehop too"},
        {is_in_other_context(),
         "it is made in a green context, or another that is not the device's primary one"},
    };
    _Static_assert(sizeof rules / sizeof *rules < OH_MOST_RULES, "too many rules");

    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++)
        if (rules[i].applies)
            return oh_fail((int)i + 1, "%s", rules[i].reason);
    return 0;
}
