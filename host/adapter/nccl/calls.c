/* The calls that enqueue work, and groups. onehop is offered those that it can run, and NCCL gets
 * the rest, as external calls of onehop's communicator, which keeps both kinds in order. Whose a
 * call is depends only on what all ranks share. */
#include "adapter/nccl/comm.h"

#define INLINE static inline __attribute__((always_inline))

/* These leak memory in every group that is left empty, as one of only onehop's calls would be.
 * Their group is opened when the first call of theirs comes. */
#define LEAKS_EMPTY_GROUPS(version) ((version) >= 22700 && (version) < 22907)

typedef struct {
    onehop_collective collective;
    const void *send;
    void *recv;
    size_t count;
    int dtype, op, root;
    oh_nccl_comm handle;
    void *stream;
} collective_call;

typedef struct {
    int depth;
    int error; /* as in NCCL, a call that fails takes the group with it */
    bool is_open_in_nccl, has_passed, has_life_tasks;
    collective_call latest; /* of onehop's, if its handle is set */
    oh_comm *tasks[OH_TASKS];
} thread_group;

static _Thread_local thread_group own_group;

/* The compiler would otherwise look up the thread's storage at every use. */
INLINE thread_group *this_group(void)
{
    thread_group *group = &own_group;

    __asm__("" : "+r"(group));
    return group;
}

INLINE onehop_status run_on_onehop(const collective_call *call, onehop_comm *comm)
{
    switch (call->collective) {
    case ONEHOP_ALL_REDUCE:
        return onehop_all_reduce(call->send, call->recv, call->count, call->dtype, call->op, comm,
                                 call->stream);
    case ONEHOP_ALL_GATHER:
        return onehop_all_gather(call->send, call->recv, call->count, call->dtype, comm,
                                 call->stream);
    case ONEHOP_REDUCE_SCATTER:
        return onehop_reduce_scatter(call->send, call->recv, call->count, call->dtype, call->op,
                                     comm, call->stream);
    default:
        return onehop_broadcast(call->send, call->recv, call->count, call->dtype, call->root, comm,
                                call->stream);
    }
}

INLINE int run_on_nccl(const collective_call *call)
{
    switch (call->collective) {
    case ONEHOP_ALL_REDUCE:
        return oh_real.AllReduce(call->send, call->recv, call->count, call->dtype, call->op,
                                 call->handle, call->stream);
    case ONEHOP_ALL_GATHER:
        return oh_real.AllGather(call->send, call->recv, call->count, call->dtype, call->handle,
                                 call->stream);
    case ONEHOP_REDUCE_SCATTER:
        return oh_real.ReduceScatter(call->send, call->recv, call->count, call->dtype, call->op,
                                     call->handle, call->stream);
    default:
        return oh_real.Broadcast(call->send, call->recv, call->count, call->dtype, call->root,
                                 call->handle, call->stream);
    }
}

/* Has onehop refuse a call, which takes its turn, and in a group keeps all the others from moving
 * data. `comm` may be NULL. */
static void refuse_on_onehop(onehop_comm *comm, void *stream)
{
    onehop_all_gather(NULL, NULL, 0, (onehop_dtype)-1, comm, stream);
}

/* Groups */

INLINE int keep_error(thread_group *group, int result)
{
    if (group->depth && oh_is_error(result) && !group->error)
        group->error = result;
    return result;
}

INLINE void open_in_nccl(thread_group *group)
{
    group->has_passed = true;
    if (!group->is_open_in_nccl)
        group->is_open_in_nccl = oh_real.GroupStart() == OH_NCCL_SUCCESS;
}

INLINE void add_task(thread_group *group, oh_comm *comm, oh_task task)
{
    comm->calls.next[task] = group->tasks[task];
    group->tasks[task] = comm;
}

bool oh_group_is_open(void)
{
    return this_group()->depth;
}

void oh_group_admit(void)
{
    thread_group *group = this_group();

    if (group->depth) {
        open_in_nccl(group);
        onehop_external_start(NULL, NULL);
    }
}

bool oh_group_has(const oh_comm *comm, oh_task task)
{
    const oh_comm *listed = this_group()->tasks[task];

    while (listed && listed != comm)
        listed = listed->calls.next[task];
    return listed;
}

/* A record has one link for each task, so a task that two of a group's calls leave is done once. */
void oh_group_defer(oh_comm *comm, oh_task task)
{
    thread_group *group = this_group();

    if (oh_group_has(comm, task))
        return;
    comm->users += OH_USER;
    add_task(group, comm, task);
    group->has_life_tasks = true;
}

/* A non-blocking communicator enqueues in the background, until it next reports success. */
INLINE int end_passed_calls(oh_comm *comm, int result)
{
    if (result == OH_NCCL_IN_PROGRESS) {
        comm->calls.owes_end = true;
        return result;
    }
    const onehop_status status = onehop_external_end(comm->onehop);
    return status && !result ? oh_comm_report(comm, status) : result;
}

/* Each task gets NCCL's own result, so one rank's failure does not keep another from its peers. */
static int do_life_tasks(thread_group *group, oh_task first, oh_task last, int result)
{
    static int (*const tasks[OH_TASKS])(oh_comm *, int) = {[OH_STOP_HOLDING] = oh_comm_stop_holding,
                                                           [OH_START] = oh_set_up_start,
                                                           [OH_SUSPEND] = oh_comm_suspend,
                                                           [OH_RESUME] = oh_comm_resume,
                                                           [OH_AWAIT] = oh_set_up_await,
                                                           [OH_FLUSH] = oh_comm_flush,
                                                           [OH_FORGET] = oh_comm_forget};
    int outcome = result;

    for (oh_task task = first; task <= last; task++) {
        for (oh_comm *comm; (comm = group->tasks[task]);) {
            group->tasks[task] = comm->calls.next[task];
            const int its = tasks[task](comm, result);
            outcome = oh_is_error(outcome) ? outcome : its;
            oh_comm_release(comm, OH_USER);
        }
    }
    group->has_life_tasks = last != OH_FORGET;
    return outcome;
}

int oh_group_conclude(int result)
{
    thread_group *group = this_group();

    return group->depth ? keep_error(group, result)
                        : do_life_tasks(group, OH_START, OH_FORGET, result);
}

/* `result` is that of NCCL's end. */
INLINE int finish_group(thread_group *group, int result)
{
    const onehop_status status = group->has_passed ? onehop_external_end(NULL) : ONEHOP_OK;
    int error = group->error || !status ? group->error : oh_report(status);

    for (oh_comm *comm; (comm = group->tasks[OH_END_CALLS]);) {
        group->tasks[OH_END_CALLS] = comm->calls.next[OH_END_CALLS];
        const int its = comm->calls.has_passed ? end_passed_calls(comm, result) : OH_NCCL_SUCCESS;
        error = !error && oh_is_error(its) ? its : error;
        comm->calls.in_group = comm->calls.has_passed = false;
        oh_comm_release(comm, OH_CALLER);
    }
    group->error = OH_NCCL_SUCCESS;
    group->is_open_in_nccl = group->has_passed = false;
    group->latest.handle = NULL;
    if (group->has_life_tasks)
        result = do_life_tasks(group, OH_START, OH_FORGET, result);
    return error && !oh_is_error(result) ? error : result;
}

int ncclGroupStart(void)
{
    OH_NEED(GroupStart);
    if (OH_CALLED_BY_NCCL())
        return oh_real.GroupStart();
    thread_group *group = this_group();

    if (group->depth++)
        return OH_NCCL_SUCCESS;
    if (!LEAKS_EMPTY_GROUPS(oh_real.version)) {
        const int result = oh_real.GroupStart();
        group->depth = group->is_open_in_nccl = result == OH_NCCL_SUCCESS;
        if (result)
            return result;
    }
    onehop_group_start();
    return OH_NCCL_SUCCESS;
}

int ncclGroupEnd(void)
{
    OH_NEED(GroupEnd);
    thread_group *group = this_group();

    if (OH_CALLED_BY_NCCL() || !group->depth)
        return oh_real.GroupEnd();
    if (--group->depth)
        return OH_NCCL_SUCCESS;
    if (group->error)
        refuse_on_onehop(NULL, NULL);
    const onehop_status status = onehop_group_end();
    if (status && !group->error)
        group->error = oh_report(status);
    if (group->has_life_tasks) {
        const int held = do_life_tasks(group, OH_STOP_HOLDING, OH_STOP_HOLDING, OH_NCCL_SUCCESS);
        group->error = group->error ? group->error : held;
    }
    return finish_group(group, group->is_open_in_nccl ? oh_real.GroupEnd() : OH_NCCL_SUCCESS);
}

/* Nothing is launched. NCCL estimates one collective, so it is shown one of onehop's. */
int ncclGroupSimulateEnd(void *estimate)
{
    OH_NEED(GroupSimulateEnd);
    thread_group *group = this_group();

    if (!group->depth)
        return oh_real.GroupSimulateEnd(estimate);
    open_in_nccl(group);
    if (--group->depth)
        return OH_NCCL_SUCCESS;
    onehop_group_cancel();
    if (group->latest.handle)
        run_on_nccl(&group->latest);
    return finish_group(group, oh_real.GroupSimulateEnd(estimate));
}

/* Calls */

/* Sets *comm to the handle's record if that is OH_ON, with an OH_CALLER; else to NULL. An error is
 * the call's result. */
INLINE int begin_call(thread_group *group, oh_nccl_comm handle, oh_comm **comm)
{
    oh_comm *found = oh_comm_find(handle, OH_CALLER);
    const int result = found ? oh_comm_ready(found) : OH_NCCL_SUCCESS;

    *comm = found && !result && found->state == OH_ON ? found : NULL;
    if (found && !*comm) {
        found->calls.plain += !result;
        oh_comm_release(found, OH_CALLER);
    }
    return keep_error(group, result);
}

/* In a group, the first call's OH_CALLER stays until its end. */
INLINE int end_call(thread_group *group, oh_comm *comm, int result)
{
    if (comm && group->depth && !comm->calls.in_group) {
        comm->calls.in_group = true;
        add_task(group, comm, OH_END_CALLS);
    } else if (comm) {
        oh_comm_release(comm, OH_CALLER);
    }
    return keep_error(group, result);
}

/* What is wrong with a stream is for NCCL to say. */
INLINE void begin_passing(thread_group *group, oh_comm *comm, void *stream)
{
    if (group->depth)
        open_in_nccl(group);
    if (comm)
        comm->calls.has_passed = group->depth;
    if (comm || group->depth)
        onehop_external_start(comm ? comm->onehop : NULL, stream);
}

/* If NCCL refuses a collective on this rank alone, the peers must not take the next one for it. */
INLINE int end_passing(thread_group *group, oh_comm *comm, void *stream, bool is_collective,
                       int result)
{
    if (comm && !group->depth)
        result = end_passed_calls(comm, result);
    if (comm && is_collective &&
        (result == OH_NCCL_INVALID_ARGUMENT || result == OH_NCCL_INVALID_USAGE))
        refuse_on_onehop(comm->onehop, stream);
    return end_call(group, comm, result);
}

/* Whether onehop would do what NCCL does. On floating-point types, NCCL's minimum and maximum skip
 * a NaN, and its average scales before it adds, so that it cannot overflow. What is not valid goes
 * to NCCL for its own words. */
INLINE bool is_for_onehop(const oh_comm *comm, const collective_call *call)
{
    const unsigned last_dtype =
        oh_real.version >= OH_NCCL_FIRST_WITH_FP8 ? ONEHOP_F8E5M2 : ONEHOP_BF16;
    const unsigned last_op = call->dtype <= ONEHOP_U64 ? ONEHOP_AVG : ONEHOP_PROD;

    return call->count && (unsigned)call->dtype <= last_dtype && (unsigned)call->op <= last_op &&
           !comm->family.shares_with_child;
}

/* In a group, NCCL's calls must go the way of the one that onehop has refused. */
static __attribute__((cold)) int report_refusal(const thread_group *group, oh_comm *comm,
                                                collective_call call, onehop_status status)
{
    if (group->depth && status == ONEHOP_ERR_ARGUMENT) {
        open_in_nccl(this_group());
        call.dtype = -1;
        run_on_nccl(&call);
    }
    return oh_comm_report(comm, status);
}

INLINE int dispatch(collective_call call)
{
    thread_group *group = this_group();
    oh_comm *comm;
    const int result = begin_call(group, call.handle, &comm);

    if (result)
        return result;
    if (comm && is_for_onehop(comm, &call)) {
        const onehop_status status = run_on_onehop(&call, comm->onehop);
        if (!status && group->depth)
            group->latest = call;
        if (status != ONEHOP_ERR_UNSUPPORTED)
            return end_call(group, comm,
                            status ? report_refusal(group, comm, call, status) : OH_NCCL_SUCCESS);
    }
    begin_passing(group, comm, call.stream);
    return end_passing(group, comm, call.stream, true, run_on_nccl(&call));
}

#define DISPATCH(collective, op, root)                                                             \
    dispatch((collective_call){collective, send, recv, count, dtype, op, root, handle, stream})

/* Returns from a wrapper, with the result of NCCL's function. */
#define PASS(name, is_collective, ...)                                                             \
    do {                                                                                           \
        OH_NEED(name);                                                                             \
        thread_group *group = this_group();                                                        \
        oh_comm *comm;                                                                             \
        const int result = begin_call(group, handle, &comm);                                       \
        if (result)                                                                                \
            return result;                                                                         \
        begin_passing(group, comm, stream);                                                        \
        return end_passing(group, comm, stream, is_collective, oh_real.name(__VA_ARGS__));         \
    } while (0)

int ncclAllReduce(const void *send, void *recv, size_t count, int dtype, int op,
                  oh_nccl_comm handle, void *stream)
{
    OH_NEED(AllReduce);
    return DISPATCH(ONEHOP_ALL_REDUCE, op, 0);
}

int ncclAllGather(const void *send, void *recv, size_t count, int dtype, oh_nccl_comm handle,
                  void *stream)
{
    OH_NEED(AllGather);
    return DISPATCH(ONEHOP_ALL_GATHER, ONEHOP_SUM, 0);
}

int ncclReduceScatter(const void *send, void *recv, size_t count, int dtype, int op,
                      oh_nccl_comm handle, void *stream)
{
    OH_NEED(ReduceScatter);
    return DISPATCH(ONEHOP_REDUCE_SCATTER, op, 0);
}

static bool is_unknown(oh_nccl_comm handle)
{
    OH_RELEASED_ON_RETURN oh_comm *comm = oh_comm_find(handle, OH_USER);

    return !comm;
}

/* A second NCCL's ncclBcast comes here, perhaps by a jump, which leaves no trace of the caller. */
int ncclBroadcast(const void *send, void *recv, size_t count, int dtype, int root,
                  oh_nccl_comm handle, void *stream)
{
    OH_NEED(Broadcast);
    if (oh_second.found && is_unknown(handle))
        return oh_second.Broadcast(send, recv, count, dtype, root, handle, stream);
    return DISPATCH(ONEHOP_BROADCAST, ONEHOP_SUM, root);
}

int ncclBcast(void *buffer, size_t count, int dtype, int root, oh_nccl_comm handle, void *stream)
{
    return ncclBroadcast(buffer, buffer, count, dtype, root, handle, stream);
}

/* With no configuration these are the plain calls, and may pair with them on other ranks. */

int ncclAllReduceConfig(const void *send, void *recv, size_t count, int dtype, int op,
                        oh_nccl_comm handle, void *stream, const void *config)
{
    if (!config)
        return ncclAllReduce(send, recv, count, dtype, op, handle, stream);
    PASS(AllReduceConfig, true, send, recv, count, dtype, op, handle, stream, config);
}

int ncclAllGatherConfig(const void *send, void *recv, size_t count, int dtype, oh_nccl_comm handle,
                        void *stream, const void *config)
{
    if (!config)
        return ncclAllGather(send, recv, count, dtype, handle, stream);
    PASS(AllGatherConfig, true, send, recv, count, dtype, handle, stream, config);
}

int ncclReduceScatterConfig(const void *send, void *recv, size_t count, int dtype, int op,
                            oh_nccl_comm handle, void *stream, const void *config)
{
    if (!config)
        return ncclReduceScatter(send, recv, count, dtype, op, handle, stream);
    PASS(ReduceScatterConfig, true, send, recv, count, dtype, op, handle, stream, config);
}

int ncclBroadcastConfig(const void *send, void *recv, size_t count, int dtype, int root,
                        oh_nccl_comm handle, void *stream, const void *config)
{
    if (!config)
        return ncclBroadcast(send, recv, count, dtype, root, handle, stream);
    PASS(BroadcastConfig, true, send, recv, count, dtype, root, handle, stream, config);
}

/* The rest are always NCCL's. */

int ncclSend(const void *send, size_t count, int dtype, int peer, oh_nccl_comm handle, void *stream)
{
    PASS(Send, false, send, count, dtype, peer, handle, stream);
}

int ncclRecv(void *recv, size_t count, int dtype, int peer, oh_nccl_comm handle, void *stream)
{
    PASS(Recv, false, recv, count, dtype, peer, handle, stream);
}

/* NCCL makes sends and receives of this, so it pairs with those of a peer, as PyTorch needs when
 * only some ranks are given splits. No rank can tell which form its peers have called. */
int ncclAlltoAll(const void *send, void *recv, size_t count, int dtype, oh_nccl_comm handle,
                 void *stream)
{
    PASS(AlltoAll, true, send, recv, count, dtype, handle, stream);
}

int ncclAlltoAllConfig(const void *send, void *recv, size_t count, int dtype, oh_nccl_comm handle,
                       void *stream, const void *config)
{
    PASS(AlltoAllConfig, true, send, recv, count, dtype, handle, stream, config);
}

int ncclReduce(const void *send, void *recv, size_t count, int dtype, int op, int root,
               oh_nccl_comm handle, void *stream)
{
    PASS(Reduce, true, send, recv, count, dtype, op, root, handle, stream);
}

int ncclGather(const void *send, void *recv, size_t count, int dtype, int root, oh_nccl_comm handle,
               void *stream)
{
    PASS(Gather, true, send, recv, count, dtype, root, handle, stream);
}

int ncclScatter(const void *send, void *recv, size_t count, int dtype, int root,
                oh_nccl_comm handle, void *stream)
{
    PASS(Scatter, true, send, recv, count, dtype, root, handle, stream);
}

int ncclReduceConfig(const void *send, void *recv, size_t count, int dtype, int op, int root,
                     oh_nccl_comm handle, void *stream, const void *config)
{
    PASS(ReduceConfig, true, send, recv, count, dtype, op, root, handle, stream, config);
}

int ncclGatherConfig(const void *send, void *recv, size_t count, int dtype, int root,
                     oh_nccl_comm handle, void *stream, const void *config)
{
    PASS(GatherConfig, true, send, recv, count, dtype, root, handle, stream, config);
}

int ncclScatterConfig(const void *send, void *recv, size_t count, int dtype, int root,
                      oh_nccl_comm handle, void *stream, const void *config)
{
    PASS(ScatterConfig, true, send, recv, count, dtype, root, handle, stream, config);
}

int ncclPutSignal(const void *send, size_t count, int dtype, int peer, void *window, size_t offset,
                  int signal, int context, unsigned flags, oh_nccl_comm handle, void *stream)
{
    PASS(PutSignal, false, send, count, dtype, peer, window, offset, signal, context, flags, handle,
         stream);
}

int ncclSignal(int peer, int signal, int context, unsigned flags, oh_nccl_comm handle, void *stream)
{
    PASS(Signal, false, peer, signal, context, flags, handle, stream);
}

int ncclWaitSignal(int signal_count, void *signals, oh_nccl_comm handle, void *stream)
{
    PASS(WaitSignal, false, signal_count, signals, handle, stream);
}

/* These have no stream, but a group defers them. */

int ncclCommWindowRegister(oh_nccl_comm handle, void *buffer, size_t bytes, void *window, int flags)
{
    OH_NEED(CommWindowRegister);
    oh_group_admit();
    return oh_real.CommWindowRegister(handle, buffer, bytes, window, flags);
}

/* A program that finds the one by dlsym expects the other. */
int ncclCommWindowDeregister(oh_nccl_comm handle, void *window)
{
    if (OH_CALLED_BY_SECOND())
        return oh_second.CommWindowDeregister(handle, window);
    OH_NEED(CommWindowDeregister);
    return oh_real.CommWindowDeregister(handle, window);
}

int ncclDevCommCreate(oh_nccl_comm handle, const void *requirements, void *made)
{
    OH_NEED(DevCommCreate);
    oh_group_admit();
    return oh_real.DevCommCreate(handle, requirements, made);
}
