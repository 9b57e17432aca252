/* An ordinary CUDA program, which knows nothing of the simulator. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

extern "C" {
#include <cmocka.h>
}

#define OK(call) assert_int_equal(call, cudaSuccess)

enum { BLOCKS = 3, THREADS = 64, COUNT = BLOCKS * THREADS };

struct line {
    char offset;
    double slope;
};

/* Adds a line to the data, each block's part reversed through dynamic shared memory. */
template <typename T>
__global__ void add_line(T *data, line added)
{
    extern __shared__ int staged[];
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    staged[threadIdx.x] = added.offset + (int)(added.slope * index);
    __syncthreads();
    data[index] += staged[blockDim.x - 1 - threadIdx.x];
}

static int *new_data()
{
    int *data;
    OK(cudaMalloc(&data, COUNT * sizeof *data));
    OK(cudaMemset(data, 0, COUNT * sizeof *data));
    return data;
}

static void add(int *data, cudaStream_t stream)
{
    add_line<<<BLOCKS, THREADS, THREADS * sizeof(int), stream>>>(data, line{5, 2.0});
    OK(cudaGetLastError());
}

static void expect_added(const int *data, int times)
{
    int result[COUNT];
    OK(cudaMemcpy(result, data, sizeof result, cudaMemcpyDeviceToHost));
    for (int i = 0; i < COUNT; i++)
        assert_int_equal(result[i], times * (5 + 2 * (i ^ (THREADS - 1))));
}

static void kernels_run_on_each_device(void **)
{
    for (int device = 0; device < 2; device++) {
        int current;
        OK(cudaSetDevice(device));
        OK(cudaGetDevice(&current));
        assert_int_equal(current, device);
        int *data = new_data();
        add(data, 0);
        expect_added(data, 1);
        OK(cudaFree(data));
    }
}

static void a_kernel_can_be_loaded_during_a_capture(void **)
{
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaSetDevice(2));
    int *data = new_data();
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    add(data, stream);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    for (int i = 0; i < 3; i++)
        OK(cudaGraphLaunch(executable, stream));
    expect_added(data, 3);
}

static void an_error_is_kept_until_it_is_read(void **)
{
    assert_int_equal(cudaSetDevice(99), cudaErrorInvalidDevice);
    OK(cudaSetDevice(0));
    assert_int_equal(cudaPeekAtLastError(), cudaErrorInvalidDevice);
    assert_int_equal(cudaGetLastError(), cudaErrorInvalidDevice);
    OK(cudaGetLastError());
}

static void a_fault_lasts_until_the_device_is_reset(void **)
{
    OK(cudaSetDevice(3));
    int *old = new_data();
    add(old + 1, 0);
    assert_int_equal(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
    assert_int_equal(cudaFree(old), cudaErrorIllegalAddress);
    OK(cudaDeviceReset());
    assert_int_equal(cudaFree(old), cudaErrorInvalidValue);
    cudaGetLastError();
    int *data = new_data();
    add(data, 0);
    expect_added(data, 1);
}

static void a_device_describes_itself(void **)
{
    cudaDeviceProp properties;
    OK(cudaGetDeviceProperties(&properties, 7));
    assert_int_equal(properties.major, 9);
    assert_int_equal(properties.uuid.bytes[15], 7);
    assert_true(properties.totalGlobalMem > 1 << 30);
}

int main()
{
    const CMUnitTest tests[] = {
        cmocka_unit_test(kernels_run_on_each_device),
        cmocka_unit_test(a_kernel_can_be_loaded_during_a_capture),
        cmocka_unit_test(an_error_is_kept_until_it_is_read),
        cmocka_unit_test(a_fault_lasts_until_the_device_is_reset),
        cmocka_unit_test(a_device_describes_itself),
    };
    return cmocka_run_group_tests_name("simulated runtime", tests, NULL, NULL) != 0;
}
