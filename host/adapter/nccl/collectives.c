/* The three collectives that may be ours. Whose a call is depends only on what all ranks share. */
#include "adapter/nccl/group.h"
#include "base/log.h"
#include "core/call.h"

typedef enum { OURS, EMPTY, OPERATION, INVALID, CONFIGURED, DECLINED, CAUSES } cause;

static __attribute__((cold)) void log_first(oh_member *member, oh_request call, cause why)
{
    static const char *const reasons[CAUSES] = {
        [EMPTY] = "it is empty",
        [OPERATION] = "its operation is one that the application made",
        [INVALID] = "its type or count is not valid",
        [CONFIGURED] = "it has a configuration of its own",
    };
    onehop_plan plan = ONEHOP_PLAN_INIT;

    plan.reason = reasons[why];
    if (why == DECLINED)
        onehop_explain(member->ours, call.collective, call.count, call.dtype, call.op, &plan);
    oh_log(OH_LOG_INFO, member->rank, "NCCL communicator %d passes %s of %zu x %s to NCCL: %s",
           member->number, oh_collective_name((oh_collective)call.collective), call.count,
           oh_dtype_name(call.dtype), plan.reason ? plan.reason : onehop_last_error());
}

OH_INLINE void count_passed(oh_member *member, oh_request call, cause why)
{
    unsigned kind = 1U << (call.collective * CAUSES + why);
    uint64_t passed = atomic_load_explicit(&member->passed, memory_order_relaxed);

    atomic_store_explicit(&member->passed, passed + 1, memory_order_relaxed);
    if (!(member->explained & kind))
        log_first(member, call, why);
    member->explained |= kind;
}

static cause ask_library(const oh_member *member, oh_request call, oh_known *known)
{
    onehop_plan plan = ONEHOP_PLAN_INIT;

    if ((call.dtype >= ONEHOP_F8E4M3 && oh_real.version < OH_NCCL_FIRST_WITH_FP8) ||
        onehop_explain(member->ours, call.collective, call.count, call.dtype, call.op, &plan))
        return INVALID;
    bool declined = plan.path == ONEHOP_PATH_DECLINED;
    *(declined ? &known->declined_from : &known->ours_up_to) = call.count;
    return declined ? DECLINED : OURS;
}

OH_INLINE cause judge(oh_member *member, oh_request call)
{
    if (!call.count)
        return EMPTY;
    if ((unsigned)call.op >= OH_OP_COUNT)
        return OPERATION;
    if ((unsigned)call.dtype >= OH_DTYPE_COUNT)
        return INVALID;
    oh_known *known = &member->known[call.collective][call.dtype][call.op];
    if (call.count <= known->ours_up_to)
        return OURS;
    if (known->declined_from && call.count >= known->declined_from)
        return DECLINED;
    return ask_library(member, call, known);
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

OH_INLINE int dispatch(oh_request call, oh_nccl_comm comm, CUstream stream, const void *config)
{
    oh_group *group = oh_this_group();
    oh_member *member;
    int result = oh_group_find(group, comm, &member);

    if (!result && member) {
        cause why = config ? CONFIGURED : judge(member, call);
        if (why == OURS)
            return oh_group_run(group, member, call, stream);
        count_passed(member, call, why);
    }
    result = result ? result : oh_pass_begin(group, member, stream);
    if (result)
        return result;
    return oh_pass_end(group, member,
                       config ? pass_configured(&call, comm, stream, config)
                              : oh_request_pass(&call, comm, stream));
}

#define REQUEST(collective, op) ((oh_request){collective, dtype, op, send, recv, count})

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
