/* A call of one of the three collectives, which either library can make. */
#ifndef OH_ADAPTER_NCCL_REQUEST_H
#define OH_ADAPTER_NCCL_REQUEST_H

#include "adapter/nccl/real.h"

typedef struct {
    onehop_collective collective;
    int dtype, op;
    const void *send;
    void *recv;
    size_t count;
} oh_request;

static inline onehop_status oh_request_launch(const oh_request *call, onehop_comm *comm,
                                              void *stream)
{
    switch (call->collective) {
    case ONEHOP_ALL_REDUCE:
        return onehop_all_reduce(call->send, call->recv, call->count, call->dtype, call->op, comm,
                                 stream);
    case ONEHOP_ALL_GATHER:
        return onehop_all_gather(call->send, call->recv, call->count, call->dtype, comm, stream);
    default:
        return onehop_reduce_scatter(call->send, call->recv, call->count, call->dtype, call->op,
                                     comm, stream);
    }
}

static inline int oh_request_pass(const oh_request *call, oh_nccl_comm comm, void *stream)
{
    switch (call->collective) {
    case ONEHOP_ALL_REDUCE:
        return oh_real.AllReduce(call->send, call->recv, call->count, call->dtype, call->op, comm,
                                 stream);
    case ONEHOP_ALL_GATHER:
        return oh_real.AllGather(call->send, call->recv, call->count, call->dtype, comm, stream);
    default:
        return oh_real.ReduceScatter(call->send, call->recv, call->count, call->dtype, call->op,
                                     comm, stream);
    }
}

#endif
