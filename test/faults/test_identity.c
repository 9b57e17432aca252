/* An ordinal means something else in each process. */
#include <stdio.h>
#include <stdlib.h>

#include "test/faults/scenario.h"

#define SEES(devices) "CUDA_VISIBLE_DEVICES=" devices
#define UUID(digit) "GPU-51d0000" digit "-0000-4000-8000-00000000000" digit

static void connect_on(rank *self, const scenario *given, int asked, int ordinal)
{
    onehop_config config = bare_config(self, asked);

    connect_as_expected(self, given, &config);
    if (!self->comm)
        return;
    CHECK(self, rank_info(self).device == ordinal);
    device_open(self, ordinal);
    check_calls(self);
}

static void connect_on_ordinal_0(rank *self, const scenario *given)
{
    connect_on(self, given, 0, 0);
}

static void connect_on_local_rank(rank *self, const scenario *given)
{
    int per_host = given->ranks / (given->hosts ?: 1);

    connect_on(self, given, ONEHOP_DEVICE_LOCAL_RANK, self->number % per_host);
}

static void connect_on_the_only_device(rank *self, const scenario *given)
{
    connect_on(self, given, ONEHOP_DEVICE_LOCAL_RANK, 0);
}

/* The communicator holds ranks 2, 3 and so on of a job of eight. */
static void connect_as_part_of_a_job(rank *self, const scenario *given)
{
    char number[16];

    snprintf(number, sizeof number, "%d", self->number + 2);
    setenv("ONEHOP_RANK", number, 1);
    connect_on(self, given, ONEHOP_DEVICE_LOCAL_RANK, self->number + 2);
}

const scenario identity_scenarios[] = {
    {"ranks that a launcher's one task has started take a device each", connect_on_local_rank, 2,
     "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0", SHARES_BY(VMM)},
    {"reordered devices keep their links", connect_and_call, 2,
     SEES("3,1") " CUDASIM_BROKEN_LINK=0-1", SHARES_BY(VMM)},
    {"a broken link between reordered devices is named by rank", connect_and_call, 3,
     SEES("3,0,1") " CUDASIM_BROKEN_LINK=1-3",
     SHARES_BY(HOST, "stores from rank 2 did not reach rank 0"), .is_long = true},
    {"devices may be listed by UUID", connect_and_call, 3,
     SEES(UUID("6") "," UUID("2") "," UUID("4")), WITH_MULTICAST(VMM)},
    {"equal ordinals may be different devices", connect_on_ordinal_0, 2,
     .own = {SEES("0,1"), SEES("1,0")}, SHARES_BY(VMM)},
    {"equal ordinals may lack peer access", connect_on_ordinal_0, 2, "CUDASIM_MACHINE=pcie-nop2p",
     .own = {SEES("0,1"), SEES("1,0")}, SHARES_BY(HOST, "no peer access to rank 1")},
    {"different ordinals may be one device, which needs no peer access", connect_and_call, 2,
     "CUDASIM_MACHINE=pcie-nop2p", .own = {SEES("2,3"), SEES("3,2")}, SHARES_BY(VMM)},
    {"two ranks on one device do without multicast", connect_and_call, 3, SEES("4,5"),
     SHARES_BY(VMM, "rank 2: it shares its GPU with rank 0")},
    {"each rank may see only its own device", connect_on_the_only_device, 3,
     .own = {SEES("5"), SEES(UUID("0")), SEES("2")}, WITH_MULTICAST(VMM)},
    {"hidden peers without peer access lead to host memory", connect_on_the_only_device, 2,
     "CUDASIM_MACHINE=pcie-nop2p", .own = {SEES("0"), SEES("1")}, SHARES_BY(HOST)},
    {"the local rank starts from 0 on each host", connect_on_local_rank, 4, "CUDASIM_MACHINE=nvl16",
     WITH_MULTICAST(FABRIC), .hosts = 2},
    {"the local rank of a sub-group is the launcher's", connect_as_part_of_a_job, 2,
     "ONEHOP_WORLD_SIZE=8 ONEHOP_JOB=faults", SHARES_BY(VMM)},
    {"a local rank past the last device fails all ranks", connect_on_local_rank, 3, SEES("0,1"),
     FAILS_WITH(ARGUMENT, "rank 2: there is no CUDA device 2", "sees 2")},
    {"a rank that sees no device fails all ranks", connect_on_local_rank, 2,
     .own = {[1] = SEES("")}, FAILS_WITH(CUDA, "rank 1", "CUDA_ERROR_NO_DEVICE")},
    {0},
};
