/* From a communicator that NCCL has made to ours beside it, or to plain NCCL on every rank. */
#include <stdio.h>
#include <unistd.h>

#include "adapter/nccl/hosts.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/thread.h"

#define JOIN_LIMIT_MS 60000

static void keep_reason(oh_member *member, onehop_status status)
{
    member->status = status;
    if (status)
        snprintf(member->reason, sizeof member->reason, "%s", onehop_last_error());
}

/* A rank that already knows that it cannot join takes no seat, so that nobody waits for it. */
void oh_setup_announce(oh_member *member, const oh_digest *key, int rank)
{
    oh_settings settings;
    onehop_status status = oh_settings_read(&settings);

    member->multi_host = settings.multi_host;
    member->strict = settings.fallback == ONEHOP_FALLBACK_NEVER;
    if (key)
        member->key = *key;
    else if (!status)
        status = oh_random(&member->key);
    if (!status && oh_real.version < OH_NCCL_OLDEST)
        status = oh_fail(ONEHOP_ERR_UNSUPPORTED, "the drop-in needs NCCL 2.18 or later, not %d",
                         oh_real.version);
    oh_roll_open(&member->roll, &member->key, settings.host_id);
    if (!status && rank < ONEHOP_MAX_RANKS)
        status = oh_roll_sit(&member->roll, rank);
    keep_reason(member, status);
    member->keyless = !key;
}

static onehop_status find_address(oh_member *member, int size, char address[ONEHOP_ADDRESS_BYTES])
{
    oh_digest secret = oh_sign(&member->key, "address", "", 0);
    char hex[OH_HEX_BYTES];
    onehop_status status = member->status;

    oh_digest_hex(&secret, hex);
    snprintf(address, ONEHOP_ADDRESS_BYTES, "onehop://%s", hex);
    if (status)
        oh_set_error("%s", member->reason);
    else if (member->keyless)
        status = oh_fail(ONEHOP_ERR_UNSUPPORTED,
                         "the ranks of a grown communicator, or of one made from it, cannot tell "
                         "whether all have the drop-in; if they do, set ONEHOP_MULTI_HOST=1");
    else
        status = oh_roll_call(&member->roll, size);
    if (!status || !member->multi_host)
        return status;
    if (member->status || status == ONEHOP_ERR_UNSUPPORTED)
        return oh_hosts_share_address(member, size, member->status, address);
    /* It could not look, and so cannot tell whether the others make the hidden call. */
    member->strict = true;
    return status;
}

static onehop_status create(oh_member *member, onehop_config *config, onehop_comm **comm)
{
    onehop_info info = ONEHOP_INFO_INIT;
    onehop_plan plan = ONEHOP_PLAN_INIT;

    /* NCCL has no timeout. But all ranks have just left its creation together, so one that does not
     * join has failed on the way, and the rest can go on with plain NCCL. */
    if (!oh_environment("ONEHOP_TIMEOUT")) {
        config->timeout_ms = ONEHOP_FOREVER;
        config->join_timeout_ms = JOIN_LIMIT_MS;
    }
    config->fallback = member->strict ? ONEHOP_FALLBACK_NEVER : ONEHOP_FALLBACK_DECLINE;
    OH_TRY(onehop_comm_create(config, comm));

    /* A failure here fails the others' barrier. */
    OH_TRY(member->order ? ONEHOP_OK : oh_order_open(config->device, &member->order));
    OH_TRY(onehop_barrier(*comm));
    OH_TRY(onehop_comm_info(*comm, &info));
    if (info.sharing != ONEHOP_SHARING_NONE)
        return ONEHOP_OK;
    OH_TRY(onehop_explain(*comm, ONEHOP_ALL_GATHER, 1, ONEHOP_U8, ONEHOP_SUM, &plan));
    return oh_fail(ONEHOP_ERR_UNSUPPORTED, "%s", plan.reason);
}

/* A framework makes dozens of communicators in each process. So one rank of a host warns, and no
 * process that has had a failure of this kind warns again. */
static void tell_of_failure(oh_member *member)
{
    static atomic_uint told;
    unsigned kind = 1U << member->status;
    bool is_news = !(atomic_fetch_or(&told, kind) & kind);

    if (member->strict)
        oh_log(OH_LOG_ERROR, member->rank,
               "NCCL communicator %d fails, and may not fall back on plain NCCL: %s",
               member->number, member->reason);
    else
        oh_log(is_news && oh_roll_elect(&member->roll, member->status) ? OH_LOG_WARN : OH_LOG_INFO,
               member->rank, "NCCL communicator %d runs on plain NCCL: %s", member->number,
               member->reason);
}

static oh_stage join(oh_member *member, onehop_config *config, onehop_comm **comm)
{
    char address[ONEHOP_ADDRESS_BYTES];
    int64_t start = oh_now_ns();

    if (config->world_size < 2 || config->world_size > ONEHOP_MAX_RANKS) {
        oh_log(OH_LOG_INFO, member->rank,
               "NCCL communicator %d runs on plain NCCL: its size is %d, not 2 to %d",
               member->number, config->world_size, ONEHOP_MAX_RANKS);
        return OH_PLAIN;
    }
    config->address = address;
    onehop_status status = find_address(member, config->world_size, address);
    keep_reason(member, status ? status : create(member, config, comm));
    config->address = NULL;
    if (!member->status) {
        oh_log(OH_LOG_INFO, member->rank,
               "NCCL communicator %d, of %d ranks, runs on onehop; set-up took %.1f ms",
               member->number, config->world_size, (double)(oh_now_ns() - start) / 1e6);
        oh_members_count_at_exit();
        return OH_ON;
    }
    onehop_comm_destroy(*comm);
    *comm = NULL;
    if (!member->cancelled)
        tell_of_failure(member);
    return member->strict ? OH_SETUP_REFUSED : OH_PLAIN;
}

/* One look at NCCL's creation. Gives its state, and with success what onehop must know. */
static int look(oh_member *member, onehop_config *config)
{
    int state = OH_NCCL_IN_PROGRESS;

    /* Until it is there, another thread may be writing the member's. */
    oh_nccl_comm handle = oh_member_publish(member);
    pthread_mutex_lock(&member->lock);
    if (member->cancelled || (handle && oh_real.CommGetAsyncError(handle, &state)))
        state = OH_NCCL_INVALID_USAGE;
    if (state == OH_NCCL_SUCCESS && (oh_real.CommCount(handle, &config->world_size) ||
                                     oh_real.CommUserRank(handle, &config->rank) ||
                                     oh_real.CommCuDevice(handle, &config->device)))
        state = OH_NCCL_INVALID_USAGE;
    if (state == OH_NCCL_SUCCESS) {
        member->rank = config->rank;
        member->device = config->device;
        member->stage = OH_JOINING;
    }
    pthread_mutex_unlock(&member->lock);
    return state;
}

/* It does not wait to be polled: NCCL's creation ends by itself, and the peers may be waiting. */
static void *work(void *argument)
{
    oh_member *member = argument;
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_comm *comm = NULL;
    int state;

    while ((state = look(member, &config)) == OH_NCCL_IN_PROGRESS)
        usleep(OH_POLL_MICROSECONDS);
    oh_stage stage = state == OH_NCCL_SUCCESS ? join(member, &config, &comm) : OH_PLAIN;
    oh_roll_leave(&member->roll);

    pthread_mutex_lock(&member->lock);
    member->ours = comm;
    member->stage = member->cancelled ? OH_PLAIN : stage;
    bool cancelled = member->cancelled;
    member->working = false;
    pthread_cond_broadcast(&member->changed);
    pthread_mutex_unlock(&member->lock);
    if (cancelled)
        oh_members_reap();
    return NULL;
}

int oh_setup_start(oh_member *member, int result)
{
    int state = OH_NCCL_IN_PROGRESS;
    pthread_t thread;

    if (oh_is_error(result)) {
        if (member->wanted_at)
            *member->wanted_at = member->made;
        return result;
    }
    /* A non-blocking split says success before it has made anything. */
    member->working = true;
    oh_member_publish(member);
    pthread_mutex_lock(&member->lock);
    if (result == OH_NCCL_SUCCESS && member->handle && !member->cancelled)
        oh_real.CommGetAsyncError(member->handle, &state);
    pthread_mutex_unlock(&member->lock);
    member->awaited = state == OH_NCCL_SUCCESS;
    onehop_status status = oh_thread_start(&thread, "onehop-set-up", work, member);
    if (!status) {
        pthread_detach(thread);
        return result;
    }
    keep_reason(member, status);
    member->stage = OH_SETUP_REFUSED;
    member->working = false;
    return oh_report(status);
}

static int wait_for_stage(oh_member *member)
{
    pthread_mutex_lock(&member->lock);
    while (member->stage >= OH_CREATING && !member->cancelled)
        pthread_cond_wait(&member->changed, &member->lock);
    pthread_mutex_unlock(&member->lock);
    if (member->stage != OH_SETUP_REFUSED)
        return OH_NCCL_SUCCESS;
    oh_set_error("set-up failed, and may not fall back on plain NCCL: %s", member->reason);
    return oh_report(ONEHOP_ERR_SYSTEM);
}

int oh_setup_await(oh_member *member, int result)
{
    bool never_made = !member->working && !member->handle;
    int ours = member->awaited ? wait_for_stage(member) : OH_NCCL_SUCCESS;

    oh_member_use(member, false);
    if (never_made)
        oh_member_retire(member);
    return ours ? ours : result;
}

int oh_member_settle(oh_member *member)
{
    int state = OH_NCCL_SUCCESS;

    if (member->owed || member->stage == OH_CREATING) {
        int result = oh_member_poll(member, &state);
        if (result)
            return result;
    }
    /* As NCCL answers. Passing the call on could have NCCL take it, on this rank alone. */
    if (state == OH_NCCL_IN_PROGRESS && (member->owed || member->stage == OH_CREATING))
        return oh_report(oh_fail(ONEHOP_ERR_ARGUMENT,
                                 "the communicator was used before ncclCommGetAsyncError had "
                                 "reported the success of its previous operation"));
    return oh_is_error(state) ? state : wait_for_stage(member);
}
