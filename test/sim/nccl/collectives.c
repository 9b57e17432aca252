/* The calls that move data, and user-made operators. */
#include "arithmetic.h"
#include "launch.h"
#include "test/sim/driver/base.h"

#include <stdlib.h>
#include <string.h>

/* The calls that NCCL makes out of sends and receives. */
enum pattern { SINGLE, ALL_TO_ALL, GATHER, SCATTER };

static struct user_op *find_op(const struct ncclComm *comm, ncclRedOp_t handle)
{
    struct user_op *op = LIST_FIRST(&comm->user_ops);
    while (op && op->handle != handle)
        op = LIST_NEXT(op, link);
    return op;
}

/* An average of floats scales each input first; one of integers divides the sum. */
static ncclResult_t resolve_op(const struct ncclComm *comm, struct task *task)
{
    if ((unsigned)task->op < ncclAvg)
        return ncclSuccess;
    if (task->op != ncclAvg) {
        const struct user_op *op = find_op(comm, task->op);
        REQUIRE(op, InvalidArgument, "this communicator has no operator %d", task->op);
        REQUIRE(op->type == task->type, InvalidArgument, "the operator is for another type");
        task->scalar = op->scalar;
    } else if (is_integer(task->type)) {
        task->divides = true;
    } else {
        task->scalar.value = reciprocal_bits(task->type, comm->world.size);
    }
    task->scales = !task->divides;
    task->op = ncclSum;
    return ncclSuccess;
}

/* NCCL accepts any overlap, and gives garbage unless it is the in-place form. */
static ncclResult_t check_overlap(const struct task *task, const struct world *world)
{
    bool rooted = task->function == BROADCAST || task->function == REDUCE;
    if (rooted && world->rank != task->peer)
        return ncclSuccess; /* it uses only one buffer */
    size_t part = task->count * type_bytes(task->type);
    size_t parts =
        task->function == ALL_GATHER || task->function == REDUCE_SCATTER ? world->size : 1;
    CUdeviceptr whole = task->function == ALL_GATHER ? task->output : task->input;
    CUdeviceptr single = task->function == ALL_GATHER ? task->input : task->output;
    REQUIRE(single + part <= whole || whole + parts * part <= single ||
                single == whole + world->rank % parts * part,
            InvalidArgument, "the buffers overlap, but not as an in-place call's do");
    return ncclSuccess;
}

static ncclResult_t add_pattern(struct ncclComm *comm, enum pattern pattern, struct task whole,
                                CUstream stream)
{
    size_t bytes = whole.count * type_bytes(whole.type);
    bool is_root = comm->world.rank == whole.peer;
    for (int peer = 0; peer < comm->world.size; peer++) {
        struct task send = whole;
        struct task receive = whole;
        receive.function = RECEIVE;
        send.peer = receive.peer = peer;
        send.input += pattern == GATHER ? 0 : peer * bytes;
        receive.output += pattern == SCATTER ? 0 : peer * bytes;
        if (pattern == ALL_TO_ALL || (pattern == GATHER ? peer == whole.peer : is_root))
            TRY(group_add_task(comm, &send, stream));
        if (pattern == ALL_TO_ALL || (pattern == SCATTER ? peer == whole.peer : is_root))
            TRY(group_add_task(comm, &receive, stream));
    }
    return ncclSuccess;
}

static ncclResult_t add(struct ncclComm *comm, enum pattern pattern, struct task task,
                        CUstream stream)
{
    REQUIRE(!comm->revoked, InvalidUsage, "the communicator was revoked");
    TRY(comm_check_ready(comm));
    REQUIRE(!comm->finalized, InvalidUsage, "the communicator was finalized");
    REQUIRE(task.peer >= 0 && task.peer < comm->world.size, InvalidArgument, "there is no rank %d",
            task.peer);
    REQUIRE((unsigned)task.type <= ncclFloat8e5m2, InvalidArgument, "there is no type %d",
            task.type);
    TRY(resolve_op(comm, &task));
    if (pattern == SINGLE && task.function >= SEND)
        return group_add_task(comm, &task, stream);
    if (!task.count)
        return ncclSuccess;
    REQUIRE(task.type < ncclFloat8e4m3 || !reduces(task.function) ||
                comm->oldest_architecture >= 90,
            InvalidArgument, "an fp8 reduction needs sm_90");
    if (pattern != SINGLE)
        return add_pattern(comm, pattern, task, stream);
    TRY(check_overlap(&task, &comm->world));
    return comm->world.size == 1 ? launch_now(comm, &task, stream)
                                 : group_add_task(comm, &task, stream);
}

static ncclResult_t enqueue(enum pattern pattern, enum function function, const void *input,
                            void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                            int peer, ncclComm_t comm, CUstream stream)
{
    HOLD(comm);
    struct task task = {.function = function,
                        .input = (CUdeviceptr)input,
                        .output = (CUdeviceptr)output,
                        .count = count,
                        .type = type,
                        .peer = peer,
                        .op = op};
    group_start();
    return group_end_for(comm, add(comm, pattern, task, stream));
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream)
{
    ENTER();
    return enqueue(SINGLE, ALL_REDUCE, sendbuff, recvbuff, count, datatype, op, 0, comm, stream);
}
ALIAS(ncclAllReduce);

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream)
{
    ENTER();
    return enqueue(SINGLE, REDUCE_SCATTER, sendbuff, recvbuff, recvcount, datatype, op, 0, comm,
                   stream);
}
ALIAS(ncclReduceScatter);

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    ENTER();
    return enqueue(SINGLE, REDUCE, sendbuff, recvbuff, count, datatype, op, root, comm, stream);
}
ALIAS(ncclReduce);

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    ENTER();
    return enqueue(SINGLE, ALL_GATHER, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0, comm,
                   stream);
}
ALIAS(ncclAllGather);

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream)
{
    ENTER();
    return enqueue(SINGLE, BROADCAST, sendbuff, recvbuff, count, datatype, ncclSum, root, comm,
                   stream);
}
ALIAS(ncclBroadcast);

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    ENTER();
    return enqueue(SINGLE, SEND, sendbuff, NULL, count, datatype, ncclSum, peer, comm, stream);
}
ALIAS(ncclSend);

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    ENTER();
    return enqueue(SINGLE, RECEIVE, NULL, recvbuff, count, datatype, ncclSum, peer, comm, stream);
}
ALIAS(ncclRecv);

ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    ENTER();
    return enqueue(ALL_TO_ALL, SEND, sendbuff, recvbuff, count, datatype, ncclSum, 0, comm, stream);
}
ALIAS(ncclAlltoAll);

ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream)
{
    ENTER();
    return enqueue(GATHER, SEND, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}
ALIAS(ncclGather);

ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream)
{
    ENTER();
    return enqueue(SCATTER, SEND, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}
ALIAS(ncclScatter);

ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    ENTER();
    return ncclBroadcast(buff, buff, count, datatype, root, comm, stream);
}
ALIAS(ncclBcast);

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    static atomic_int next_handle = ncclNumOps;
    ENTER();
    HOLD(comm);
    TRY(comm_check_ready(comm));
    REQUIRE(op && scalar && (unsigned)datatype <= ncclFloat8e5m2, InvalidArgument,
            "a null pointer, or no such type");
    struct user_op *made = allocate(sizeof *made);
    *made = (struct user_op){.handle = next_handle++, .type = datatype};
    if (residence == ncclScalarHostImmediate)
        memcpy(&made->scalar.value, scalar, type_bytes(datatype));
    else
        made->scalar = (struct scalar){true, (uintptr_t)scalar};
    LIST_INSERT_HEAD(&comm->user_ops, made, link);
    live[OPERATORS]++;
    *op = made->handle;
    return ncclSuccess;
}
ALIAS(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    ENTER();
    HOLD(comm);
    struct user_op *found = find_op(comm, op);
    REQUIRE(found, InvalidArgument, "this communicator did not make operator %d", op);
    LIST_REMOVE(found, link);
    free(found);
    live[OPERATORS]--;
    return ncclSuccess;
}
ALIAS(ncclRedOpDestroy);
