/* A whole world in one process: each rank joins from a thread of its own, as it would alone. */
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

#include "core/comm.h"
#include "core/sized.h"

typedef struct {
    sem_t open;
    bool cancelled;
} gate;

typedef struct {
    pthread_t thread;
    gate *gate;
    onehop_config config;
    onehop_comm *comm;
    oh_saved_error outcome;
} joiner;

/* No rank joins until all the threads exist, or it would wait out the timeout for a missing one. */
static void *join(void *argument)
{
    joiner *self = argument;

    while (sem_wait(&self->gate->open))
        continue;
    if (!self->gate->cancelled)
        self->outcome = oh_save_error(onehop_comm_create(&self->config, &self->comm));
    return NULL;
}

static onehop_status join_all(joiner *joiners, int count)
{
    gate start = {.cancelled = false};
    int started = 0;

    sem_init(&start.open, 0, 0);
    for (; started < count; started++) {
        joiners[started].gate = &start;
        if (pthread_create(&joiners[started].thread, NULL, join, &joiners[started]))
            break;
    }
    start.cancelled = started < count;
    for (int rank = 0; rank < started; rank++)
        sem_post(&start.open);
    for (int rank = 0; rank < started; rank++)
        pthread_join(joiners[rank].thread, NULL);
    sem_destroy(&start.open);

    if (start.cancelled)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no thread could be started for rank %d", started);
    for (int rank = 0; rank < count; rank++)
        OH_TRY(oh_restore_error(&joiners[rank].outcome));
    return ONEHOP_OK;
}

static onehop_status check(int count, const int *devices, onehop_comm **comms)
{
    if (!comms)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the place for the communicators is null");
    if (count < 1 || count > ONEHOP_MAX_RANKS)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the count is %d; it must be 1 to %d", count,
                       ONEHOP_MAX_RANKS);
    for (int rank = 0; rank < count; rank++)
        comms[rank] = NULL;
    for (int rank = 0; devices && rank < count; rank++)
        if (devices[rank] < 0)
            return oh_fail(ONEHOP_ERR_ARGUMENT,
                           "devices[%d] is %d, not a CUDA ordinal; CPU ranks each need a thread or "
                           "a process, and onehop_comm_create",
                           rank, devices[rank]);
    return ONEHOP_OK;
}

onehop_status onehop_comm_create_all(const onehop_config *config, int count, const int *devices,
                                     onehop_comm **comms)
{
    onehop_config common = ONEHOP_CONFIG_INIT;
    char address[ONEHOP_ADDRESS_BYTES];

    OH_TRY(check(count, devices, comms));
    if (config)
        OH_TRY(oh_sized_read(OH_SIZED_CONFIG, &common, config));
    OH_TRY(onehop_make_local_address(address));
    common.world_size = count;
    common.address = address;

    joiner *joiners = calloc(count, sizeof *joiners);
    if (!joiners)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for %d communicators", count);
    for (int rank = 0; rank < count; rank++) {
        joiners[rank].config = common;
        joiners[rank].config.wait_hook = NULL; /* it is for the caller's thread */
        joiners[rank].config.rank = rank;
        joiners[rank].config.device = devices ? devices[rank] : rank;
    }
    const oh_saved_error error = oh_save_error(join_all(joiners, count));
    for (int rank = 0; rank < count; rank++) {
        if (error.status) {
            onehop_comm_destroy(joiners[rank].comm);
            continue;
        }
        comms[rank] = joiners[rank].comm;
        comms[rank]->health->wait_hook = comms[rank]->kept.wait_hook = common.wait_hook;
    }
    free(joiners);
    return oh_restore_error(&error);
}
