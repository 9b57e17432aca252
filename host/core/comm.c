/* A communicator's life: create, suspend, resume and destroy, and what any thread may ask. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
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

/* Any thread */

oh_health oh_suspended = {.status = ONEHOP_ERR_SUSPENDED};

static void unlock(onehop_comm *const *comm)
{
    pthread_rwlock_unlock(&(*comm)->lock);
}

/* How every entry point for any thread starts. The lock is held until it returns. */
#define ENTER(comm)                                                                                \
    OH_TRY(oh_check_comm(comm));                                                                   \
    pthread_rwlock_rdlock(&(comm)->lock);                                                          \
    __attribute__((cleanup(unlock))) onehop_comm *const locked = (comm)

/* Takes in a failure that the device has recorded, and tells the device of any other. */
static void refresh(onehop_comm *comm)
{
    if (oh_is_suspended(comm))
        return;
    if (comm->fallback)
        comm->fallback->poll(comm->fallback_state);
    if (comm->transport && comm->transport->poll)
        comm->transport->poll(comm->state);
}

static void set_holding(onehop_comm *comm, bool holds)
{
    comm->world.holds_on_failure = holds;
    refresh(comm);
}

static bool has_replayed_while_suspended(const onehop_comm *comm)
{
    return comm->kept.has_replayed || (!comm->kept.is_changing && comm->order && comm->transport &&
                                       comm->transport->has_failed_call(comm->state));
}

#define REPLAYED                                                                                   \
    "a graph was replayed while the communicator was suspended, and its calls have failed"

/* A caller who hears of a failure may replay a graph at once, so the device is told first. */
static onehop_status status_of(onehop_comm *comm, int *culprit)
{
    refresh(comm);
    if (!atomic_load(&comm->health->status))
        return ONEHOP_OK;
    if (oh_is_suspended(comm)) {
        const bool has_replayed = has_replayed_while_suspended(comm);
        if (culprit)
            *culprit = has_replayed ? comm->world.rank : -1;
        return oh_fail(ONEHOP_ERR_SUSPENDED,
                       has_replayed ? REPLAYED : "the communicator is suspended");
    }
    refresh(comm);
    return oh_team_status(comm->world.team, culprit);
}

onehop_status onehop_comm_status(onehop_comm *comm)
{
    ENTER(comm);
    return oh_tell(comm, status_of(comm, NULL));
}

onehop_status onehop_comm_abort(onehop_comm *comm)
{
    ENTER(comm);
    comm->kept.is_aborted = true;
    if (oh_is_suspended(comm))
        return ONEHOP_OK;
    /* First, since the driver may not answer while a kernel is held. */
    set_holding(comm, false);
    oh_team_fail(comm->world.team, ONEHOP_ERR_ABORTED, comm->world.rank,
                 "rank %d aborted the communicator", comm->world.rank);
    comm->has_told_failure = true;
    return ONEHOP_OK;
}

onehop_status onehop_comm_set_timeout(onehop_comm *comm, int64_t timeout_ms)
{
    ENTER(comm);
    int64_t resolved = comm->world.settings.timeout_ms;

    refresh(comm);
    OH_TRY(resolve_timeout("timeout_ms", timeout_ms, &resolved));
    comm->kept.timeout_ms = comm->health->timeout_ms = resolved;
    return ONEHOP_OK;
}

int onehop_comm_is_busy(onehop_comm *comm)
{
    return !oh_check_comm(comm) && comm->order && oh_order_is_running(comm->order);
}

/* A GPU's counts start again with each resume. */
static void describe(onehop_comm *comm, onehop_info *info)
{
    const onehop_info *earlier = &comm->kept.info;

    *info = (onehop_info){
        sizeof *info,     comm->world.rank,  comm->world.world_size,           comm->world.device,
        earlier->sharing, .failed_rank = -1, .max_blocks = earlier->max_blocks};
    status_of(comm, &info->failed_rank);
    oh_count_calls(comm, info);
    for (onehop_path path = 0; comm->order && path < ONEHOP_PATH_DECLINED; path++)
        info->path_calls[path] = 0;
    if (oh_is_suspended(comm)) {
        if (comm->order && comm->transport)
            info->buffer_bytes = comm->transport->suspended_bytes(comm->state);
    } else {
        if (comm->transport)
            comm->transport->info(comm->state, info);
        if (comm->fallback)
            comm->fallback->info(comm->fallback_state, info);
    }
    for (onehop_path path = 0; comm->order && path < ONEHOP_PATH_DECLINED; path++)
        info->path_calls[path] += earlier->path_calls[path];
}

onehop_status onehop_comm_info(onehop_comm *comm, onehop_info *info)
{
    ENTER(comm);
    onehop_info ours;

    OH_TRY(oh_sized_check(OH_SIZED_INFO, info));
    describe(comm, &ours);
    oh_sized_copy(OH_SIZED_INFO, info, &ours);
    return ONEHOP_OK;
}

/* Joining */

static int ask_while_resuming(void *argument)
{
    const onehop_comm *comm = argument;

    return comm->kept.is_aborted ||
           (comm->kept.wait_hook && comm->kept.wait_hook(comm->kept.wait_context));
}

/* To create or to resume. What a failure leaves is for the caller to free. */
static onehop_status join(onehop_comm *comm, const char *address)
{
    oh_world *world = &comm->world;
    const bool is_resuming = comm->kept.has_joined;
    const oh_transport *transport = NULL;

    OH_TRY(choose_transport(world->device, &transport));
    const oh_join request = {world->rank,
                             world->world_size,
                             address,
                             &world->settings,
                             transport->name,
                             comm->kept.join_timeout_ms ?: comm->kept.timeout_ms,
                             is_resuming ? ask_while_resuming : comm->kept.wait_hook,
                             is_resuming ? comm : comm->kept.wait_context};
    OH_TRY(oh_team_join(&request, &world->team));
    oh_team_health(world->team)->timeout_ms = comm->kept.timeout_ms;
    OH_TRY(oh_comm_connect(comm, transport));
    if (world->device == ONEHOP_DEVICE_CPU)
        return ONEHOP_OK;
    OH_TRY(oh_agree(world, is_resuming ? ONEHOP_OK
                                       : oh_order_open(world->device, world->settings.graph_mixing,
                                                       &comm->order)));
    return oh_group_agree_on_key(comm);
}

static void start_working(onehop_comm *comm)
{
    oh_health *health = oh_team_health(comm->world.team);

    health->wait_hook = comm->kept.wait_hook;
    health->wait_context = comm->kept.wait_context;
    health->has_graphs = comm->order && oh_order_has_captured(comm->order);
    comm->has_just_declined = false;
    pthread_rwlock_wrlock(&comm->lock);
    health->timeout_ms = comm->kept.timeout_ms;
    comm->health = health;
    comm->has_told_failure = false;
    comm->kept.has_joined = true;
    comm->kept.has_replayed = comm->kept.is_changing = false;
    set_holding(comm, comm->kept.holds_on_failure);
    const bool is_aborted = comm->kept.is_aborted;
    pthread_rwlock_unlock(&comm->lock);
    if (is_aborted)
        onehop_comm_abort(comm);
}

static void end_fallback(onehop_comm *comm)
{
    oh_externals_close(comm->externals);
    comm->externals = NULL;
    if (comm->fallback)
        comm->fallback->destroy(comm->fallback_state);
    comm->fallback = NULL;
}

static void finish(void *argument)
{
    onehop_comm *comm = argument;

    end_fallback(comm);
    if (comm->state)
        comm->transport->destroy(comm->state);
    else
        oh_team_close(comm->world.team);
    oh_order_close(comm->order);
    pthread_rwlock_destroy(&comm->lock);
    free(comm->group.calls);
    free(comm);
}

static onehop_status configure(const onehop_config *config, onehop_comm *comm)
{
    oh_world *world = &comm->world;
    const oh_transport *transport = NULL;

    OH_TRY(choose_transport(config->device, &transport));
    OH_TRY(resolve_rank(config, world));
    OH_TRY(resolve_settings(config, &world->settings));
    if (!config->pool_threads != !config->pool_run)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the config has only one of pool_threads and pool_run");
    world->pool = (oh_pool){config->pool_threads, config->pool_run, config->pool_context};
    world->device = config->device;
    snprintf(comm->name, sizeof comm->name, "%s", config->name ? config->name : "");
    const oh_span address = oh_trim(config->address ? config->address : "");
    snprintf(comm->kept.address, sizeof comm->kept.address, "%.*s", address.length, address.start);
    comm->kept.timeout_ms = world->settings.timeout_ms;
    comm->kept.wait_hook = config->wait_hook;
    comm->kept.wait_context = config->wait_context;
    comm->kept.holds_on_failure = config->hold_on_failure;
    comm->kept.info.sharing = ONEHOP_SHARING_NONE;
    return resolve_timeout("join_timeout_ms", config->join_timeout_ms, &comm->kept.join_timeout_ms);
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
    pthread_rwlock_init(&made->lock, NULL);
    const onehop_status status = configure(&ours, made) ?: join(made, made->kept.address);
    if (status) {
        const oh_saved_error error = oh_save_error(status);
        finish(made);
        return oh_restore_error(&error);
    }
    start_working(made);
    oh_process_add(made);
    *comm = made;
    return ONEHOP_OK;
}

/* Leaving */

/* Gives whether all calls are known to have ended. */
static bool await_calls(onehop_comm *comm)
{
    set_holding(comm, false);
    while (comm->health->wait_hook && onehop_comm_is_busy(comm) &&
           !oh_team_ask_wait_hook(comm->world.team))
        usleep(1000);
    return !comm->order || oh_order_drain(comm->order);
}

/* A failure that came after this rank's calls had ended, such as a peer's abort, spoiled nothing.
 */
static oh_saved_error take_untold_failure(onehop_comm *comm)
{
    const bool is_untold =
        comm->order && !comm->has_told_failure &&
        ((comm->transport && comm->transport->has_failed_call(comm->state)) ||
         (comm->fallback && comm->fallback->has_failed_call(comm->fallback_state)));

    return oh_save_error(is_untold ? onehop_comm_status(comm) : ONEHOP_OK);
}

/* A graph may still be launched, so what its kernels touch stays until the graph is destroyed. */
static void finish_after_graphs(onehop_comm *comm)
{
    if (oh_order_has_graphs(comm->order) && !oh_is_suspended(comm)) {
        if (comm->fallback)
            comm->fallback->leave(comm->fallback_state);
        if (comm->transport)
            comm->transport->leave(comm->state);
        else
            oh_team_goodbye(comm->world.team, false);
    }
    oh_order_after_graphs(comm->order, finish, comm);
}

onehop_status onehop_comm_destroy(onehop_comm *comm)
{
    if (!comm)
        return ONEHOP_OK;
    OH_TRY(oh_check_comm(comm));
    OH_TRY(oh_group_forget(comm));
    if (!await_calls(comm)) {
        if (comm->fallback)
            comm->fallback->drain(comm->fallback_state);
        if (comm->transport)
            comm->transport->drain(comm->state);
    }
    const oh_saved_error untold = take_untold_failure(comm);
    oh_process_remove(comm);
    oh_log_counts(comm);
    if (comm->order)
        finish_after_graphs(comm);
    else
        finish(comm);
    return oh_restore_error(&untold);
}

/* Suspending and resuming */

/* No other thread is in the team or the back ends, and the kernels are sealed. */
static void let_go(onehop_comm *comm)
{
    oh_world *world = &comm->world;

    end_fallback(comm);
    if (comm->order && comm->transport) {
        comm->transport->suspend(comm->state);
    } else if (world->team) {
        oh_team_goodbye(world->team, true);
        if (comm->transport && comm->state)
            comm->transport->destroy(comm->state);
        else
            oh_team_close(world->team);
        comm->state = NULL;
    }
    world->team = NULL;
}

static onehop_status seal(onehop_comm *comm, bool is_drained)
{
    return comm->order && comm->transport ? comm->transport->seal(comm->state, is_drained)
                                          : ONEHOP_OK;
}

/* The mailbox is rewritten meanwhile, so other threads are answered from a copy. */
static void set_changing(onehop_comm *comm, bool is_changing, bool has_replayed)
{
    pthread_rwlock_wrlock(&comm->lock);
    comm->kept.is_changing = is_changing;
    comm->kept.has_replayed = has_replayed;
    pthread_rwlock_unlock(&comm->lock);
}

onehop_status onehop_comm_suspend(onehop_comm *comm)
{
    onehop_info info;

    OH_TRY(oh_check_comm(comm));
    if (oh_is_suspended(comm)) {
        let_go(comm);
        return ONEHOP_OK;
    }
    OH_TRY(oh_group_forget(comm));
    if (comm->kept.has_captured_nccl)
        return oh_fail(
            ONEHOP_ERR_UNSUPPORTED,
            "a call that went to NCCL has been captured, and its graph would not outlive NCCL's "
            "communicator: create the communicator with the fallback never or decline");
    const onehop_status status = onehop_external_end(comm) ?: seal(comm, await_calls(comm));
    if (status)
        return oh_tell(comm, oh_team_fail(comm->world.team, status, comm->world.rank,
                                          "rank %d could not suspend: %s", comm->world.rank,
                                          onehop_last_error()));
    const oh_saved_error untold = take_untold_failure(comm);
    describe(comm, &info);

    pthread_rwlock_wrlock(&comm->lock);
    comm->kept.info = info;
    comm->kept.is_changing = true;
    comm->health = &oh_suspended;
    pthread_rwlock_unlock(&comm->lock);
    let_go(comm);
    set_changing(comm, false, false);
    comm->has_told_failure = false;
    return oh_restore_error(&untold);
}

onehop_status onehop_comm_resume(onehop_comm *comm, const char *address)
{
    OH_TRY(oh_check_comm(comm));
    if (!oh_is_suspended(comm))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the communicator is not suspended");
    comm->kept.is_aborted = false;
    OH_TRY(seal(comm, await_calls(comm)));
    const bool has_replayed = has_replayed_while_suspended(comm);
    if (has_replayed && !comm->kept.has_replayed)
        oh_log(OH_LOG_ERROR, comm->world.rank, REPLAYED);

    set_changing(comm, true, has_replayed);
    const oh_saved_error error = oh_save_error(
        join(comm, address && oh_trim(address).length ? address : comm->kept.address));
    if (!error.status) {
        start_working(comm);
        return ONEHOP_OK;
    }
    /* If the device does not take this, it takes no replay either. */
    if (comm->world.team)
        seal(comm, true);
    let_go(comm);
    set_changing(comm, false, has_replayed);
    return oh_restore_error(&error);
}

int onehop_version(void)
{
    return ONEHOP_VERSION;
}
