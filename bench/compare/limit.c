#include "bench/compare/limit.h"

#include <errno.h>
#include <error.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "bench/compare/work.h"
#include "transport/shm/exchange.h"

#define EXCHANGES 500
#define READ_BYTES (2 << 20) /* in a batch, within these bounds: */
#define FEWEST_READS 4
#define MOST_READS 200

/* A vector wider than the CPU's would go through the stack. */
typedef uint64_t vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));

static struct {
    struct {
        _Alignas(4096) _Atomic uint64_t turn;
    } flags[2];
    vector data[2][LIMIT_MOST_BYTES / sizeof(vector)];
} * shared;

static uint64_t turn;

/* Rank 1 opens rank 0's memory through /proc. */
void prepare_limit(void)
{
    int file = rank ? -1 : memfd_create("limit", 0);
    int64_t owner[] = {rank ? -1 : getpid(), file};
    char path[64];

    keep_greatest(owner, 2);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)owner[0], (int)owner[1]);
    if (rank)
        file = open(path, O_RDWR);
    if (file < 0 || ftruncate(file, sizeof *shared))
        error(1, errno, "cannot share memory through %s", path);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
    if (shared == MAP_FAILED)
        error(1, errno, "cannot map %s", path);
    keep_greatest(NULL, 0);
    close(file);
}

/* Which way to exchange is fastest depends on the CPU, so all are tried. */
enum {
    SWAP = 1,  /* each rank writes the line that it has just read */
    PAUSE = 2, /* between polls */
    WAYS = 4
};

static void exchange(int way)
{
    const int ours = (int)((rank + (way & SWAP ? turn : 0)) % 2);

    atomic_store_explicit(&shared->flags[ours].turn, ++turn, memory_order_release);
    while (atomic_load_explicit(&shared->flags[!ours].turn, memory_order_acquire) < turn)
        if (way & PAUSE)
            oh_shm_pause();
}

static double time_exchange(void)
{
    int64_t least = INT64_MAX;

    for (int way = 0; way < WAYS; way++) {
        keep_greatest(NULL, 0);
        int64_t time = -oh_now_ns();
        for (int i = 0; i < EXCHANGES; i++)
            exchange(way);
        time += oh_now_ns();
        keep_greatest(&time, 1);
        least = time < least ? time : least;
    }
    return (double)least / EXCHANGES;
}

/* The reading alone: neither the writing, the flags nor the clock. */
static int64_t time_read(size_t count)
{
    vector *const ours = shared->data[rank];
    const vector *const theirs = shared->data[!rank];
    const uint64_t fresh = turn;
    vector wrong = {0};

    for (size_t i = 0; i < count; i++)
        ours[i] = (vector){0} + fresh;
    exchange(0);
    const int64_t before = oh_now_ns();
    const int64_t start = oh_now_ns();
    for (size_t i = 0; i < count; i++)
        wrong |= theirs[i] ^ fresh;
    __asm__ volatile("" : "+m"(wrong));
    const int64_t end = oh_now_ns();
    exchange(0);
    if (wrong[0])
        error(1, 0, "the limit's reader saw stale data");
    return (end - start) - (start - before);
}

double time_limit(size_t bytes)
{
    const size_t wanted = READ_BYTES / bytes;
    const int reads = wanted < FEWEST_READS ? FEWEST_READS
                      : wanted > MOST_READS ? MOST_READS
                                            : (int)wanted;
    const double hop = time_exchange();
    int64_t time = 0;

    keep_greatest(NULL, 0);
    time_read(bytes / sizeof(vector));
    for (int i = 0; i < reads; i++)
        time += time_read(bytes / sizeof(vector));
    keep_greatest(&time, 1);
    const double read = (double)time / reads;
    return hop > read ? hop : read;
}
