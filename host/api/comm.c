/* A communicator's life. */
#include <stdlib.h>

#include "api/group.h"
#include "api/sized.h"
#include "bootstrap/launcher.h"

/* Longer waits would overflow a count of nanoseconds, and are forever in practice. */
#define LONGEST_TIMEOUT_MS (INT64_C(1) << 42)

static onehop_status resolve_rank(const onehop_config *config, oh_world *world)
{
    world->rank = config->rank;
    world->world_size = config->world_size;
    if (config->rank == ONEHOP_FROM_LAUNCHER || config->world_size == ONEHOP_FROM_LAUNCHER) {
        oh_launcher launcher;
        OH_TRY(oh_launcher_detect(&launcher));
        if (config->world_size == ONEHOP_FROM_LAUNCHER)
            world->world_size = launcher.world_size;
        if (config->rank == ONEHOP_FROM_LAUNCHER) {
            if (!launcher.name && world->world_size > 1)
                return oh_fail(ONEHOP_ERR_ARGUMENT,
                               "the config has no rank, and no launcher gives one");
            world->rank = launcher.rank;
        }
    }
    if (world->world_size < 1 || world->world_size > ONEHOP_MAX_RANKS)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the world size is %d; it must be 1 to %d",
                       world->world_size, ONEHOP_MAX_RANKS);
    if (world->rank < 0 || world->rank >= world->world_size)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "rank %d is out of range for a world size of %d",
                       world->rank, world->world_size);
    return ONEHOP_OK;
}

static onehop_status resolve_settings(const onehop_config *config, oh_settings *settings)
{
    OH_TRY(oh_settings_read(settings));
    if (config->timeout_ms < ONEHOP_FOREVER)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "timeout_ms is %lld; it must be positive, 0 or ONEHOP_FOREVER",
                       (long long)config->timeout_ms);
    if ((unsigned)config->fallback > ONEHOP_FALLBACK_NEVER)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown fallback %d", (int)config->fallback);
    if (config->timeout_ms)
        settings->timeout_ms = config->timeout_ms;
    if (settings->timeout_ms > LONGEST_TIMEOUT_MS)
        settings->timeout_ms = ONEHOP_FOREVER;
    if (config->fallback != ONEHOP_FALLBACK_DEFAULT)
        settings->fallback = config->fallback;
    if (config->max_buffer_bytes)
        settings->max_buffer_bytes = config->max_buffer_bytes;
    return ONEHOP_OK;
}

static onehop_status choose_backend(int device, const oh_backend **backend)
{
    if (device == ONEHOP_DEVICE_CPU) {
        *backend = &oh_backend_shm;
        return ONEHOP_OK;
    }
    if (device == ONEHOP_DEVICE_UNSET)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "no device was chosen: set the config's device to a CUDA "
                       "ordinal, ONEHOP_DEVICE_LOCAL_RANK or ONEHOP_DEVICE_CPU");
    if (device < 0 && device != ONEHOP_DEVICE_LOCAL_RANK)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown device %d", device);
#ifdef OH_WITH_CUDA
    *backend = &oh_backend_cuda;
    return ONEHOP_OK;
#else
    return oh_fail(ONEHOP_ERR_UNSUPPORTED, OH_WITHOUT_NVCC);
#endif
}

static void disconnect(onehop_comm *comm)
{
    if (comm->fallback)
        comm->fallback->destroy(comm->fallback_state);
    if (comm->backend)
        comm->backend->destroy(comm->state);
    else
        oh_bootstrap_close(comm->world.bootstrap);
}

static onehop_status open_comm(const onehop_config *config, onehop_comm *comm)
{
    oh_world *world = &comm->world;
    const oh_backend *backend = NULL;

    OH_TRY(choose_backend(config->device, &backend));
    OH_TRY(resolve_rank(config, world));
    OH_TRY(resolve_settings(config, &world->settings));
    world->device = config->device;

    const oh_join join = {world->rank, world->world_size, config->address, &world->settings,
                          backend->name};
    OH_TRY(oh_bootstrap_join(&join, &world->bootstrap));
    comm->health = oh_bootstrap_health(world->bootstrap);
    onehop_status status = oh_comm_connect(comm, backend);
    if (status)
        disconnect(comm);
    return status;
}

onehop_status onehop_comm_create(const onehop_config *config, onehop_comm **comm)
{
    if (!comm)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the place for the communicator is null");
    *comm = NULL;
    OH_TRY(oh_check_struct(config, sizeof *config, "onehop_config", "ONEHOP_CONFIG_INIT"));

    onehop_comm *made = calloc(1, sizeof *made);
    if (!made)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a communicator");
    onehop_status status = open_comm(config, made);
    if (status) {
        free(made);
        return status;
    }
    oh_log_counts_at_exit(made);
    *comm = made;
    return ONEHOP_OK;
}

onehop_status onehop_comm_destroy(onehop_comm *comm)
{
    if (!comm)
        return ONEHOP_OK;
    if (oh_group_holds(comm))
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the communicator has calls in a group that has not ended");
    if (comm->fallback)
        comm->fallback->drain(comm->fallback_state);
    if (comm->backend && comm->backend->drain)
        comm->backend->drain(comm->state);
    oh_log_counts(comm);
    disconnect(comm);
    free(comm);
    return ONEHOP_OK;
}

/* What every entry point for any thread starts with: a kernel's failure comes before what follows.
 */
static onehop_status refresh(onehop_comm *comm)
{
    if (!comm)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the communicator is null");
    if (comm->backend && comm->backend->poll)
        comm->backend->poll(comm->state);
    if (comm->fallback)
        comm->fallback->poll(comm->fallback_state);
    return ONEHOP_OK;
}

/* A caller who has heard of a failure may replay a graph at once, so the device hears of it first.
 */
static onehop_status status_of(onehop_comm *comm, int *culprit)
{
    if (!atomic_load(&comm->health->status))
        return ONEHOP_OK;
    refresh(comm);
    return oh_bootstrap_status(comm->world.bootstrap, culprit);
}

onehop_status onehop_comm_abort(onehop_comm *comm)
{
    OH_TRY(refresh(comm));
    oh_bootstrap_fail(comm->world.bootstrap, ONEHOP_ERR_ABORTED, comm->world.rank,
                      "rank %d aborted the communicator", comm->world.rank);
    return refresh(comm);
}

onehop_status onehop_comm_status(onehop_comm *comm)
{
    OH_TRY(refresh(comm));
    return status_of(comm, NULL);
}

onehop_status onehop_comm_info(onehop_comm *comm, onehop_info *info)
{
    OH_TRY(refresh(comm));
    if (!info || info->size < sizeof *info)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the onehop_info is null or too small: start from ONEHOP_INFO_INIT");
    *info = (onehop_info){
        .size = info->size,
        .rank = comm->world.rank,
        .world_size = comm->world.world_size,
        .device = comm->world.device,
        .sharing = ONEHOP_SHARING_NONE,
    };
    if (status_of(comm, &info->failed_rank) == ONEHOP_OK)
        info->failed_rank = -1;
    oh_count_calls(comm, info);
    if (comm->backend)
        comm->backend->info(comm->state, info);
    if (comm->fallback)
        comm->fallback->info(comm->fallback_state, info);
    return ONEHOP_OK;
}

int onehop_version(void)
{
    return ONEHOP_VERSION;
}
