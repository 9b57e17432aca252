/* One rank of the fallback: NCCL's communicator, the thread that keeps it, and the marks. */
#ifndef OH_TRANSPORT_NCCL_STATE_H
#define OH_TRANSPORT_NCCL_STATE_H

#include <pthread.h>

#include "driver/context.h"
#include "driver/nccl.h"
#include "kernels/gpu/marks.h"
#include "transport/transport.h"

typedef enum {
    OH_KEEPER_STARTING,
    OH_KEEPER_WAITING, /* for the id */
    OH_KEEPER_JOINING,
    OH_KEEPER_READY,
    OH_KEEPER_REFUSED,
    OH_KEEPER_DONE
} oh_keeper_state;

/* NCCL lets one thread at a time use a communicator. */
typedef enum { OH_USER_NOBODY, OH_USER_CALLER, OH_USER_KEEPER } oh_nccl_user;

typedef struct oh_nccl {
    oh_nccl_table nccl;
    oh_nccl_comm comm;
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUfunction mark_start, mark_end;
    oh_marks *marks;
    CUdeviceptr marks_on_device;
    bool has_peer_in_process;

    /* The call on its way, for calls.c. */
    const oh_call *call;
    CUdeviceptr staging;
    onehop_status outcome;
    struct oh_nccl *next;
    _Atomic oh_nccl_user user; /* who is, or is about to be, inside NCCL with `comm` */

    /* The rest is for keeper.c, under the lock. */
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    oh_keeper_state keeper;
    oh_nccl_id id;
    int rank, world_size;
    const oh_world *world; /* NULL once the keeper is dismissed */
    bool failed;           /* as of then */
    bool orphaned;         /* nobody waits for the keeper, so it frees all this */
    char refusal[OH_MESSAGE_BYTES];
} oh_nccl;

static inline bool oh_nccl_claim(oh_nccl *self, oh_nccl_user user)
{
    oh_nccl_user nobody = OH_USER_NOBODY;

    return atomic_compare_exchange_strong(&self->user, &nobody, user);
}

/* keeper.c. *started: it must be dismissed, whatever the outcome. */
onehop_status oh_keeper_start(oh_nccl *self, bool *started);
/* Collective: returns once NCCL's communicator is made on all ranks, or refused on one. */
onehop_status oh_keeper_join(oh_nccl *self);
/* From here on the keeper touches neither the world nor the marks. */
void oh_keeper_dismiss(oh_nccl *self, bool failed);
/* Waits a while for it to end NCCL's communicator. Frees `self`, then or later. */
void oh_keeper_release(oh_nccl *self);

/* calls.c. Fails the communicator with the last error; or, if a rank has left, with that. */
onehop_status oh_nccl_fail(const oh_nccl *self, onehop_status status);
/* The back end's functions of the same names. */
onehop_status oh_nccl_run(void *state, const oh_call *call);
onehop_status oh_nccl_hold(void *state, const oh_call *call);
onehop_status oh_nccl_release(void);

#endif
