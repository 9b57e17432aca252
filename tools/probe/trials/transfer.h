/* Checked and timed all-gathers between the two ranks of a communicator. */
#ifndef PROBE_TRIALS_TRANSFER_H
#define PROBE_TRIALS_TRANSFER_H

#include "base/error.h"

#define PROBE_MOST_SAMPLES 7

typedef struct {
    size_t words; /* of 32 bits, that each rank sends */
    int calls;    /* in a sample */
    int samples;
} probe_load;

/* Gives the median time of a call. A wrong result is a failure. */
onehop_status probe_transfer(onehop_comm *comm, probe_load load, double *microseconds);

/* Makes the device's context current for good. Else each communicator would make and end one, which
 * takes a real driver most of a second. */
onehop_status probe_gpu_hold(int ordinal);

/* For transfer.c. `words` holds both ranks' parts, and is gathered in place. */
typedef struct probe_gpu_batch probe_gpu_batch;
onehop_status probe_gpu_open(onehop_comm *comm, probe_load load, probe_gpu_batch **batch);
onehop_status probe_gpu_run(probe_gpu_batch *batch, uint32_t *words, double *microseconds);
void probe_gpu_close(probe_gpu_batch *batch);

#endif
