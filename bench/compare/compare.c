/* Times onehop beside the MPI that this is built with, in batches that alternate, so that both meet
 * the machine in the same state. For each collective named and each size, rank 0 prints
 *
 *     collective ranks bytes onehop_us mpi_us ratio
 *
 * Times are medians over the rounds, and the ratio is the median of the rounds' own ratios. */
#include <error.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/call.h"
#include "base/clock.h"

#define ROUNDS 9
#define BATCH_NS 1e6
#define CORES 2

typedef enum { ONEHOP, MPI, REWRITE_ONLY, CONTENDERS } contender;

/* An fp32 sum or gather. `whole` counts the elements of the larger buffer. */
typedef struct {
    oh_collective collective;
    int whole, send_count, recv_count;
    float *send, *recv;
} row;

static int rank, world_size;
static onehop_comm *comm;
static unsigned calls_made;

static void must(onehop_status status)
{
    if (status)
        error(1, 0, "%s", onehop_last_error());
}

/* Whole numbers, so that a sum is exact in any order. */
static float input_value(int of_rank, int index)
{
    return (float)((index & 0xffff) + (of_rank + 1) * (int)(1 + calls_made % 1021));
}

static __attribute__((noinline)) void rewrite_input(const row *work)
{
    calls_made++;
    for (int i = 0; i < work->send_count; i++)
        work->send[i] = input_value(rank, i);
}

static void check_element(const row *work, contender who, int index)
{
    const int first = work->collective == OH_REDUCE_SCATTER ? rank * work->recv_count : 0;
    float expected = 0;

    if (work->collective == OH_ALL_GATHER)
        expected = input_value(index / work->send_count, index % work->send_count);
    for (int peer = 0; peer < world_size && work->collective != OH_ALL_GATHER; peer++)
        expected += input_value(peer, first + index);
    if (work->recv[index] != expected)
        error(1, 0, "%s's %s of %d elements gave %g, not %g, at index %d on rank %d",
              who == MPI ? "MPI" : "onehop", oh_collective_name(work->collective), work->whole,
              work->recv[index], expected, index, rank);
}

static void call_onehop(const row *work)
{
    if (work->collective == OH_ALL_REDUCE)
        must(onehop_all_reduce(work->send, work->recv, work->whole, ONEHOP_F32, ONEHOP_SUM, comm,
                               NULL));
    else if (work->collective == OH_ALL_GATHER)
        must(onehop_all_gather(work->send, work->recv, work->send_count, ONEHOP_F32, comm, NULL));
    else
        must(onehop_reduce_scatter(work->send, work->recv, work->recv_count, ONEHOP_F32, ONEHOP_SUM,
                                   comm, NULL));
}

static void call_mpi(const row *work)
{
    if (work->collective == OH_ALL_REDUCE)
        MPI_Allreduce(work->send, work->recv, work->whole, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else if (work->collective == OH_ALL_GATHER)
        MPI_Allgather(work->send, work->send_count, MPI_FLOAT, work->recv, work->send_count,
                      MPI_FLOAT, MPI_COMM_WORLD);
    else
        MPI_Reduce_scatter_block(work->send, work->recv, work->recv_count, MPI_FLOAT, MPI_SUM,
                                 MPI_COMM_WORLD);
}

static void make_calls(const row *work, contender who, int calls)
{
    for (int call = 0; call < calls; call++) {
        rewrite_input(work);
        if (who == ONEHOP)
            call_onehop(work);
        else if (who == MPI)
            call_mpi(work);
    }
}

/* Also the barrier. It is onehop's because a spinning MPI would hold up ranks that share a core. */
static void keep_greatest(int64_t *values, size_t count)
{
    must(onehop_all_reduce(values, values, count, ONEHOP_I64, ONEHOP_MAX, comm, NULL));
}

/* Nanoseconds a call, from the first rank's start to the last one's end. Untimed calls come first,
 * to warm the caches, and the whole of the last result is checked. */
static double time_batch(const row *work, contender who, int calls)
{
    int64_t span[2];

    make_calls(work, who, (calls + 3) / 4);
    keep_greatest(NULL, 0);
    span[0] = -oh_now_ns();
    make_calls(work, who, calls);
    span[1] = oh_now_ns();
    keep_greatest(span, 2);
    for (int i = 0; i < work->recv_count && who != REWRITE_ONLY; i++)
        check_element(work, who, i);
    return (double)(span[1] + span[0]) / calls;
}

static int calls_in_batch(const row *work, contender who)
{
    int calls = 1;

    /* Two long batches in a row, since one may only have been interrupted. */
    for (int long_batches = 0; long_batches < 2;) {
        if (time_batch(work, who, calls) * calls >= BATCH_NS) {
            long_batches++;
        } else {
            long_batches = 0;
            calls *= 2;
        }
    }
    return calls;
}

static int by_value(const void *left, const void *right)
{
    const double *a = left;
    const double *b = right;

    return (*a > *b) - (*a < *b);
}

static double median(double *values)
{
    qsort(values, ROUNDS, sizeof *values, by_value);
    return values[ROUNDS / 2];
}

static void time_row(const row *work)
{
    int calls[CONTENDERS];
    double times[CONTENDERS][ROUNDS];
    double ratios[ROUNDS];

    for (contender who = 0; who < CONTENDERS; who++)
        calls[who] = calls_in_batch(work, who);
    for (int round = 0; round < ROUNDS; round++) {
        for (int turn = 0; turn < CONTENDERS; turn++) {
            contender who = round % 2 ? turn : CONTENDERS - 1 - turn;
            times[who][round] = time_batch(work, who, calls[who]);
        }
    }
    const double rewrite = median(times[REWRITE_ONLY]);
    for (int round = 0; round < ROUNDS; round++)
        ratios[round] = (times[MPI][round] - rewrite) / (times[ONEHOP][round] - rewrite);
    if (rank == 0)
        printf("%s %d %zu %.3f %.3f %.3f\n", oh_collective_name(work->collective), world_size,
               work->whole * sizeof(float), (median(times[ONEHOP]) - rewrite) / 1e3,
               (median(times[MPI]) - rewrite) / 1e3, median(ratios));
}

static void compare(oh_collective collective, long bytes)
{
    const int part = (int)(bytes / sizeof(float) / world_size);
    row work = {.collective = collective, .whole = part * world_size};

    if (part < 1 || bytes > 1 << 30)
        error(1, 0, "a size must be from 4 bytes a rank to 1 GiB, not %ld", bytes);
    work.send_count = collective == OH_ALL_GATHER ? part : work.whole;
    work.recv_count = collective == OH_REDUCE_SCATTER ? part : work.whole;
    if (posix_memalign((void **)&work.send, 64, work.send_count * sizeof(float)) ||
        posix_memalign((void **)&work.recv, 64, work.recv_count * sizeof(float)))
        error(1, 0, "no memory for %ld bytes", bytes);
    time_row(&work);
    free(work.send);
    free(work.recv);
}

/* With more ranks than CORES, they take the first CORES allowed CPUs in turn. */
static void crowd_together(void)
{
    cpu_set_t cpus;
    int seen = 0;

    if (sched_getaffinity(0, sizeof cpus, &cpus))
        error(1, 0, "cannot read which CPUs are allowed");
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && seen++ != rank % CORES)
            CPU_CLR(cpu, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus))
        error(1, 0, "the comparison needs %d CPUs", CORES);
}

static void join(void)
{
    onehop_config config = ONEHOP_CONFIG_INIT;

    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    if (world_size > CORES)
        crowd_together();
    config.device = ONEHOP_DEVICE_CPU;
    must(onehop_comm_create(&config, &comm));
}

int main(int argc, char **argv)
{
    oh_collective collective = OH_ALL_REDUCE;

    while (argc > 2 && collective < OH_RMSNORM && strcmp(argv[1], oh_collective_name(collective)))
        collective++;
    if (argc <= 2 || collective == OH_RMSNORM)
        error(2, 0, "give all-reduce, all-gather or reduce-scatter, and then sizes in bytes");
    MPI_Init(&argc, &argv);
    join();
    for (int i = 2; i < argc; i++)
        compare(collective, strtol(argv[i], NULL, 10));
    must(onehop_comm_destroy(comm));
    MPI_Finalize();
    return 0;
}
