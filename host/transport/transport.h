/* What a back end does for a communicator. */
#ifndef OH_TRANSPORT_H
#define OH_TRANSPORT_H

#include "base/log.h"
#include "core/call.h"
#include "plan/routes.h"
#include "team/team.h"

/* The config's pool of threads. `run` is NULL if there is none. */
typedef struct {
    int (*threads)(void *context);
    void (*run)(void *context, int tasks, void (*task)(void *argument, int index), void *argument);
    void *context;
} oh_pool;

/* Outlives the back end's state, but for `team`, which `destroy` takes over. */
typedef struct {
    int rank, world_size;
    int device;           /* a CUDA ordinal, or ONEHOP_DEVICE_CPU */
    oh_settings settings; /* after the config has overridden them */
    oh_pool pool;
    oh_team *team;
    oh_machine machine;   /* from the CUDA back end's `create` */
    int resident_blocks;  /* likewise: how many of its blocks this rank's GPU holds at once */
    uint64_t failed_flag; /* likewise, if it succeeds: its kernels' word in device memory */
    oh_routes routes;
    /* While the ranks join: some are resuming, so their machine and routes are kept. */
    bool keeps_routes;
    /* The config's, until abort, suspend or destroy. `poll` passes it on to the device. */
    atomic_bool holds_on_failure;
} oh_world;

/* Ends a step on all ranks: gives the lowest failing rank's status and message, or ONEHOP_OK. */
static inline onehop_status oh_agree(const oh_world *world, onehop_status mine)
{
    onehop_status agreed = ONEHOP_OK;
    onehop_status status = oh_team_agree(world->team, mine, &agreed);

    return status ? status : agreed ? agreed : mine;
}

static inline bool oh_has_failed(const oh_world *world)
{
    return atomic_load(&oh_team_health(world->team)->status);
}

/* The lowest rank that has left, or -1. */
static inline int oh_first_departure(const oh_world *world)
{
    const oh_health *health = oh_team_health(world->team);

    for (int peer = 0; peer < world->world_size; peer++)
        if (atomic_load(&health->left[peer]))
            return peer;
    return -1;
}

/* Another thread may clear it meanwhile, and its word must be the last. */
static inline void oh_pass_on_holding(const oh_world *world, uint32_t *word)
{
    bool holds;

    do {
        holds = world->holds_on_failure;
        __atomic_store_n(word, holds, __ATOMIC_SEQ_CST);
    } while (holds != world->holds_on_failure);
}

#define OH_PATH_BYTES 64

typedef struct {
    const char *name; /* "the CPU back end" */
    /* Collective. Fails on all ranks or none, leaving nothing behind. Turns a device of
     * ONEHOP_DEVICE_LOCAL_RANK into its ordinal, and sets the routes' limits and basis. After a
     * failure it may keep the team until the peers have left, and then sets it to NULL. If the
     * failure is only that the GPUs cannot share memory, the machine's link is OH_LINK_NONE. */
    onehop_status (*create)(oh_world *world, void **state);
    /* On a GPU: waits for all that its kernels may be part of. Comes before `destroy`. */
    void (*drain)(void *state);
    /* On a GPU: whether a call of this rank has ended without its result. */
    bool (*has_failed_call)(void *state);
    /* On a GPU, after `drain`, if graphs will keep the state: leaves the peers now, and makes every
     * replay give NaN. `destroy` follows later, on any thread. */
    void (*leave)(void *state);
    /* A back end whose state is in graphs has these four. Any other is destroyed, and created anew.
     * `seal` makes every later replay give NaN, with no buffer; unless `is_drained`, it first waits
     * for the device. `suspend` then lets go of the buffers, and takes over the team, which is NULL
     * if it has done so before. `resume` meets the peers' `resume` or `create`. If that fails,
     * `seal` and `suspend` follow. */
    onehop_status (*seal)(void *state, bool is_drained);
    void (*suspend)(void *state);
    onehop_status (*resume)(oh_world *world, void *state);
    size_t (*suspended_bytes)(const void *state); /* that it holds; from any thread */
    /* The fallback's, for a process that exits with no destroy. It makes no call to the driver. */
    void (*at_exit)(void *state);
    /* Needs no peer. Unless it is the fallback, closes the team, now or once the peers have
     * left. */
    void (*destroy)(void *state);
    /* The call is checked and the communicator had not failed. Takes no lock, allocates nothing. */
    onehop_status (*run)(void *state, const oh_call *call);
    /* If it runs users' kernels: why it cannot run this one. */
    onehop_status (*check_kernel)(const void *state, const onehop_kernel *kernel);
    /* The fallback's, for a group: `hold` may keep one call, which must stay valid, until this
     * thread's `release` runs all that are held. */
    onehop_status (*hold)(void *state, const oh_call *call);
    onehop_status (*release)(void);
    /* Optional: hands a failure that the device has recorded to oh_team_fail, and tells the device
     * of any other. From any thread; it never waits for a call. */
    void (*poll)(void *state);
    /* Fills in sharing, multicast, buffer_bytes and max_blocks; and, if graphs replay them, its
     * paths' counts since the ranks last joined. */
    void (*info)(void *state, onehop_info *info);
    /* The path that a call of this shape takes, in a few words: "one-shot avx2". */
    void (*path)(const void *state, const oh_shape *shape, char text[OH_PATH_BYTES]);
    /* Optional: fills in the plan's grid. */
    void (*grid)(const void *state, const oh_shape *shape, onehop_plan *plan);
} oh_transport;

extern const oh_transport oh_transport_shm, oh_transport_cuda, oh_transport_nccl;

#endif
