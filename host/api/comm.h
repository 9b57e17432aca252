/* The inside of a communicator, for api/ and for the programs. */
#ifndef OH_API_COMM_H
#define OH_API_COMM_H

#include "backend/backend.h"

struct onehop_comm {
    const oh_backend *backend;
    void *state;
    const oh_health *health;
    _Atomic uint64_t calls; /* written by one thread, read by any */
    oh_world world;
};

/* Runs or enqueues a checked call. */
static inline onehop_status oh_comm_run(onehop_comm *comm, const oh_call *call)
{
    if (__builtin_expect(atomic_load_explicit(&comm->health->status, memory_order_relaxed), 0))
        return oh_bootstrap_status(comm->world.bootstrap, NULL);
    uint64_t calls = atomic_load_explicit(&comm->calls, memory_order_relaxed);
    atomic_store_explicit(&comm->calls, calls + 1, memory_order_relaxed);
    return comm->backend->run(comm->state, call);
}

#endif
