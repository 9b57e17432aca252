/* From a communicator that NCCL has made to onehop's beside it, or to plain NCCL on every rank. */
#include <stdio.h>
#include <unistd.h>

#include "adapter/nccl/comm.h"
#include "base/clock.h"
#include "base/settings.h"
#include "base/thread.h"
#include "driver/context.h"

#define JOIN_LIMIT_MS 60000

/* A cause is a rule's number, this one, or the next plus a status. */
enum { SHARED_PROCESS = OH_MOST_RULES, FAILURE };

/* Keeps the first, with the last error as its reason. */
static void keep_cause(oh_comm *comm, int cause)
{
    if (!cause || comm->set_up.cause)
        return;
    comm->set_up.cause = cause;
    snprintf(comm->set_up.reason, sizeof comm->set_up.reason, "%s", onehop_last_error());
}

static void keep_failure(oh_comm *comm, onehop_status status)
{
    keep_cause(comm, status ? FAILURE + (int)status : 0);
}

/* A rank that already knows that it cannot join stays absent, so that nobody waits for it. */
void oh_set_up_announce(oh_comm *comm, int rank, bool shares_with_parent)
{
    oh_settings settings;

    keep_failure(comm, oh_settings_read(&settings));
    comm->set_up.is_multi_host = settings.multi_host;
    comm->set_up.is_required = settings.fallback == ONEHOP_FALLBACK_NEVER;
    keep_cause(comm,
               oh_find_rule(&comm->family.config, shares_with_parent, comm->set_up.is_required));
    if (comm->family.lacks_key)
        keep_failure(comm, oh_random(&comm->family.key));
    oh_presence_open(&comm->set_up.presence, settings.host_id);
    if (!comm->set_up.cause && rank < ONEHOP_MAX_RANKS)
        keep_failure(comm, oh_presence_announce(&comm->set_up.presence, &comm->family.key, rank));
}

/* Hidden calls, which ONEHOP_MULTI_HOST promises that every rank makes */

typedef struct {
    int cause;
    oh_digest key;                   /* if the ranks share none */
    char text[ONEHOP_ADDRESS_BYTES]; /* the cause's reason, or rank 0's address */
} record;

static onehop_status check_nccl(int result)
{
    if (!oh_is_error(result))
        return ONEHOP_OK;
    return oh_fail(ONEHOP_ERR_NCCL, "ncclAllGather failed: %s", oh_real.GetErrorString(result));
}

/* The stream means nothing until a non-blocking communicator has enqueued the call. */
static onehop_status gather_on_device(oh_comm *comm, record *all, CUstream stream)
{
    int state = OH_NCCL_INVALID_USAGE;

    pthread_mutex_lock(&comm->lock);
    if (!comm->set_up.is_cancelled)
        state =
            oh_real.AllGather(all + comm->rank, all, sizeof *all, ONEHOP_U8, comm->handle, stream);
    pthread_mutex_unlock(&comm->lock);
    for (; !oh_is_error(state); usleep(OH_POLL_MICROSECONDS)) {
        const CUresult result = state ? CUDA_ERROR_NOT_READY : oh_cu.StreamQuery(stream);
        if (result != CUDA_ERROR_NOT_READY)
            return oh_cuda_check("StreamQuery", result);
        state = OH_NCCL_INVALID_USAGE;
        pthread_mutex_lock(&comm->lock);
        if (!comm->set_up.is_cancelled)
            oh_real.CommGetAsyncError(comm->handle, &state);
        pthread_mutex_unlock(&comm->lock);
    }
    return check_nccl(state);
}

/* Gathers `all` in place, through pinned memory, which every GPU can read and write. */
static onehop_status gather_in_context(oh_comm *comm, record *all, int size)
{
    record *pinned = NULL;
    CUdeviceptr on_device = 0;
    CUstream stream;

    OH_TRY(OH_CU(StreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    onehop_status status =
        OH_CU(MemHostAlloc, (void **)&pinned, size * sizeof *all, CU_MEMHOSTALLOC_DEVICEMAP);
    status = status ? status : OH_CU(MemHostGetDevicePointer, &on_device, pinned, 0);
    if (!status) {
        pinned[comm->rank] = all[comm->rank];
        status = gather_on_device(comm, (record *)on_device, stream);
    }
    for (int rank = 0; !status && rank < size; rank++)
        all[rank] = pinned[rank];
    if (pinned)
        oh_cu.MemFreeHost(pinned);
    oh_cu.StreamDestroy(stream);
    return status;
}

static onehop_status gather(oh_comm *comm, record *all, const onehop_config *config)
{
    CUstreamCaptureMode mode;
    CUcontext context;
    CUdevice device;

    /* A driver that is too old for onehop still has what this needs. */
    onehop_status status = oh_cuda_open();
    OH_TRY(status == ONEHOP_ERR_UNSUPPORTED ? ONEHOP_OK : status);
    OH_TRY(OH_CU(DeviceGet, &device, config->device));
    OH_TRY(OH_CU(DevicePrimaryCtxRetain, &context, device));
    if (!(status = oh_cuda_enter(context, &mode))) {
        status = gather_in_context(comm, all, config->world_size);
        oh_cuda_leave(mode);
    }
    oh_cu.DevicePrimaryCtxRelease(device);
    return status;
}

/* Gives every rank all the records, and the first rank's cause if any has one. */
static void exchange(oh_comm *comm, const onehop_config *config, const char *address, record *all)
{
    record *mine = &all[comm->rank];

    *mine = (record){comm->set_up.cause, comm->family.key, ""};
    snprintf(mine->text, sizeof mine->text, "%.255s", mine->cause ? comm->set_up.reason : address);
    const onehop_status status = gather(comm, all, config);
    comm->set_up.cause = 0;
    keep_failure(comm, status);
    for (int rank = 0; !comm->set_up.cause && rank < config->world_size; rank++) {
        all[rank].text[sizeof all->text - 1] = '\0';
        keep_cause(comm, oh_fail(all[rank].cause, "rank %d: %s", rank, all[rank].text));
    }
}

/* Ranks that share no key each listen under their own. Afterwards they share rank 0's. */
static bool are_all_here_by_own_keys(oh_comm *comm, const onehop_config *config, record *all)
{
    oh_peers one = {.present = 1};

    exchange(comm, config, "", all);
    if (comm->set_up.cause)
        return false;
    comm->family.key = all[0].key;
    comm->family.lacks_key = false;
    for (int rank = 0; one.present && rank < config->world_size; rank++)
        keep_failure(comm, oh_peers_find(&comm->set_up.presence, &all[rank].key, 1, &one));
    return one.present;
}

/* Joining */

static bool are_all_here(oh_comm *comm, int size)
{
    char absent[48] = "";
    oh_peers peers = {0};

    if (!comm->set_up.cause)
        keep_failure(comm, oh_peers_find(&comm->set_up.presence, &comm->family.key, size, &peers));
    if (peers.shares_process && oh_real.version < OH_NCCL_FIRST_SAFE_IN_ONE_PROCESS)
        keep_cause(comm,
                   oh_fail(SHARED_PROCESS, "several ranks in one process need NCCL 2.23 or later"));
    if (peers.present == size || comm->set_up.is_multi_host)
        return peers.present == size;
    if (comm->set_up.presence.by_rank)
        snprintf(absent, sizeof absent, ", and rank %d is not among them", peers.first_absent);
    keep_failure(comm, oh_fail(ONEHOP_ERR_UNSUPPORTED,
                               "only %d of its %d ranks can use the drop-in on this host%s; if all "
                               "the others have it on other hosts, set ONEHOP_MULTI_HOST=1",
                               peers.present, size, absent));
    return false;
}

static void share_new_address(oh_comm *comm, const onehop_config *config,
                              char address[ONEHOP_ADDRESS_BYTES])
{
    record all[ONEHOP_MAX_RANKS];

    comm->set_up.spans_hosts = true;
    if (comm->rank == 0 && !comm->set_up.cause)
        keep_failure(comm, onehop_make_address(address));
    exchange(comm, config, address, all);
    if (!comm->set_up.cause)
        snprintf(address, ONEHOP_ADDRESS_BYTES, "%s", all[0].text);
}

/* Ranks of one host meet on a Unix socket, whatever the settings. */
static void find_address(oh_comm *comm, const onehop_config *config,
                         char address[ONEHOP_ADDRESS_BYTES])
{
    record all[ONEHOP_MAX_RANKS];
    char hex[OH_HEX_BYTES];
    bool is_local = false;

    if (!comm->family.lacks_key) {
        is_local = are_all_here(comm, config->world_size);
    } else if (comm->set_up.is_multi_host) {
        is_local = are_all_here_by_own_keys(comm, config, all);
        if (comm->family.lacks_key)
            return;
    } else {
        keep_failure(
            comm, oh_fail(ONEHOP_ERR_UNSUPPORTED,
                          "the ranks of a grown communicator, or of one made from it, cannot tell "
                          "whether all have the drop-in; if they do, set ONEHOP_MULTI_HOST=1"));
    }
    if (is_local || !comm->set_up.is_multi_host) {
        const oh_digest secret = oh_sign(&comm->family.key, "address", "", 0);
        oh_digest_hex(&secret, hex);
        snprintf(address, ONEHOP_ADDRESS_BYTES, "onehop://%s", hex);
        return;
    }
    share_new_address(comm, config, address);
}

static onehop_status create(const oh_comm *comm, onehop_config config, const char *address,
                            onehop_comm **made)
{
    onehop_info info = ONEHOP_INFO_INIT;
    onehop_plan plan = ONEHOP_PLAN_INIT;
    char name[32];

    /* NCCL has no timeout. But all ranks have just left its creation together, so one that does not
     * join has failed on the way, and the rest can go on with plain NCCL. */
    if (!oh_environment("ONEHOP_TIMEOUT")) {
        config.timeout_ms = ONEHOP_FOREVER;
        config.join_timeout_ms = JOIN_LIMIT_MS;
    }
    snprintf(name, sizeof name, "NCCL communicator %d", comm->number);
    config.name = name;
    config.address = address;
    config.hold_on_failure = true;
    config.fallback = comm->set_up.is_required ? ONEHOP_FALLBACK_NEVER : ONEHOP_FALLBACK_DECLINE;
    OH_TRY(onehop_comm_create(&config, made));
    OH_TRY(onehop_comm_info(*made, &info));
    if (info.sharing != ONEHOP_SHARING_NONE)
        return ONEHOP_OK;
    OH_TRY(onehop_explain(*made, ONEHOP_ALL_GATHER, 1, ONEHOP_U8, ONEHOP_SUM, &plan));
    return oh_fail(ONEHOP_ERR_UNSUPPORTED, "%s", plan.reason);
}

/* A framework makes dozens of communicators in each process. So one rank of a host warns, and no
 * process that has met this cause warns again. */
static void log_cause(const oh_comm *comm)
{
    static _Atomic uint64_t met;
    const uint64_t bit = UINT64_C(1) << (comm->set_up.cause & 63);
    const bool is_news = !(atomic_fetch_or(&met, bit) & bit);

    if (comm->set_up.is_required)
        oh_log(OH_LOG_ERROR, comm->rank,
               "NCCL communicator %d fails, and may not fall back on plain NCCL: %s", comm->number,
               comm->set_up.reason);
    else
        oh_log(is_news &&
                       oh_peers_elect(&comm->set_up.presence, &comm->family.key, comm->set_up.cause)
                   ? OH_LOG_WARN
                   : OH_LOG_INFO,
               comm->rank, "NCCL communicator %d runs on plain NCCL: %s", comm->number,
               comm->set_up.reason);
}

static oh_state join(oh_comm *comm, const onehop_config *config, onehop_comm **made)
{
    char address[ONEHOP_ADDRESS_BYTES] = "";
    const int64_t start = oh_now_ns();

    if (config->world_size < 2 || config->world_size > ONEHOP_MAX_RANKS) {
        oh_log(OH_LOG_INFO, comm->rank,
               "NCCL communicator %d runs on plain NCCL: its size is %d, not 2 to %d", comm->number,
               config->world_size, ONEHOP_MAX_RANKS);
        return OH_PLAIN;
    }
    find_address(comm, config, address);
    if (!comm->set_up.cause)
        keep_failure(comm, create(comm, *config, address, made));
    if (!comm->set_up.cause) {
        oh_log(OH_LOG_INFO, comm->rank,
               "NCCL communicator %d, of %d ranks, runs on onehop; set-up took %.1f ms",
               comm->number, config->world_size, (double)(oh_now_ns() - start) / 1e6);
        return OH_ON;
    }
    onehop_comm_destroy(*made);
    *made = NULL;
    if (!comm->set_up.is_cancelled)
        log_cause(comm);
    return comm->set_up.is_required ? OH_SET_UP_FAILED : OH_PLAIN;
}

/* Under the lock. */
static oh_nccl_comm deliver_handle(oh_comm *comm)
{
    oh_nccl_comm handle = oh_comm_handle(comm);

    if (handle && comm->family.wanted_at)
        __atomic_store_n(comm->family.wanted_at, handle, __ATOMIC_RELEASE);
    if (handle) {
        comm->family.wanted_at = NULL;
        comm->family.parent = NULL;
    }
    return handle;
}

void oh_deliver_children(const oh_comm *parent)
{
    for (oh_comm *comm = oh_comm_first(); comm; comm = comm->next) {
        if (comm->state != OH_CREATING)
            continue;
        pthread_mutex_lock(&comm->lock);
        /* One that NCCL has not made by its parent's end never will be. */
        if (comm->family.parent == parent && !deliver_handle(comm) && !oh_comm_handle(parent))
            comm->set_up.is_cancelled = true;
        pthread_mutex_unlock(&comm->lock);
    }
}

/* One look at NCCL's creation. Gives its state, and with success what onehop must know. */
static int look(oh_comm *comm, onehop_config *config)
{
    int state = OH_NCCL_IN_PROGRESS;

    pthread_mutex_lock(&comm->lock);
    oh_nccl_comm handle = deliver_handle(comm);
    if (comm->set_up.is_cancelled || (handle && oh_real.CommGetAsyncError(handle, &state)))
        state = OH_NCCL_INVALID_USAGE;
    if (state == OH_NCCL_SUCCESS && (oh_real.CommCount(handle, &config->world_size) ||
                                     oh_real.CommUserRank(handle, &config->rank) ||
                                     oh_real.CommCuDevice(handle, &config->device)))
        state = OH_NCCL_INVALID_USAGE;
    if (state == OH_NCCL_SUCCESS && comm->state == OH_CREATING) {
        comm->rank = config->rank;
        comm->state = OH_JOINING;
    }
    pthread_mutex_unlock(&comm->lock);
    return state;
}

/* Takes the caller's user, under the lock that ncclCommDestroy needs. Or else a detached thread
 * could be left to end the communicator while the process exits. */
static void finish(oh_comm *comm, oh_state state, onehop_comm *made)
{
    pthread_mutex_lock(&comm->lock);
    comm->onehop = made;
    comm->state = comm->set_up.is_cancelled ? OH_PLAIN : state;
    const bool was_never_made = comm->family.wanted_at;
    comm->family.wanted_at = NULL;
    comm->family.parent = NULL;
    const unsigned users = (1 + was_never_made) * OH_USER;
    const bool is_unused = atomic_fetch_sub(&comm->users, users) == users;
    pthread_cond_broadcast(&comm->changed);
    pthread_mutex_unlock(&comm->lock);
    if (is_unused)
        oh_comm_retire(comm);
}

/* It does not wait to be polled: NCCL's creation ends by itself, and the peers may be waiting. */
static void *work(void *argument)
{
    oh_comm *comm = argument;
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_comm *made = NULL;
    int state;

    while ((state = look(comm, &config)) == OH_NCCL_IN_PROGRESS)
        usleep(OH_POLL_MICROSECONDS);
    const oh_state outcome = state == OH_NCCL_SUCCESS ? join(comm, &config, &made) : OH_PLAIN;
    /* The peers must still find that cause for themselves. */
    if (comm->set_up.cause != SHARED_PROCESS)
        oh_presence_withdraw(&comm->set_up.presence);
    finish(comm, outcome, made);
    return NULL;
}

int oh_set_up_start(oh_comm *comm, int result)
{
    onehop_config unused;
    pthread_t thread;

    if (oh_is_error(result)) {
        /* The application may have to abort what NCCL has left. */
        pthread_mutex_lock(&comm->lock);
        deliver_handle(comm);
        comm->family.wanted_at = NULL;
        __atomic_store_n(&comm->handle, NULL, __ATOMIC_RELEASE);
        pthread_mutex_unlock(&comm->lock);
        finish(comm, OH_PLAIN, NULL);
        return result;
    }
    /* A non-blocking split says success before it has made anything. */
    comm->set_up.is_awaited = look(comm, &unused) == OH_NCCL_SUCCESS && result == OH_NCCL_SUCCESS;
    comm->users += OH_USER;
    const onehop_status status = oh_thread_start(&thread, "onehop-set-up", work, comm);
    if (!status) {
        pthread_detach(thread);
        return result;
    }
    keep_failure(comm, status);
    comm->state = OH_SET_UP_FAILED;
    oh_comm_release(comm, OH_USER);
    return oh_report(status);
}

/* Suspending and resuming */

static oh_state suspend(oh_comm *comm)
{
    comm->set_up.has_resumed_nccl = false;
    const onehop_status status = onehop_comm_suspend(comm->onehop);
    if (onehop_comm_status(comm->onehop) != ONEHOP_ERR_SUSPENDED)
        keep_failure(comm, status);
    return OH_SUSPENDED;
}

/* A checkpoint may have been restored on other hosts, so those get a new address. If onehop's side
 * could not be suspended before, that is tried again. */
static oh_state resume(oh_comm *comm, const onehop_config *config)
{
    char address[ONEHOP_ADDRESS_BYTES] = "";

    comm->set_up.has_resumed_nccl = true;
    onehop_comm_suspend(comm->onehop);
    if (comm->set_up.spans_hosts)
        share_new_address(comm, config, address);
    if (!comm->set_up.cause)
        keep_failure(comm, onehop_comm_resume(comm->onehop, address));
    comm->end.has_reported_failure = false;
    return comm->set_up.cause ? OH_SUSPENDED : OH_ON;
}

static void *change(void *argument)
{
    oh_comm *comm = argument;
    onehop_config config = ONEHOP_CONFIG_INIT;
    const bool suspends = comm->set_up.change == OH_SUSPENDING;
    oh_state outcome = suspends ? OH_ON : OH_SUSPENDED;
    int state;

    while ((state = look(comm, &config)) == OH_NCCL_IN_PROGRESS)
        usleep(OH_POLL_MICROSECONDS);
    if (state == OH_NCCL_SUCCESS)
        outcome = suspends ? suspend(comm) : resume(comm, &config);
    finish(comm, outcome, comm->onehop);
    return NULL;
}

/* A suspend that NCCL has finished needs no peer, and so no thread. */
int oh_set_up_change(oh_comm *comm, oh_change what, int result)
{
    const oh_state before = comm->state;
    pthread_t thread;

    comm->set_up.change = what;
    comm->set_up.cause = 0;
    comm->set_up.is_awaited = result == OH_NCCL_SUCCESS;
    comm->state = OH_CREATING;
    comm->users += OH_USER;
    if (what == OH_SUSPENDING && comm->set_up.is_awaited) {
        change(comm);
        return result;
    }
    const onehop_status status = oh_thread_start(&thread, "onehop-set-up", change, comm);
    if (!status) {
        pthread_detach(thread);
        return result;
    }
    comm->set_up.has_resumed_nccl = what == OH_RESUMING;
    finish(comm, before, comm->onehop);
    return oh_report(status);
}

int oh_set_up_report_suspended(oh_comm *comm, bool is_call)
{
    onehop_info info = ONEHOP_INFO_INIT;

    if (comm->set_up.cause)
        return oh_report(oh_fail((onehop_status)(comm->set_up.cause - FAILURE), "could not %s: %s",
                                 comm->set_up.change == OH_SUSPENDING ? "suspend" : "resume",
                                 comm->set_up.reason));
    onehop_comm_info(comm->onehop, &info);
    return is_call || info.failed_rank >= 0 ? oh_report(onehop_comm_status(comm->onehop))
                                            : OH_NCCL_SUCCESS;
}

/* Waiting */

static int wait_for_set_up(oh_comm *comm, bool is_call)
{
    pthread_mutex_lock(&comm->lock);
    while (comm->state >= OH_CREATING)
        pthread_cond_wait(&comm->changed, &comm->lock);
    pthread_mutex_unlock(&comm->lock);
    if (comm->state == OH_SUSPENDED)
        return oh_set_up_report_suspended(comm, is_call);
    if (comm->state != OH_SET_UP_FAILED)
        return OH_NCCL_SUCCESS;
    return oh_report(oh_fail(ONEHOP_ERR_SYSTEM,
                             "set-up failed, and may not fall back on plain NCCL: %s",
                             comm->set_up.reason));
}

int oh_set_up_await(oh_comm *comm, int result)
{
    const int ours = comm->set_up.is_awaited ? wait_for_set_up(comm, false) : OH_NCCL_SUCCESS;

    return ours ? ours : result;
}

int oh_comm_make_ready(oh_comm *comm)
{
    int state = OH_NCCL_SUCCESS;

    if (comm->calls.owes_end || comm->state == OH_CREATING) {
        const int result = oh_comm_poll(comm, &state);
        if (result)
            return result;
    }
    /* As NCCL answers. Passing the call on could have NCCL take it, on this rank alone. */
    if (state == OH_NCCL_IN_PROGRESS && (comm->calls.owes_end || comm->state == OH_CREATING))
        return oh_report(oh_fail(ONEHOP_ERR_ARGUMENT,
                                 "the communicator was used before ncclCommGetAsyncError had "
                                 "reported the success of its previous operation"));
    return oh_is_error(state) ? state : wait_for_set_up(comm, true);
}
