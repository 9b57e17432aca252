/* One rank is refused a feature, and all step down together. */
#include <errno.h>
#include <sys/socket.h>

#include "test/faults/scenario.h"

#define REFUSED(calls) ("CUDASIM_FAIL=" calls)

static bool refuses_descriptors;

ssize_t __real_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags);

ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags)
{
    if (!refuses_descriptors || !message->msg_controllen)
        return __real_sendmsg(fd, message, flags);
    errno = EPERM;
    return -1;
}

static void connect_while_rank_1_passes_no_descriptor(rank *self, const scenario *given)
{
    refuses_descriptors = self->number == 1;
    connect_and_call(self, given);
}

static CUresult be_cuda_12_8(int *version)
{
    *version = 12080;
    return CUDA_SUCCESS;
}

static void connect_on_an_old_driver(rank *self, const scenario *given)
{
    oh_cu.DriverGetVersion = be_cuda_12_8;
    connect_and_call(self, given);
}

const scenario refusal_scenarios[] = {
    {"a driver too old for the kernels is named", connect_on_an_old_driver, 2,
     REFUSED("cuModuleLoadData:CUDA_ERROR_INVALID_IMAGE"),
     FAILS_WITH(UNSUPPORTED, "the driver is for CUDA 12.8", "Install driver 580")},
    {"a refused multicast bind leaves unicast", connect_and_call, 8,
     .own = {[5] = REFUSED("cuMulticastBindMem")},
     SHARES_BY(VMM, "not using multicast: rank 5: cuMulticastBindMem failed")},
    {"no rank binds after one could not add its device", connect_and_call, 3,
     .own = {[2] = REFUSED("cuMulticastAddDevice")},
     SHARES_BY(VMM, "rank 2: cuMulticastAddDevice failed")},
    {"a refused multicast object leaves unicast", connect_and_call, 3,
     .own = {REFUSED("cuMulticastCreate")}, SHARES_BY(VMM, "rank 0: cuMulticastCreate failed")},
    {"a refused fabric export leaves descriptors", connect_and_call, 3, "CUDASIM_MACHINE=nvl16",
     .own = {[1] = REFUSED("cuMemExportToShareableHandle:CUDA_ERROR_NOT_PERMITTED@1")},
     WITH_MULTICAST(VMM, "not using fabric: rank 1: cuMemExportToShareableHandle failed")},
    {"a refused fabric export between hosts is an error", connect_and_call, 2,
     "CUDASIM_MACHINE=nvl16",
     .own = {[1] = REFUSED("cuMemExportToShareableHandle:CUDA_ERROR_NOT_PERMITTED")},
     FAILS_WITH(UNSUPPORTED, "rank 1: cuMemExportToShareableHandle", "CUDA_ERROR_NOT_PERMITTED"),
     .hosts = 2},
    {"descriptors that do not pass leave cudaIpc", connect_while_rank_1_passes_no_descriptor, 3,
     SHARES_BY(IPC, "the buffer of rank 1: its descriptor did not arrive")},
    {"a refused import leaves plain pointers within a process", connect_and_call, 3,
     REFUSED("cuMemImportFromShareableHandle@4"), SHARES_BY(IPC), .layout = LAYOUT_ONE_THREAD},
    {"a refused cudaIpc open leaves host memory", connect_and_call, 3,
     .own = {REFUSED("cuMemCreate"), REFUSED("cuIpcOpenMemHandle@2")},
     SHARES_BY(HOST, "not using ipc: rank 1: cannot map the buffer of rank 2")},
    {"a refused launch is named, and not taken for a broken link", connect_and_call, 3,
     .own = {[2] = REFUSED("cuLaunchKernelEx@1")},
     SHARES_BY(IPC, "not using vmm: rank 2: cuLaunchKernelEx failed")},
    {"a rank that is refused every mode fails all, with each reason", connect_and_call, 3,
     .own = {[1] = REFUSED("cuMemMap,cuIpcOpenMemHandle,cuMemHostRegister@2")},
     FAILS_WITH(UNSUPPORTED, "cuIpcOpenMemHandle failed", "cuMemHostRegister failed")},
    {0},
};
