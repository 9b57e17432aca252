/* How one rank runs, times and checks a batch of calls, on the CPU or on a GPU. */
#ifndef BENCH_RUN_DEVICE_H
#define BENCH_RUN_DEVICE_H

#include "base/error.h"
#include "bench/report/report.h"
#include "bench/run/workload.h"
#include "core/comm.h"

typedef struct {
    const bench_options *options;
    onehop_comm *comm;
    onehop_comm *two_shot; /* with --tune */
    void *state;           /* the device's */
} bench_rank;

/* Ranks may be threads of one process that share a GPU, where setting up or freeing can wait for
 * another rank's spinning kernel. So the caller lets all ranks finish one of these steps before any
 * starts the next; only samples follow one another freely. */
typedef struct {
    /* Collective, and fails on all ranks or none. `close` follows either way. */
    onehop_status (*open)(bench_rank *self, bench_machine *machine);
    void (*close)(bench_rank *self);
    /* The calls in a batch, each of which needs `call_bytes` of buffers. */
    int (*batch_calls)(const bench_options *options, size_t call_bytes);
    /* Gets a workload's memory, with the patterns copied to its start. `release` follows either
     * way, and undoes `prepare` too. */
    onehop_status (*allocate)(bench_rank *self, const bench_patterns *patterns, size_t bytes,
                              unsigned char **memory);
    void (*release)(bench_rank *self, unsigned char *memory);
    /* Collective, as `open` is. Sets a bit for each contender that runs this row. */
    onehop_status (*prepare)(bench_rank *self, const bench_workload *work, unsigned *contenders);
    /* Times one sample on fresh inputs. Sets *wrong to a bench_place if a result is wrong. */
    onehop_status (*sample)(bench_rank *self, bench_workload *work, bench_contender contender,
                            float *microseconds_per_call, uint64_t *wrong);
    /* After NCCL's last sample: runs onehop on those same inputs, and checks for the same bits. */
    onehop_status (*cross_check)(bench_rank *self, bench_workload *work, uint64_t *wrong);
} bench_device;

extern const bench_device bench_device_cpu, bench_device_cuda;

/* The cores that this process may run on. */
int bench_count_cores(void);

/* Fails the communicator if `status` is an error. The peers may be waiting in a call, where only
 * that reaches them. */
static inline onehop_status bench_fail_all(const oh_world *world, onehop_status status)
{
    return status ? oh_team_fail(world->team, status, world->rank, "rank %d: %s", world->rank,
                                 onehop_last_error())
                  : ONEHOP_OK;
}

/* A call with no data ends on a rank only when all have started it. */
static inline onehop_status bench_line_up(onehop_comm *comm, void *stream)
{
    return onehop_all_gather(NULL, NULL, 0, ONEHOP_U8, comm, stream);
}

#endif
