#include "bench/count_gpus.h"

#include <sys/mman.h>

#include "driver/cuda.h"
#include "tools/children.h"

onehop_status bench_count_gpus(int *count)
{
    OH_TRY(oh_cuda_open());
    OH_TRY(OH_CU(DeviceGetCount, count));
    return *count ? ONEHOP_OK : oh_fail(ONEHOP_ERR_CUDA, "the CUDA driver shows no GPU");
}

static onehop_status count_in_child(void *count, int child)
{
    (void)child;
    return bench_count_gpus(count);
}

onehop_status bench_count_gpus_apart(int *count)
{
    int *answer =
        mmap(NULL, sizeof *answer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (answer == MAP_FAILED)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    onehop_status status = oh_run_children(count_in_child, answer, 1);
    *count = status ? 0 : *answer;
    munmap(answer, sizeof *answer);
    return status;
}
