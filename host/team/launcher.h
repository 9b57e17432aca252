/* What the launcher (onehop-run, torchrun, deepspeed, mpirun, srun) says about this process. */
#ifndef OH_TEAM_LAUNCHER_H
#define OH_TEAM_LAUNCHER_H

#include <stdbool.h>

#include "onehop.h"

typedef struct {
    const char *name; /* NULL when there is no launcher; the process is then rank 0 of 1 */
    int rank, world_size;
    int local_rank, local_size; /* -1 where the launcher does not say */
    char job[96];               /* the same on this job's ranks, and on no other job's */
    bool job_is_parent; /* no variable names the job, so ranks with other parents are other jobs */
} oh_launcher;

/* The innermost launcher wins. Fails on a malformed variable, naming it. */
onehop_status oh_launcher_detect(oh_launcher *launcher);

#endif
