#ifndef BENCH_AGREE_H
#define BENCH_AGREE_H

#include "backend/backend.h"

/* Ends a step on all ranks: gives the lowest failing rank's status and message, or ONEHOP_OK. */
static inline onehop_status bench_agree(const oh_world *world, onehop_status mine)
{
    onehop_status agreed = ONEHOP_OK;
    onehop_status status = oh_bootstrap_agree(world->bootstrap, mine, &agreed);

    return status ? status : agreed ? agreed : mine;
}

#endif
