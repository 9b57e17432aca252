/* What a site or an application has decided: links that are off, an old driver, a divided GPU. */
#include "test/faults/scenario.h"

#define MACHINE(name) "CUDASIM_MACHINE=" name " "

#if CUDA_VERSION >= 13000
#define OLD_DRIVER "CUDASIM_CUDA_VERSION=12040"
#define CURE "driver 580"
#else
#define OLD_DRIVER "CUDASIM_CUDA_VERSION=11080"
#define CURE "driver 550"
#endif

static void decline_with_an_old_driver(rank *self, const scenario *given)
{
    onehop_config config = rank_config(self);
    call one = {ALL_REDUCE, 100, ONEHOP_F32};

    config.fallback = ONEHOP_FALLBACK_DECLINE;
    connect_as_expected(self, given, &config);
    calls_place(self, &one, 1);
    CHECK_STATUS(self, call_start(self, &one), ONEHOP_ERR_UNSUPPORTED, "rank 1: the driver is for",
                 CURE);
}

static void fall_back_with_an_old_driver(rank *self, const scenario *given)
{
    call one = {ALL_REDUCE, 100, ONEHOP_I32};

    connect_with_fallback(self, given);
    CHECK(self, log_says("the PTX is newer than the driver"));
    calls_run(self, &one, 1);
    CHECK(self, rank_info(self).path_calls[ONEHOP_PATH_NCCL] == 1);
}

static void leave_the_order_to_nccl(rank *self, const scenario *given)
{
    call one = {ALL_REDUCE, 100, ONEHOP_I32};

    connect_with_fallback(self, given);
    calls_run(self, &one, 1);
    CHECK(self, rank_info(self).path_calls[ONEHOP_PATH_NCCL] == 1);
}

static CUstream green_stream;
static PFN_cuLaunchKernelEx_v11060 real_launch;

static CUresult find_green(CUstream stream, CUgreenCtx *context)
{
    *context = stream == green_stream ? (CUgreenCtx)&green_stream : NULL;
    return CUDA_SUCCESS;
}

static CUresult launch_unless_green(const CUlaunchConfig *config, CUfunction kernel,
                                    void **parameters, void **extra)
{
    return config->hStream == green_stream ? CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
                                           : real_launch(config, kernel, parameters, extra);
}

/* The simulator has no green contexts, so the driver's answers are replaced. */
static void call_on_a_green_stream(rank *self, const scenario *given)
{
    const onehop_config config = rank_config(self);
    call one = {ALL_REDUCE, 100, ONEHOP_F32};

    connect_as_expected(self, given, &config);
    green_stream = self->stream;
    real_launch = oh_cu.LaunchKernelEx;
    oh_cu.StreamGetGreenCtx = find_green;
    oh_cu.LaunchKernelEx = launch_unless_green;
    check_calls(self);
    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    graph made = calls_capture(self, &one, 1);
    graph_launch(self, &made);
    calls_check(self, &one, 1);
    graph_destroy(self, &made);
}

static PFN_cuMemSetAccess_v10020 real_set_access;

/* The first mapping is the rank's own buffer. */
static CUresult withhold_access(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access,
                                size_t count)
{
    static int mappings;

    return mappings++ ? CUDA_SUCCESS : real_set_access(address, bytes, access, count);
}

/* The fault is the simulator's own, and leaves a dead context that cannot be cleaned up. */
static void connect_over_a_link_that_faults(rank *self, const scenario *given)
{
    const onehop_config config = rank_config(self);

    real_set_access = oh_cu.MemSetAccess;
    if (self->number == 1)
        oh_cu.MemSetAccess = withhold_access;
    connect_as_expected(self, given, &config);
    CHECK(self, !log_says("not using vmm"));
    rank_meet(self);
    rank_kill(self, self->number);
}

const scenario site_scenarios[] = {
    {"site: NCCL_P2P_DISABLE=2 means nothing, as in NCCL", connect_and_call, 2,
     "NCCL_P2P_DISABLE=2", SHARES_BY(VMM)},
    {"site: NCCL_P2P_LEVEL=NVL allows NVLink", connect_and_call, 2,
     MACHINE("nvlink-pairs") "NCCL_P2P_LEVEL=NVL", SHARES_BY(VMM)},
    {"site: NCCL_P2P_LEVEL=NVL rules out PCIe", connect_and_call, 3,
     MACHINE("nvlink-pairs") "NCCL_P2P_LEVEL=NVL",
     SHARES_BY(HOST, "rank 2 is further away than NCCL_P2P_LEVEL")},
    {"site: NCCL_P2P_LEVEL=PIX allows one switch", connect_and_call, 2,
     MACHINE("pcie-p2p") "NCCL_P2P_LEVEL=PIX", SHARES_BY(VMM)},
    {"site: NCCL_P2P_LEVEL=3 rules out the other socket", connect_and_call, 3,
     MACHINE("pcie-p2p") "NCCL_P2P_LEVEL=3", SHARES_BY(HOST, "NCCL_P2P_LEVEL")},
    {"site: NCCL_NVLS_ENABLE=0 in a file rules out multicast", connect_and_call, 3,
     .own = {[2] = "NCCL_CONF_FILE=test/faults/nccl.conf"},
     SHARES_BY(VMM, "rank 2: NCCL_NVLS_ENABLE is 0")},
    {"site: NCCL_CUMEM_ENABLE=0 leaves cudaIpc", connect_and_call, 3, "NCCL_CUMEM_ENABLE=0",
     SHARES_BY(IPC, "NCCL_CUMEM_ENABLE is 0")},
    {"site: NCCL_MNNVL_ENABLE=0 rules out NVLink between hosts", connect_and_call, 2,
     MACHINE("nvl16") "NCCL_MNNVL_ENABLE=0", FAILS_WITH(UNSUPPORTED, "NCCL_MNNVL_ENABLE is 0"),
     .hosts = 2},
    {"site: NCCL_MNNVL_CLIQUE_ID cuts a domain",
     connect_and_call,
     2,
     MACHINE("nvl16"),
     {"NCCL_MNNVL_CLIQUE_ID=5", "NCCL_MNNVL_CLIQUE_ID=6"},
     FAILS_WITH(UNSUPPORTED, "not in the same NVLink domain"),
     .hosts = 2},
    {"site: NCCL_SHM_DISABLE rules out host memory", connect_and_call, 2,
     MACHINE("pcie-nop2p") "NCCL_SHM_DISABLE=1",
     FAILS_WITH(UNSUPPORTED, "NCCL_SHM_DISABLE is set")},
    {"site: with NCCL_LAUNCH_ORDER_IMPLICIT every call goes to NCCL", leave_the_order_to_nccl, 2,
     .own = {[1] = "NCCL_LAUNCH_ORDER_IMPLICIT=1"}, SHARES_BY(NONE, "NCCL_LAUNCH_ORDER_IMPLICIT")},
    {"site: with an old driver every call is declined, and the cure is named",
     decline_with_an_old_driver, 2, .own = {[1] = OLD_DRIVER}, SHARES_BY(NONE)},
    {"site: with an old driver every call goes to NCCL, and the cure is named",
     fall_back_with_an_old_driver, 2, .own = {[1] = OLD_DRIVER}, SHARES_BY(NONE, CURE)},
    {"site: kernels stay off a green context's stream", call_on_a_green_stream, 2, SHARES_BY(VMM)},
    {"site: a link that faults is named, with the cure, and no other is tried",
     connect_over_a_link_that_faults, 2,
     FAILS_WITH(CUDA, "a link faulted when rank 1 stored", "NCCL_P2P_DISABLE=1")},
    {0},
};
