/* A communicator's life. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/sized.h"
#include "core/submit.h"
#include "team/launcher.h"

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

/* A `given` of 0 leaves *timeout_ms as it is. */
static onehop_status resolve_timeout(const char *name, int64_t given, int64_t *timeout_ms)
{
    if (given < ONEHOP_FOREVER)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "%s is %lld; it must be positive, 0 or ONEHOP_FOREVER",
                       name, (long long)given);
    if (given)
        *timeout_ms = given;
    if (*timeout_ms > LONGEST_TIMEOUT_MS)
        *timeout_ms = ONEHOP_FOREVER;
    return ONEHOP_OK;
}

static onehop_status resolve_settings(const onehop_config *config, oh_settings *settings)
{
    OH_TRY(oh_settings_read(settings));
    OH_TRY(resolve_timeout("timeout_ms", config->timeout_ms, &settings->timeout_ms));
    if ((unsigned)config->fallback > ONEHOP_FALLBACK_NEVER)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown fallback %d", (int)config->fallback);
    if (config->fallback != ONEHOP_FALLBACK_DEFAULT)
        settings->fallback = config->fallback;
    if (config->max_buffer_bytes)
        settings->max_buffer_bytes = config->max_buffer_bytes;
    return ONEHOP_OK;
}

static onehop_status choose_transport(int device, const oh_transport **transport)
{
    if (device == ONEHOP_DEVICE_CPU) {
        *transport = &oh_transport_shm;
        return ONEHOP_OK;
    }
    if (device == ONEHOP_DEVICE_UNSET)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "no device was chosen: set the config's device to a CUDA "
                       "ordinal, ONEHOP_DEVICE_LOCAL_RANK or ONEHOP_DEVICE_CPU");
    if (device < 0 && device != ONEHOP_DEVICE_LOCAL_RANK)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "unknown device %d", device);
#ifdef OH_WITH_CUDA
    *transport = &oh_transport_cuda;
    return ONEHOP_OK;
#else
    return oh_fail(ONEHOP_ERR_UNSUPPORTED, OH_WITHOUT_NVCC);
#endif
}

static void disconnect(onehop_comm *comm)
{
    oh_externals_close(comm->externals);
    if (comm->fallback)
        comm->fallback->destroy(comm->fallback_state);
    if (comm->transport)
        comm->transport->destroy(comm->state);
    else
        oh_team_close(comm->world.team);
    oh_order_close(comm->order);
}

/* What every entry point for any thread starts with: a kernel's failure comes before what follows.
 */
static onehop_status refresh(onehop_comm *comm)
{
    OH_TRY(oh_check_comm(comm));
    if (comm->fallback)
        comm->fallback->poll(comm->fallback_state);
    if (comm->transport && comm->transport->poll)
        comm->transport->poll(comm->state);
    return ONEHOP_OK;
}

static void set_holding(onehop_comm *comm, bool holds)
{
    comm->world.holds_on_failure = holds;
    refresh(comm);
}

static onehop_status open_comm(const onehop_config *config, onehop_comm *comm)
{
    oh_world *world = &comm->world;
    const oh_transport *transport = NULL;

    OH_TRY(choose_transport(config->device, &transport));
    OH_TRY(resolve_rank(config, world));
    OH_TRY(resolve_settings(config, &world->settings));
    world->device = config->device;
    snprintf(comm->name, sizeof comm->name, "%s", config->name ? config->name : "");

    oh_join join = {world->rank,       world->world_size,   config->address,
                    &world->settings,  transport->name,     world->settings.timeout_ms,
                    config->wait_hook, config->wait_context};
    OH_TRY(resolve_timeout("join_timeout_ms", config->join_timeout_ms, &join.timeout_ms));
    OH_TRY(oh_team_join(&join, &world->team));
    comm->health = oh_team_health(world->team);
    onehop_status status = oh_comm_connect(comm, transport);
    if (!status && world->device != ONEHOP_DEVICE_CPU)
        status = oh_agree(world,
                          oh_order_open(world->device, world->settings.graph_mixing, &comm->order));
    if (!status && comm->order)
        status = oh_group_agree_on_key(comm);
    if (status)
        disconnect(comm);
    else if (config->hold_on_failure)
        set_holding(comm, true);
    return status;
}

onehop_status onehop_comm_create(const onehop_config *config, onehop_comm **comm)
{
    onehop_config ours = ONEHOP_CONFIG_INIT;

    if (!comm)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the place for the communicator is null");
    *comm = NULL;
    OH_TRY(oh_sized_read(OH_SIZED_CONFIG, &ours, config));

    onehop_comm *made = calloc(1, sizeof *made);
    if (!made)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a communicator");
    onehop_status status = open_comm(&ours, made);
    if (status) {
        free(made);
        return status;
    }
    oh_process_add(made);
    *comm = made;
    return ONEHOP_OK;
}

/* A caller who has heard of a failure may replay a graph at once, so the device hears of it first.
 */
static onehop_status status_of(onehop_comm *comm, int *culprit)
{
    if (!atomic_load(&comm->health->status))
        return ONEHOP_OK;
    refresh(comm);
    return oh_team_status(comm->world.team, culprit);
}

static void drain(onehop_comm *comm)
{
    while (comm->health->wait_hook && onehop_comm_is_busy(comm) &&
           !oh_team_ask_wait_hook(comm->world.team))
        usleep(1000);
    if (!comm->order || oh_order_drain(comm->order))
        return;
    if (comm->fallback)
        comm->fallback->drain(comm->fallback_state);
    if (comm->transport)
        comm->transport->drain(comm->state);
}

/* A failure that came after this rank's calls had ended, such as a peer's abort, spoiled nothing.
 */
static bool has_untold_failure(const onehop_comm *comm)
{
    return comm->order && !comm->has_told_failure &&
           ((comm->transport && comm->transport->has_failed_call(comm->state)) ||
            (comm->fallback && comm->fallback->has_failed_call(comm->fallback_state)));
}

static void finish(void *argument)
{
    onehop_comm *comm = argument;

    disconnect(comm);
    free(comm->group.calls);
    free(comm);
}

/* A graph may still be launched, so what its kernels touch stays until the graph is destroyed. */
static void finish_after_graphs(onehop_comm *comm)
{
    if (oh_order_has_graphs(comm->order)) {
        if (comm->fallback)
            comm->fallback->leave(comm->fallback_state);
        if (comm->transport)
            comm->transport->leave(comm->state);
        else
            oh_team_goodbye(comm->world.team);
    }
    oh_order_after_graphs(comm->order, finish, comm);
}

onehop_status onehop_comm_destroy(onehop_comm *comm)
{
    char message[OH_MESSAGE_BYTES];

    if (!comm)
        return ONEHOP_OK;
    OH_TRY(oh_check_comm(comm));
    OH_TRY(oh_group_forget(comm));
    set_holding(comm, false);
    drain(comm);
    const onehop_status status = has_untold_failure(comm) ? onehop_comm_status(comm) : ONEHOP_OK;
    snprintf(message, sizeof message, "%s", onehop_last_error());
    oh_process_remove(comm);
    oh_log_counts(comm);
    if (comm->order)
        finish_after_graphs(comm);
    else
        finish(comm);
    return status ? oh_fail(status, "%s", message) : ONEHOP_OK;
}

onehop_status onehop_comm_abort(onehop_comm *comm)
{
    OH_TRY(oh_check_comm(comm));
    /* First, since the driver may not answer while a kernel is held. */
    set_holding(comm, false);
    oh_team_fail(comm->world.team, ONEHOP_ERR_ABORTED, comm->world.rank,
                 "rank %d aborted the communicator", comm->world.rank);
    comm->has_told_failure = true;
    return ONEHOP_OK;
}

onehop_status onehop_comm_status(onehop_comm *comm)
{
    OH_TRY(refresh(comm));
    return oh_tell(comm, status_of(comm, NULL));
}

onehop_status onehop_comm_set_timeout(onehop_comm *comm, int64_t timeout_ms)
{
    OH_TRY(refresh(comm));
    int64_t resolved = comm->world.settings.timeout_ms;
    OH_TRY(resolve_timeout("timeout_ms", timeout_ms, &resolved));
    comm->health->timeout_ms = resolved;
    return ONEHOP_OK;
}

int onehop_comm_is_busy(onehop_comm *comm)
{
    return !oh_check_comm(comm) && comm->order && oh_order_is_running(comm->order);
}

onehop_status onehop_comm_info(onehop_comm *comm, onehop_info *info)
{
    onehop_info ours = ONEHOP_INFO_INIT;

    OH_TRY(refresh(comm));
    OH_TRY(oh_sized_check(OH_SIZED_INFO, info));
    ours.rank = comm->world.rank;
    ours.world_size = comm->world.world_size;
    ours.device = comm->world.device;
    ours.sharing = ONEHOP_SHARING_NONE;
    status_of(comm, &ours.failed_rank);
    oh_count_calls(comm, &ours);
    if (comm->transport)
        comm->transport->info(comm->state, &ours);
    if (comm->fallback)
        comm->fallback->info(comm->fallback_state, &ours);
    oh_sized_copy(OH_SIZED_INFO, info, &ours);
    return ONEHOP_OK;
}

int onehop_version(void)
{
    return ONEHOP_VERSION;
}
