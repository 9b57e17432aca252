#include "bench/compare/bare.h"

#include <mpi.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/param.h>

#define LINE_BYTES 64
#define ROUND_BYTES (256 << 10)
#define STREAM_SPACING_BYTES 512

/* The two ranks swap these, as onehop's do, so that each line crosses once. */
typedef struct {
    _Atomic unsigned epoch;
    char apart[8192 - sizeof(unsigned)];
    volatile char lines[ROUND_BYTES];
} slot;

static MPI_Win window;
static slot *slots;
static unsigned epoch;

void share_memory(void)
{
    const MPI_Aint page = 4096;
    MPI_Aint bytes = rank ? 0 : 2 * sizeof *slots + page;
    char *start;
    int unit;

    MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &start, &window);
    MPI_Win_shared_query(window, 0, &bytes, &unit, &start);
    slots = (slot *)(start + -(uintptr_t)start % page);
    slots[rank].epoch = epoch;
    MPI_Barrier(MPI_COMM_WORLD);
}

void free_shared_memory(void)
{
    MPI_Win_free(&window);
}

static slot *swap(void)
{
    atomic_store_explicit(&slots[(epoch + rank) % 2].epoch, epoch + 1, memory_order_release);
    slot *held = &slots[(++epoch + rank) % 2];

    while (atomic_load_explicit(&held->epoch, memory_order_acquire) != epoch) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    return held;
}

static void cross(const work *job, size_t streams)
{
    const size_t whole = oh_is_sharded(job->collective) ? job->bytes / 2 : job->bytes;

    for (size_t done = 0; done < whole; done += ROUND_BYTES) {
        const size_t bytes = MIN(whole - done, ROUND_BYTES);
        const size_t stride =
            (howmany(bytes / streams, STREAM_SPACING_BYTES) | 1) * STREAM_SPACING_BYTES;
        slot *held = swap();

        for (size_t first = 0; first < stride; first += LINE_BYTES)
            for (size_t at = first; at < bytes; at += stride)
                held->lines[at]++;
    }
}

void cross_in_4_streams(const work *job)
{
    cross(job, 4);
}

void cross_in_8_streams(const work *job)
{
    cross(job, 8);
}

void copy_alone(const work *job)
{
    const size_t part = job->count;
    const float *restrict send = (const float *)job->send;
    float *restrict recv = (float *)job->recv;

    if (job->collective == OH_REDUCE_SCATTER)
        for (size_t i = 0; i < part; i++)
            recv[i] = send[i] + send[part + i];
    else if (job->collective == OH_ALL_GATHER)
        for (size_t i = 0; i < part; i++)
            recv[i] = recv[part + i] = send[i];
    else
        memcpy(recv, send, job->bytes);
}
