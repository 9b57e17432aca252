/* What the driver itself says of the machine, so that scripts know which modes must work. */
#include <stdio.h>

#include "test/conformance/suite.h"

#ifdef OH_WITH_CUDA
static onehop_status print_gpus(void)
{
    char name[128];
    int count;
    int peers = true;
    int multicast;

    OH_TRY(oh_cuda_open());
    OH_TRY(OH_CU(DeviceGetCount, &count));
    OH_TRY(OH_CU(DeviceGetName, name, sizeof name, 0));
    for (int from = 0; from < count; from++)
        for (int to = 0; peers && to < count; to++)
            if (from != to)
                OH_TRY(OH_CU(DeviceCanAccessPeer, &peers, from, to));
    OH_TRY(OH_CU(DeviceGetAttribute, &multicast, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 0));
    printf("%d %s %s %s\n", count, peers ? "peers" : "no-peers",
           multicast ? "multicast" : "no-multicast", name);
    return ONEHOP_OK;
}

int describe_machine(void)
{
    if (print_gpus() == ONEHOP_OK)
        return 0;
    puts(onehop_last_error());
    return EXIT_SKIPPED;
}
#else
int describe_machine(void)
{
    puts("this build has no CUDA back end");
    return EXIT_SKIPPED;
}
#endif
