#include "bench/cuda/gpu.h"

#include <stdio.h>
#include <string.h>

onehop_status bench_load_kernels(const unsigned char *fatbin, int count, const char *const *names,
                                 CUmodule *module, CUfunction *kernels)
{
    OH_TRY(OH_CU(ModuleLoadData, module, fatbin));
    for (int i = 0; i < count; i++) {
        OH_TRY(OH_CU(ModuleGetFunction, &kernels[i], *module, names[i]));
        OH_TRY(OH_CU(FuncLoad, kernels[i]));
    }
    return ONEHOP_OK;
}

onehop_status bench_allocate_mapped(size_t bytes, void **host, CUdeviceptr *device)
{
    OH_TRY(OH_CU(MemHostAlloc, host, bytes, CU_MEMHOSTALLOC_DEVICEMAP));
    memset(*host, 0, bytes);
    return OH_CU(MemHostGetDevicePointer, device, *host, 0);
}

onehop_status bench_launch(CUfunction kernel, bench_grid grid, void **arguments, CUstream stream)
{
    CUlaunchAttribute dependent = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                   .value.programmaticStreamSerializationAllowed = 1};
    const CUlaunchConfig config = {
        .gridDimX = grid.blocks,
        .gridDimY = grid.rows,
        .gridDimZ = 1,
        .blockDimX = grid.threads,
        .blockDimY = 1,
        .blockDimZ = 1,
        .hStream = stream,
        .attrs = &dependent,
        .numAttrs = grid.dependent,
    };

    return OH_CU(LaunchKernelEx, &config, kernel, arguments, NULL);
}

typedef struct {
    CUuuid gpu;
    char nccl_host[256];
} identity;

static onehop_status identify(int ordinal, identity *mine)
{
    const char *nccl_host = oh_environment("NCCL_HOSTID");
    CUdevice device;

    snprintf(mine->nccl_host, sizeof mine->nccl_host, "%s", nccl_host ? nccl_host : "");
    OH_TRY(OH_CU(DeviceGet, &device, ordinal));
    return OH_CU(DeviceGetUuid, &mine->gpu, device);
}

onehop_status bench_find_placement(const oh_world *world, bench_placement *placement)
{
    identity mine = {0};
    identity all[ONEHOP_MAX_RANKS];

    OH_TRY(oh_agree(world, identify(world->device, &mine)));
    OH_TRY(oh_team_all_gather(world->team, &mine, all, sizeof mine));
    *placement = (bench_placement){.most_sharing = 1, .one_process = true, .uuid = mine.gpu};
    for (int rank = 0; rank < world->world_size; rank++) {
        int sharing = 1;
        for (int earlier = 0; earlier < rank; earlier++) {
            if (memcmp(&all[earlier].gpu, &all[rank].gpu, sizeof mine.gpu))
                continue;
            sharing++;
            placement->nccl_sees_shared_gpu |=
                strcmp(all[earlier].nccl_host, all[rank].nccl_host) == 0;
        }
        placement->gpus += sharing == 1;
        if (sharing > placement->most_sharing)
            placement->most_sharing = sharing;
        placement->one_process &= oh_team_same_process(world->team, rank);
    }
    return ONEHOP_OK;
}
