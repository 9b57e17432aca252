// With the CUDA runtime: onehop takes its pointers and streams as they are.
//
//     nvcc runtime.cu $(pkg-config --cflags --libs onehop) && onehop-run -n 8 ./a.out
#include <cstdio>

#include <onehop.h>

constexpr int count = 7168;

__global__ void fill(float *row)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    row[i] = i + 1;
}

static int fail(const char *message)
{
    std::fprintf(stderr, "%s\n", message);
    return 1;
}

int main()
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_info info = ONEHOP_INFO_INIT;
    onehop_comm *comm;
    cudaStream_t stream;
    float *row;
    float last;

    config.device = ONEHOP_DEVICE_LOCAL_RANK;
    if (onehop_comm_create(&config, &comm) || onehop_comm_info(comm, &info))
        return fail(onehop_last_error());
    if (cudaSetDevice(info.device) || cudaStreamCreate(&stream) ||
        cudaMalloc(&row, count * sizeof *row))
        return fail(cudaGetErrorString(cudaGetLastError()));

    fill<<<count / 256, 256, 0, stream>>>(row);
    if (onehop_all_reduce(row, row, count, ONEHOP_F32, ONEHOP_SUM, comm, stream))
        return fail(onehop_last_error());
    if (cudaMemcpyAsync(&last, row + count - 1, sizeof last, cudaMemcpyDeviceToHost, stream) ||
        cudaStreamSynchronize(stream))
        return fail(cudaGetErrorString(cudaGetLastError()));
    // A failure inside the kernel shows only now.
    if (onehop_comm_status(comm))
        return fail(onehop_last_error());

    std::printf("rank %d: the last sum is %g\n", info.rank, last);
    cudaFree(row);
    cudaStreamDestroy(stream);
    return onehop_comm_destroy(comm);
}
