/* job cpu|cuda TAG [COMMUNICATORS]
 * One rank of a whole communicator, started as the environment says. It prints a sum at once and
 * after each line of stdin: of 1000 TAG + 10 (the sum's number) + rank, in each element. Of several
 * communicators, it uses the last. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onehop.h"

#ifdef OH_WITH_CUDA
#include "driver/cuda.h"
#else
#define OH_CU(...) ONEHOP_ERR_UNSUPPORTED
#endif

#define COUNT 300

static void check(onehop_status status)
{
    if (!status)
        return;
    printf("%s: %s\n", onehop_status_string(status), onehop_last_error());
    exit(1);
}

/* Host memory that the GPU can use. */
static int32_t *allocate_pinned(int device, void **on_device)
{
    void *memory = NULL;

    (void)device, (void)on_device;
#ifdef OH_WITH_CUDA
    CUcontext context;
    check(OH_CU(DevicePrimaryCtxRetain, &context, device));
    check(OH_CU(CtxSetCurrent, context));
    check(OH_CU(MemHostAlloc, &memory, COUNT * sizeof(int32_t), CU_MEMHOSTALLOC_DEVICEMAP));
    check(OH_CU(MemHostGetDevicePointer, (CUdeviceptr *)on_device, memory, 0));
#endif
    return memory;
}

int main(int argc, char **argv)
{
    static int32_t plain[COUNT];
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_info info = ONEHOP_INFO_INIT;
    onehop_comm *comm = NULL;

    if (argc < 3)
        return 2;
    const int cuda = !strcmp(argv[1], "cuda");
    int32_t base = 1000 * (int32_t)strtol(argv[2], NULL, 10);
    setlinebuf(stdout);
    config.device = cuda ? ONEHOP_DEVICE_LOCAL_RANK : ONEHOP_DEVICE_CPU;
    config.max_buffer_bytes = 128 << 10;
    for (long more = argc > 3 ? strtol(argv[3], NULL, 10) : 1; more > 0; more--)
        check(onehop_comm_create(&config, &comm));
    check(onehop_comm_info(comm, &info));

    void *buffer = plain;
    int32_t *values = cuda ? allocate_pinned(info.device, &buffer) : plain;
    for (char line[8]; values; base += 10) {
        for (int i = 0; i < COUNT; i++)
            values[i] = base + info.rank;
        check(onehop_all_reduce(buffer, buffer, COUNT, ONEHOP_I32, ONEHOP_SUM, comm, NULL));
        check(cuda ? OH_CU(CtxSynchronize) : ONEHOP_OK);
        check(onehop_comm_status(comm));
        printf("%d %d\n", values[0], values[COUNT - 1]);
        if (!fgets(line, sizeof line, stdin))
            break;
    }
    check(onehop_comm_destroy(comm));
    return 0;
}
