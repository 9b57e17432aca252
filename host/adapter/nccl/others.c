/* The calls that are always NCCL's. They are wrapped to keep their order with ours, and to tell a
 * group that it is mixed. */
#include "adapter/nccl/group.h"

#define PASS(name, ...)                                                                            \
    do {                                                                                           \
        OH_NEED(name);                                                                             \
        oh_group *group = oh_this_group();                                                         \
        oh_member *member;                                                                         \
        int result = oh_group_find(group, comm, &member);                                          \
        result = result ? result : oh_pass_begin(group, member, stream);                           \
        return result ? result : oh_pass_end(group, member, oh_real.name(__VA_ARGS__));            \
    } while (0)

int ncclSend(const void *send, size_t count, int dtype, int peer, oh_nccl_comm comm, void *stream)
{
    PASS(Send, send, count, dtype, peer, comm, stream);
}

int ncclRecv(void *recv, size_t count, int dtype, int peer, oh_nccl_comm comm, void *stream)
{
    PASS(Recv, recv, count, dtype, peer, comm, stream);
}

int ncclReduce(const void *send, void *recv, size_t count, int dtype, int op, int root,
               oh_nccl_comm comm, void *stream)
{
    PASS(Reduce, send, recv, count, dtype, op, root, comm, stream);
}

int ncclBroadcast(const void *send, void *recv, size_t count, int dtype, int root,
                  oh_nccl_comm comm, void *stream)
{
    PASS(Broadcast, send, recv, count, dtype, root, comm, stream);
}

/* NCCL's own does just this, by name, and would come through here twice. */
int ncclBcast(void *buffer, size_t count, int dtype, int root, oh_nccl_comm comm, void *stream)
{
    PASS(Broadcast, buffer, buffer, count, dtype, root, comm, stream);
}

int ncclAlltoAll(const void *send, void *recv, size_t count, int dtype, oh_nccl_comm comm,
                 void *stream)
{
    PASS(AlltoAll, send, recv, count, dtype, comm, stream);
}

int ncclGather(const void *send, void *recv, size_t count, int dtype, int root, oh_nccl_comm comm,
               void *stream)
{
    PASS(Gather, send, recv, count, dtype, root, comm, stream);
}

int ncclScatter(const void *send, void *recv, size_t count, int dtype, int root, oh_nccl_comm comm,
                void *stream)
{
    PASS(Scatter, send, recv, count, dtype, root, comm, stream);
}

int ncclReduceConfig(const void *send, void *recv, size_t count, int dtype, int op, int root,
                     oh_nccl_comm comm, void *stream, const void *config)
{
    PASS(ReduceConfig, send, recv, count, dtype, op, root, comm, stream, config);
}

int ncclBroadcastConfig(const void *send, void *recv, size_t count, int dtype, int root,
                        oh_nccl_comm comm, void *stream, const void *config)
{
    PASS(BroadcastConfig, send, recv, count, dtype, root, comm, stream, config);
}

int ncclAlltoAllConfig(const void *send, void *recv, size_t count, int dtype, oh_nccl_comm comm,
                       void *stream, const void *config)
{
    PASS(AlltoAllConfig, send, recv, count, dtype, comm, stream, config);
}

int ncclGatherConfig(const void *send, void *recv, size_t count, int dtype, int root,
                     oh_nccl_comm comm, void *stream, const void *config)
{
    PASS(GatherConfig, send, recv, count, dtype, root, comm, stream, config);
}

int ncclScatterConfig(const void *send, void *recv, size_t count, int dtype, int root,
                      oh_nccl_comm comm, void *stream, const void *config)
{
    PASS(ScatterConfig, send, recv, count, dtype, root, comm, stream, config);
}

int ncclPutSignal(const void *send, size_t count, int dtype, int peer, void *window, size_t offset,
                  int signal, int context, unsigned flags, oh_nccl_comm comm, void *stream)
{
    PASS(PutSignal, send, count, dtype, peer, window, offset, signal, context, flags, comm, stream);
}

int ncclSignal(int peer, int signal, int context, unsigned flags, oh_nccl_comm comm, void *stream)
{
    PASS(Signal, peer, signal, context, flags, comm, stream);
}

int ncclWaitSignal(int signal_count, void *signals, oh_nccl_comm comm, void *stream)
{
    PASS(WaitSignal, signal_count, signals, comm, stream);
}

/* These have no stream, but a group defers them. */

int ncclCommWindowRegister(oh_nccl_comm comm, void *buffer, size_t bytes, void *window, int flags)
{
    OH_NEED(CommWindowRegister);
    oh_group_admit();
    return oh_real.CommWindowRegister(comm, buffer, bytes, window, flags);
}

/* A program that finds the one by dlsym expects the other. */
int ncclCommWindowDeregister(oh_nccl_comm comm, void *window)
{
    OH_NEED(CommWindowDeregister);
    return oh_real.CommWindowDeregister(comm, window);
}

int ncclDevCommCreate(oh_nccl_comm comm, const void *requirements, void *made)
{
    OH_NEED(DevCommCreate);
    oh_group_admit();
    return oh_real.DevCommCreate(comm, requirements, made);
}
