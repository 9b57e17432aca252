/* The end of a tensor-parallel layer in one kernel: all-reduce, residual add and RMSNorm, with a
 * process for each GPU.
 *
 *     onehop-run -n 2 build/examples/gpu_rmsnorm */
#include "check.h"

#define ROWS 2
#define HIDDEN_SIZE 4096
#define COUNT (ROWS * HIDDEN_SIZE)

/* Device memory that holds `even` and `odd` by turns. */
static void *make_tensor(size_t count, float even, float odd, CUstream stream)
{
    static float values[COUNT];
    CUdeviceptr tensor;

    for (size_t i = 0; i < count; i++)
        values[i] = i % 2 ? odd : even;
    check_cuda(cuMemAlloc(&tensor, count * sizeof(float)));
    check_cuda(cuMemcpyHtoDAsync(tensor, values, count * sizeof(float), stream));
    check_cuda(cuStreamSynchronize(stream));
    return (void *)tensor;
}

static CUstream open_stream(int ordinal)
{
    CUdevice device;
    CUcontext context;
    CUstream stream;

    check_cuda(cuDeviceGet(&device, ordinal));
    check_cuda(cuDevicePrimaryCtxRetain(&context, device));
    check_cuda(cuCtxSetCurrent(context));
    check_cuda(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

int main(void)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_info info = ONEHOP_INFO_INIT;
    onehop_comm *comm;

    check_cuda(cuInit(0));
    config.device = ONEHOP_DEVICE_LOCAL_RANK;
    check(onehop_comm_create(&config, &comm));
    check(onehop_comm_info(comm, &info));
    CUstream stream = open_stream(info.device);

    /* Both tensors are updated in place, as a transformer layer would have it. */
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;
    norm.rows = ROWS;
    norm.hidden_size = HIDDEN_SIZE;
    norm.dtype = ONEHOP_F32;
    norm.input = norm.output = make_tensor(COUNT, (float)info.rank, 1, stream);
    norm.residual_in = norm.residual_out = make_tensor(COUNT, 2, -6, stream);
    norm.weight = make_tensor(HIDDEN_SIZE, 1, 0.5F, stream);
    check(onehop_all_reduce_rmsnorm(&norm, comm, stream));
    check_cuda(cuStreamSynchronize(stream));
    check(onehop_comm_status(comm));

    float residual[2];
    float output[2];
    check_cuda(cuMemcpyDtoH(residual, (CUdeviceptr)norm.residual_out, sizeof residual));
    check_cuda(cuMemcpyDtoH(output, (CUdeviceptr)norm.output, sizeof output));
    printf("rank %d: residual %g %g, output %.4f %.4f\n", info.rank, residual[0], residual[1],
           output[0], output[1]);

    check(onehop_comm_destroy(comm));
    return 0;
}
