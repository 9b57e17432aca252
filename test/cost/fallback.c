/* Makes calls that go to NCCL on 2 simulated GPUs, and prints what onehop's own kernels cost them,
 * as JSON. The simulated NCCL runs no PTX, so the meter sees only ours. */
#include "base/clock.h"
#include "driver/cuda.h"
#include "test/cost/sums.h"
#include "test/sim/ptx/meter.h"

#include <dlfcn.h>
#include <err.h>
#include <stdio.h>

enum { RANKS = 2, CALLS = 100, COUNT = 2048, MOST_LAUNCHES = 4 * RANKS * CALLS };

int main(void)
{
    static ptx_counts launches[MOST_LAUNCHES];
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    __typeof__(ptx_meter_start) *start = driver ? dlsym(driver, "ptx_meter_start") : NULL;
    onehop_comm *comms[RANKS];
    CUcontext contexts[RANKS];
    CUdeviceptr data[RANKS];

    if (!start)
        errx(1, "libcuda.so.1 is not the simulator: set LD_LIBRARY_PATH=build/sim");
    __typeof__(ptx_meter_stop) *stop = dlsym(driver, "ptx_meter_stop");
    require(onehop_comm_create_all(NULL, RANKS, NULL, comms));
    for (int rank = 0; rank < RANKS; rank++) {
        require(OH_CU(DevicePrimaryCtxRetain, &contexts[rank], rank));
        require(OH_CU(CtxSetCurrent, contexts[rank]));
        require(OH_CU(MemAlloc, &data[rank], COUNT * sizeof(int32_t)));
        require(OH_CU(MemsetD32Async, data[rank], 0, COUNT, NULL));
    }

    const int64_t began = oh_now_ns();
    start();
    for (int call = 0; call < CALLS; call++) {
        require(onehop_group_start());
        for (int rank = 0; rank < RANKS; rank++)
            require(onehop_all_reduce((void *)data[rank], (void *)data[rank], COUNT, ONEHOP_I32,
                                      ONEHOP_SUM, comms[rank], NULL));
        require(onehop_group_end());
    }
    for (int rank = 0; rank < RANKS; rank++) {
        require(OH_CU(CtxSetCurrent, contexts[rank]));
        require(OH_CU(CtxSynchronize));
    }
    const size_t count = stop(launches, MOST_LAUNCHES);
    const double seconds = (double)(oh_now_ns() - began) / 1e9;

    onehop_info info = ONEHOP_INFO_INIT;
    unsigned ours = 0, blocks = 0, reading = 0;
    require(onehop_comm_info(comms[0], &info));
    for (size_t i = 0; i < count && i < MOST_LAUNCHES; i++) {
        if (launches[i].device != 0)
            continue;
        ours++;
        blocks += launches[i].blocks;
        reading += launches[i].host_read_bytes > 0;
    }
    return printf("{\"calls\": %d, \"launches\": %u, \"blocks\": %u, \"reading_host\": %u, "
                  "\"seconds\": %f}\n",
                  (int)info.path_calls[ONEHOP_PATH_NCCL], ours, blocks, reading, seconds) < 0;
}
