/* What the launcher (onehop-run, torchrun, deepspeed, mpirun, srun) says about this process. */
#ifndef OH_TEAM_LAUNCHER_H
#define OH_TEAM_LAUNCHER_H

#include <stdbool.h>
#include <sys/types.h>

#include "base/digest.h"

typedef struct {
    const char *name; /* NULL when there is no launcher; the process is then rank 0 of 1 */
    int rank, world_size;
    int local_rank, local_size; /* -1 where the launcher does not say */
    char job[OH_HEX_BYTES];     /* the same on this job's ranks of this host */
    uint64_t id; /* the same on all of this job's ranks and on no other job's; or 0 */
    /* Where no variable is sure to differ between jobs: the process that started this rank, and the
     * launcher around that, if it has only copied that launcher's rank. Else 0. */
    uint64_t parents[2];
    bool is_orphan; /* that process has ended, so nothing tells this job from another */
} oh_launcher;

/* The innermost launcher wins. Fails on a malformed variable or an unknown launcher, naming it. */
onehop_status oh_launcher_detect(oh_launcher *launcher);

/* 0 if it cannot be told. */
pid_t oh_parent_of(pid_t pid);

#endif
