/* A rank dies during creation, at its first use of a driver call. */
#include "test/faults/scenario.h"
#include "test/faults/tamper.h"
#include "test/support/survivors.h"

static void connect_while_a_rank_dies(rank *self, const scenario *given)
{
    onehop_config config = bare_config(self, self->number);
    CUcontext context = NULL;
    CUcontext popped = NULL;

    /* The application's context must come through without a fault. */
    CHECK_CU(self, DevicePrimaryCtxRetain, &context, self->number);
    if (self->number == 1)
        die_in(self, given->call);
    /* Its kernel pushes into the buffer of rank 0, which has given up by then. */
    if (self->number == 2)
        delay_next_launch(200);
    CHECK_STATUS(self, onehop_comm_create(&config, &self->comm), ONEHOP_ERR_PEER_LOST, "rank 1");
    check_death_was_prompt(self);
    CHECK_CU(self, CtxPushCurrent, context);
    CHECK_CU(self, CtxSynchronize);
    CHECK_CU(self, CtxPopCurrent, &popped);
    CHECK_CU(self, DevicePrimaryCtxRelease, self->number);
}

#define DEATH(mode, name)                                                                          \
    {                                                                                              \
        "a rank that dies in " name " with " mode " is named", connect_while_a_rank_dies, 3,       \
            "ONEHOP_SHARING=" mode, .call = (name)                                                 \
    }

const scenario death_scenarios[] = {
    DEATH("auto", "cuModuleLoadData"),
    DEATH("vmm", "cuMemCreate"),
    DEATH("vmm", "cuMemImportFromShareableHandle"),
    DEATH("vmm", "cuLaunchKernelEx"),
    DEATH("vmm", "cuMulticastAddDevice"),
    DEATH("vmm", "cuMulticastBindMem"),
    DEATH("ipc", "cuIpcOpenMemHandle"),
    DEATH("ipc", "cuMemsetD32Async"),
    DEATH("ipc", "cuLaunchKernelEx"),
    DEATH("host", "cuMemHostRegister"),
    DEATH("host", "cuLaunchKernelEx"),
    {0},
};
