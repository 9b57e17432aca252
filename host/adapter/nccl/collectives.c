/* The three collectives that may be ours. Whose a call is depends only on what all ranks share. */
#include "adapter/nccl/group.h"
#include "base/call.h"
#include "base/log.h"

#define INLINE static inline __attribute__((always_inline))

onehop_status oh_request_launch(const oh_request *call, onehop_comm *comm, CUstream stream)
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

int oh_request_pass(const oh_request *call, oh_nccl_comm comm, CUstream stream)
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

typedef enum { OURS, EMPTY, OPERATION, INVALID, CONFIGURED, DECLINED, CAUSES } cause;

INLINE cause judge(const oh_member *member, const oh_request *call, const char **reason)
{
    unsigned types = oh_real.version < OH_NCCL_FIRST_WITH_FP8 ? ONEHOP_F8E4M3 : OH_DTYPE_COUNT;
    onehop_plan plan = ONEHOP_PLAN_INIT;

    if (!call->count)
        return EMPTY;
    if ((unsigned)call->op >= OH_OP_COUNT)
        return OPERATION;
    if ((unsigned)call->dtype >= types ||
        onehop_explain(member->ours, call->collective, call->count, call->dtype, call->op, &plan))
        return INVALID;
    *reason = plan.reason;
    return plan.path == ONEHOP_PATH_DECLINED ? DECLINED : OURS;
}

static __attribute__((cold)) void log_first(oh_member *member, const oh_request *call, cause why,
                                            const char *reason)
{
    static const char *const reasons[CAUSES] = {
        [EMPTY] = "it is empty",
        [OPERATION] = "its operation is one that the application made",
        [INVALID] = "its type or count is not valid",
        [CONFIGURED] = "it has a configuration of its own",
    };

    oh_log(OH_LOG_INFO, member->rank, "NCCL communicator %d passes %s of %zu x %s to NCCL: %s",
           member->number, oh_collective_name((oh_collective)call->collective), call->count,
           oh_dtype_name(call->dtype), reasons[why] ? reasons[why] : reason);
}

INLINE void count_passed(oh_member *member, const oh_request *call, cause why, const char *reason)
{
    unsigned kind = 1U << (call->collective * CAUSES + why);
    uint64_t passed = atomic_load_explicit(&member->passed, memory_order_relaxed);

    atomic_store_explicit(&member->passed, passed + 1, memory_order_relaxed);
    if (!(member->explained & kind))
        log_first(member, call, why, reason);
    member->explained |= kind;
}

static int pass_configured(const oh_request *call, oh_nccl_comm comm, CUstream stream,
                           const void *config)
{
    switch (call->collective) {
    case ONEHOP_ALL_REDUCE:
        return oh_real.AllReduceConfig(call->send, call->recv, call->count, call->dtype, call->op,
                                       comm, stream, config);
    case ONEHOP_ALL_GATHER:
        return oh_real.AllGatherConfig(call->send, call->recv, call->count, call->dtype, comm,
                                       stream, config);
    default:
        return oh_real.ReduceScatterConfig(call->send, call->recv, call->count, call->dtype,
                                           call->op, comm, stream, config);
    }
}

INLINE int dispatch(const oh_request *call, oh_nccl_comm comm, CUstream stream, const void *config)
{
    oh_member *member = oh_member_find(comm);
    int result = member ? oh_member_ready(member) : OH_NCCL_SUCCESS;
    const char *reason = NULL;

    if (result)
        return oh_pass_end(NULL, result);
    if (member && member->stage == OH_ON) {
        cause why = config ? CONFIGURED : judge(member, call, &reason);
        if (why == OURS)
            return oh_group_run(member, call, stream);
        count_passed(member, call, why, reason);
    }
    result = oh_pass_begin(&member, stream);
    if (result)
        return result;
    return oh_pass_end(member, config ? pass_configured(call, comm, stream, config)
                                      : oh_request_pass(call, comm, stream));
}

#define REQUEST(collective, op) (&(oh_request){collective, dtype, op, send, recv, count})

int ncclAllReduce(const void *send, void *recv, size_t count, int dtype, int op, oh_nccl_comm comm,
                  void *stream)
{
    OH_NEED(AllReduce);
    return dispatch(REQUEST(ONEHOP_ALL_REDUCE, op), comm, stream, NULL);
}

int ncclAllGather(const void *send, void *recv, size_t count, int dtype, oh_nccl_comm comm,
                  void *stream)
{
    OH_NEED(AllGather);
    return dispatch(REQUEST(ONEHOP_ALL_GATHER, ONEHOP_SUM), comm, stream, NULL);
}

int ncclReduceScatter(const void *send, void *recv, size_t count, int dtype, int op,
                      oh_nccl_comm comm, void *stream)
{
    OH_NEED(ReduceScatter);
    return dispatch(REQUEST(ONEHOP_REDUCE_SCATTER, op), comm, stream, NULL);
}

/* With no configuration these are the plain calls, and may pair with them on other ranks. */

int ncclAllReduceConfig(const void *send, void *recv, size_t count, int dtype, int op,
                        oh_nccl_comm comm, void *stream, const void *config)
{
    OH_NEED(AllReduceConfig);
    return dispatch(REQUEST(ONEHOP_ALL_REDUCE, op), comm, stream, config);
}

int ncclAllGatherConfig(const void *send, void *recv, size_t count, int dtype, oh_nccl_comm comm,
                        void *stream, const void *config)
{
    OH_NEED(AllGatherConfig);
    return dispatch(REQUEST(ONEHOP_ALL_GATHER, ONEHOP_SUM), comm, stream, config);
}

int ncclReduceScatterConfig(const void *send, void *recv, size_t count, int dtype, int op,
                            oh_nccl_comm comm, void *stream, const void *config)
{
    OH_NEED(ReduceScatterConfig);
    return dispatch(REQUEST(ONEHOP_REDUCE_SCATTER, op), comm, stream, config);
}
