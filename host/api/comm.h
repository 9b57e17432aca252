/* The inside of a communicator, for api/ and for the programs. */
#ifndef OH_API_COMM_H
#define OH_API_COMM_H

#include "backend/backend.h"

struct onehop_comm {
    const oh_backend *backend; /* NULL where the GPUs cannot share memory */
    void *state;
    const oh_backend *fallback; /* NULL unless calls go to NCCL */
    void *fallback_state;
    const oh_health *health;
    _Atomic uint64_t made[OH_COLLECTIVES][OH_PATHS]; /* written by one thread, read by any */
    oh_world world;
    onehop_comm *next_logged;
};

/* fallback.c. Collective: creates the back end, and what takes the calls that it will not. */
onehop_status oh_comm_connect(onehop_comm *comm, const oh_backend *backend);

/* paths.c */
void oh_log_first_use(const onehop_comm *comm, const oh_shape *shape, onehop_path path)
    __attribute__((cold));
/* Adds to the info's `calls` and `path_calls`. */
void oh_count_calls(onehop_comm *comm, onehop_info *info);
/* With ONEHOP_LOG=info, the counts are logged once: by oh_log_counts, or else when the process
 * exits. */
void oh_log_counts_at_exit(onehop_comm *comm);
void oh_log_counts(onehop_comm *comm);

/* Runs, enqueues or declines a checked call. `held` is as for the back ends' `hold`. */
static inline onehop_status oh_comm_run(onehop_comm *comm, const oh_call *call, onehop_path path,
                                        bool held)
{
    if (__builtin_expect(atomic_load_explicit(&comm->health->status, memory_order_relaxed), 0))
        return onehop_comm_status(comm);
    _Atomic uint64_t *made = &comm->made[call->shape.collective][path];
    uint64_t before = atomic_load_explicit(made, memory_order_relaxed);
    atomic_store_explicit(made, before + 1, memory_order_relaxed);
    if (!before)
        oh_log_first_use(comm, &call->shape, path);

    if (__builtin_expect(path <= ONEHOP_PATH_TWO_SHOT, 1))
        return comm->backend->run(comm->state, call);
    if (path == ONEHOP_PATH_NCCL)
        return (held ? comm->fallback->hold : comm->fallback->run)(comm->fallback_state, call);
    return oh_fail(ONEHOP_ERR_UNSUPPORTED, "the call is declined: %s",
                   oh_reason(&comm->world.routes, &call->shape, path));
}

#endif
