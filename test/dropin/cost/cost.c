/* What the drop-in's own code adds. The communicators are made on the simulator. Then the driver's
 * and NCCL's functions are replaced by empty ones, so that only host code of ours is left to time.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>

#include "adapter/nccl/comm.h"
#include "base/clock.h"
#include "core/comm.h"

#define COMMUNICATORS 48
#define CALLS 20000
#define SAMPLES 41
#define CREATIONS 5
#define SMALL 7168
#define LARGE (1 << 26)

static oh_nccl_comm comm;
static onehop_comm *ours;
static CUcontext context;
static void *const buffer = (void *)(1 << 20);
static size_t count;

static int nothing(void)
{
    return 0;
}

static CUresult current_context(CUcontext *current)
{
    *current = context;
    return CUDA_SUCCESS;
}

static CUresult not_capturing(CUstream stream, CUstreamCaptureStatus *status)
{
    (void)stream;
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

static CUresult stream_id(CUstream stream, unsigned long long *id)
{
    *id = (uintptr_t)stream;
    return CUDA_SUCCESS;
}

#define REPLACE(slot, function) ((slot) = (__typeof__(slot))(void (*)(void))(function))

static void hollow_out(void)
{
    REPLACE(oh_cu.CtxGetCurrent, current_context);
    REPLACE(oh_cu.StreamGetCaptureInfo, not_capturing);
    REPLACE(oh_cu.StreamGetId, stream_id);
    REPLACE(oh_cu.StreamGetGreenCtx, nothing);
    REPLACE(oh_cu.StreamWaitEvent, nothing);
    REPLACE(oh_cu.EventRecord, nothing);
    REPLACE(oh_cu.LaunchKernelEx, nothing);
    REPLACE(oh_real.AllReduce, nothing);
    REPLACE(oh_real.Send, nothing);
    REPLACE(oh_real.GroupStart, nothing);
    REPLACE(oh_real.GroupEnd, nothing);
}

static int direct_onehop(void)
{
    return onehop_all_reduce(buffer, buffer, count, ONEHOP_BF16, ONEHOP_SUM, ours, NULL);
}

static int direct_nccl(void)
{
    return oh_real.AllReduce(buffer, buffer, count, ONEHOP_BF16, ONEHOP_SUM, comm, NULL);
}

static int wrapped(void)
{
    return ncclAllReduce(buffer, buffer, count, ONEHOP_BF16, ONEHOP_SUM, comm, NULL);
}

static int wrapped_in_turn(void)
{
    count ^= 8;
    return wrapped();
}

static int direct_in_turn(void)
{
    count ^= 8;
    return direct_onehop();
}

static int grouped(void)
{
    int result = ncclGroupStart();

    result |= wrapped();
    return result | ncclGroupEnd();
}

static int sent(void)
{
    return ncclSend(buffer, count, ONEHOP_BF16, 1, comm, NULL);
}

static int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static double median(double *samples, int length)
{
    qsort(samples, length, sizeof *samples, by_value);
    return samples[length / 2];
}

static double nanoseconds_each(int (*call)(void))
{
    int64_t start = oh_now_ns();

    for (int i = 0; i < CALLS; i++)
        if (call())
            errx(1, "a call failed: %s", ncclGetLastError(NULL));
    return (double)(oh_now_ns() - start) / CALLS;
}

static uint64_t count_passed(void)
{
    const oh_shape shape = {.collective = OH_ALL_REDUCE, .dtype = ONEHOP_BF16};

    return ours->made[oh_class_of(&shape)][ONEHOP_PATH_DECLINED];
}

static void compare(const char *name, size_t elements, int (*through)(void), int (*direct)(void))
{
    const uint64_t passed = count_passed();
    double with[SAMPLES];
    double without[SAMPLES];

    count = elements;
    for (int i = 0; i < SAMPLES; i++) {
        with[i] = nanoseconds_each(through);
        without[i] = nanoseconds_each(direct);
    }
    if ((count_passed() != passed) != (elements == LARGE))
        errx(1, "%s: the calls took the other path", name);
    double slow = median(with, SAMPLES);
    double fast = median(without, SAMPLES);
    printf("%-34s %8.1f %8.1f %8.1f\n", name, fast, slow, slow - fast);
}

static double milliseconds_to_create(int (*init_all)(oh_nccl_comm *, int, const int *),
                                     int (*destroy)(oh_nccl_comm), int size)
{
    oh_nccl_comm comms[ONEHOP_MAX_RANKS];
    double samples[CREATIONS];

    for (int i = 0; i < CREATIONS; i++) {
        int64_t start = oh_now_ns();
        if (init_all(comms, size, NULL))
            errx(1, "creation failed: %s", ncclGetLastError(NULL));
        samples[i] = (double)(oh_now_ns() - start) / 1e6;
        for (int rank = 0; rank < size; rank++)
            destroy(comms[rank]);
    }
    return median(samples, CREATIONS);
}

/* One rank announces itself and finds the others, which have done so already. */
static double milliseconds_to_meet(int size)
{
    oh_presence ranks[ONEHOP_MAX_RANKS];
    const oh_digest key = oh_hash(&(int64_t){oh_now_ns()}, sizeof(int64_t));
    oh_peers peers;
    int64_t start = 0;

    for (int rank = 0; rank < size; rank++) {
        start = oh_now_ns();
        oh_presence_open(&ranks[rank], "");
        oh_presence_announce(&ranks[rank], &key, rank);
    }
    if (oh_peers_find(&ranks[size - 1], &key, size, &peers) || peers.present != size)
        errx(1, "the ranks did not find each other: %s", onehop_last_error());
    double elapsed = (double)(oh_now_ns() - start) / 1e6;
    for (int rank = 0; rank < size; rank++)
        oh_presence_withdraw(&ranks[rank]);
    return elapsed;
}

static void time_creation(void)
{
    printf("\nms per communicator     finding (measured)   all of ours (simulated driver)\n");
    for (int size = 2; size <= 8; size *= 2)
        printf("%d ranks %25.2f %22.1f\n", size, milliseconds_to_meet(size),
               milliseconds_to_create(ncclCommInitAll, ncclCommDestroy, size) -
                   milliseconds_to_create(oh_real.CommInitAll, oh_real.CommDestroy, size));
}

int main(void)
{
    oh_nccl_comm comms[2];

    for (int i = 0; i < COMMUNICATORS; i++) {
        if (ncclCommInitAll(comms, 2, NULL) || !oh_comm_find(comms[0], OH_USER)->onehop)
            errx(1, "this needs the simulator: LD_LIBRARY_PATH=build/sim");
        comm = comm ? comm : comms[0];
    }
    ours = oh_comm_find(comm, OH_USER)->onehop;
    context = ours->order->context;
    oh_cuda_table driver = oh_cu;
    oh_real_table nccl = oh_real;

    hollow_out();
    printf("%-34s %8s %8s %8s\n", "ns per call (measured)", "direct", "drop-in", "added");
    compare("all-reduce, ours", SMALL, wrapped, direct_onehop);
    compare("all-reduce, ours, changing size", SMALL, wrapped_in_turn, direct_in_turn);
    compare("all-reduce, ours, in a group", SMALL, grouped, direct_onehop);
    compare("all-reduce, passed", LARGE, wrapped, direct_nccl);
    compare("all-reduce, passed, in a group", LARGE, grouped, direct_nccl);
    compare("send", SMALL, sent, direct_nccl);
    oh_cu = driver;
    oh_real = nccl;
    time_creation();
    return 0;
}
