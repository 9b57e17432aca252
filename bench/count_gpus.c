#include "bench/count_gpus.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver/cuda.h"

onehop_status bench_count_gpus(int *count)
{
    OH_TRY(oh_cuda_open());
    OH_TRY(OH_CU(DeviceGetCount, count));
    return *count ? ONEHOP_OK : oh_fail(ONEHOP_ERR_CUDA, "the CUDA driver shows no GPU");
}

onehop_status bench_count_gpus_apart(int *count)
{
    struct {
        int count;
        char error[OH_MESSAGE_BYTES];
    } *answer =
        mmap(NULL, sizeof *answer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (answer == MAP_FAILED)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    snprintf(answer->error, sizeof answer->error, "the process that looks for GPUs failed");
    pid_t child = fork();
    if (child == 0) {
        if (bench_count_gpus(&answer->count))
            snprintf(answer->error, sizeof answer->error, "%s", onehop_last_error());
        _exit(0);
    }
    if (child > 0)
        waitpid(child, NULL, 0);
    *count = answer->count;
    onehop_status status = *count ? ONEHOP_OK : oh_fail(ONEHOP_ERR_CUDA, "%s", answer->error);
    munmap(answer, sizeof *answer);
    return status;
}
