/* Collectives with a configuration, which changes nothing here. */
#include "entry.h"

static ncclResult_t check(const ncclCollConfig_t *config)
{
    REQUIRE(!config || config->size, InvalidArgument,
            "the configuration is not from NCCL_COLLCONFIG_INITIALIZER");
    return ncclSuccess;
}

ncclResult_t ncclAllReduceConfig(const void *sendbuff, void *recvbuff, size_t count,
                                 ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t *config)
{
    ENTER();
    TRY(group_note(check(config)));
    return pncclAllReduce(sendbuff, recvbuff, count, datatype, op, comm, stream);
}
ALIAS(ncclAllReduceConfig);

ncclResult_t ncclReduceScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount,
                                     ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config)
{
    ENTER();
    TRY(group_note(check(config)));
    return pncclReduceScatter(sendbuff, recvbuff, recvcount, datatype, op, comm, stream);
}
ALIAS(ncclReduceScatterConfig);

ncclResult_t ncclAllGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount,
                                 ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    ENTER();
    TRY(group_note(check(config)));
    return pncclAllGather(sendbuff, recvbuff, sendcount, datatype, comm, stream);
}
ALIAS(ncclAllGatherConfig);

ncclResult_t ncclBroadcastConfig(const void *sendbuff, void *recvbuff, size_t count,
                                 ncclDataType_t datatype, int root, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t *config)
{
    ENTER();
    TRY(group_note(check(config)));
    return pncclBroadcast(sendbuff, recvbuff, count, datatype, root, comm, stream);
}
ALIAS(ncclBroadcastConfig);

ncclResult_t ncclReduceConfig(const void *sendbuff, void *recvbuff, size_t count,
                              ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t *config)
{
    ENTER();
    TRY(group_note(check(config)));
    return pncclReduce(sendbuff, recvbuff, count, datatype, op, root, comm, stream);
}
ALIAS(ncclReduceConfig);

ncclResult_t ncclAlltoAllConfig(const void *sendbuff, void *recvbuff, size_t count,
                                ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t *config)
{
    ENTER();
    TRY(group_note(check(config)));
    return pncclAlltoAll(sendbuff, recvbuff, count, datatype, comm, stream);
}
ALIAS(ncclAlltoAllConfig);

ncclResult_t ncclGatherConfig(const void *sendbuff, void *recvbuff, size_t count,
                              ncclDataType_t datatype, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t *config)
{
    ENTER();
    TRY(group_note(check(config)));
    return pncclGather(sendbuff, recvbuff, count, datatype, root, comm, stream);
}
ALIAS(ncclGatherConfig);

ncclResult_t ncclScatterConfig(const void *sendbuff, void *recvbuff, size_t count,
                               ncclDataType_t datatype, int root, ncclComm_t comm,
                               cudaStream_t stream, const ncclCollConfig_t *config)
{
    ENTER();
    TRY(group_note(check(config)));
    return pncclScatter(sendbuff, recvbuff, count, datatype, root, comm, stream);
}
ALIAS(ncclScatterConfig);
