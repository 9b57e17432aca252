#include "tools/probe/trials/transfer.h"

#include <stdlib.h>

#include "base/clock.h"
#include "core/comm.h"
#include "tools/probe/trials/findings.h"

static uint32_t expected(size_t position, int sample)
{
    return (uint32_t)(position + 1) * 2654435761U + (uint32_t)sample;
}

/* The first half of the calls lines the ranks up. */
static onehop_status run_on_cpu(onehop_comm *comm, probe_load load, uint32_t *words,
                                double *microseconds)
{
    const uint32_t *ours = words + comm->world.rank * load.words;
    int64_t start = 0;

    for (int call = 0; call < 2 * load.calls; call++) {
        if (call == load.calls)
            start = oh_now_ns();
        OH_TRY(onehop_all_gather(ours, words, load.words, ONEHOP_U32, comm, NULL));
    }
    *microseconds = (double)(oh_now_ns() - start) / 1e3;
    return ONEHOP_OK;
}

static onehop_status take_sample(onehop_comm *comm, probe_load load, probe_gpu_batch *batch,
                                 uint32_t *words, int sample, double *microseconds)
{
    size_t ours = comm->world.rank * load.words;
    size_t theirs = load.words - ours;

    for (size_t i = 0; i < load.words; i++) {
        words[ours + i] = expected(ours + i, sample);
        words[theirs + i] = ~expected(theirs + i, sample);
    }
#ifdef OH_WITH_CUDA
    if (batch)
        OH_TRY(probe_gpu_run(batch, words, microseconds));
#endif
    if (!batch)
        OH_TRY(run_on_cpu(comm, load, words, microseconds));
    for (size_t i = 0; i < load.words; i++)
        if (words[theirs + i] != expected(theirs + i, sample))
            return oh_fail(ONEHOP_ERR_SYSTEM,
                           "stores from rank %d reached rank %d changed, at byte %zu",
                           !comm->world.rank, comm->world.rank, 4 * i);
    return ONEHOP_OK;
}

onehop_status probe_transfer(onehop_comm *comm, probe_load load, double *microseconds)
{
    double times[PROBE_MOST_SAMPLES] = {0};
    probe_gpu_batch *batch = NULL;
    uint32_t *words = calloc(2 * load.words, sizeof *words);

    if (!words)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    onehop_status status = ONEHOP_OK;
#ifdef OH_WITH_CUDA
    if (comm->world.device != ONEHOP_DEVICE_CPU)
        status = probe_gpu_open(comm, load, &batch);
#endif
    for (int sample = 0; !status && sample < load.samples; sample++)
        status = take_sample(comm, load, batch, words, sample, &times[sample]);
#ifdef OH_WITH_CUDA
    probe_gpu_close(batch);
#endif
    free(words);
    *microseconds = probe_median(times, load.samples) / load.calls;
    return status;
}
