#include "adapter/nccl/member.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"

oh_entry *_Atomic oh_buckets[1 << OH_BUCKET_BITS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static oh_member *members;
static atomic_int unpublished;
static pid_t owner;

/* Entries are made along with members, so that a handle that NCCL has made always finds one. */
static oh_entry *spares;

oh_member *oh_member_new(void)
{
    static int made;
    oh_member *member = calloc(1, sizeof *member);
    oh_entry *entry = calloc(1, sizeof *entry);

    if (!member || !entry) {
        free(member);
        free(entry);
        oh_set_error("no memory for a communicator");
        return NULL;
    }
    member->stage = OH_CREATING;
    member->busy = true;
    member->rank = member->roll.seat = -1;
    pthread_mutex_init(&member->lock, NULL);
    pthread_cond_init(&member->changed, NULL);

    pthread_mutex_lock(&lock);
    entry->next = spares;
    spares = entry;
    member->number = ++made;
    member->next = members;
    members = member;
    owner = getpid();
    pthread_mutex_unlock(&lock);
    return member;
}

static oh_entry *take_spare(void)
{
    oh_entry *entry = spares;

    spares = entry->next;
    return entry;
}

/* Under the lock. A member keeps its entry until it is freed, shown or not. */
static oh_entry *entry_of(oh_nccl_comm handle, const oh_member *member)
{
    oh_entry *entry = *oh_bucket(handle);

    while (entry && entry->member != member)
        entry = entry->next;
    return entry;
}

static void enter(oh_member *member)
{
    oh_entry *entry = entry_of(member->handle, NULL);

    if (entry) {
        free(take_spare());
    } else {
        entry = take_spare();
        entry->next = *oh_bucket(member->handle);
        *oh_bucket(member->handle) = entry;
    }
    entry->member = member;
    entry->handle = member->handle;
}

static void publish(oh_member *member)
{
    oh_nccl_comm made = __atomic_load_n(&member->made, __ATOMIC_ACQUIRE);

    if (!made || member->handle || member->retired)
        return;
    member->handle = made;
    enter(member);
    if (member->wanted_at)
        __atomic_store_n(member->wanted_at, made, __ATOMIC_RELEASE);
}

oh_nccl_comm oh_member_publish(oh_member *member)
{
    pthread_mutex_lock(&lock);
    publish(member);
    oh_nccl_comm handle = member->handle;
    unpublished |= !handle;
    pthread_mutex_unlock(&lock);
    return handle;
}

void oh_members_publish(void)
{
    bool more = false;

    if (!unpublished)
        return;
    pthread_mutex_lock(&lock);
    for (oh_member *member = members; member; member = member->next) {
        if (!member->working)
            continue;
        publish(member);
        more |= !member->handle;
    }
    unpublished = more;
    pthread_mutex_unlock(&lock);
}

void oh_member_show(oh_member *member, bool shown)
{
    pthread_mutex_lock(&lock);
    entry_of(member->handle, member)->handle = shown ? member->handle : NULL;
    pthread_mutex_unlock(&lock);
}

static void log_counts(oh_member *member)
{
    onehop_info info = ONEHOP_INFO_INIT;

    if (oh_logs(OH_LOG_INFO) && onehop_comm_info(member->ours, &info) == ONEHOP_OK)
        oh_log(OH_LOG_INFO, member->rank,
               "NCCL communicator %d ran %" PRIu64 " one-shot and %" PRIu64
               " two-shot calls on onehop, and passed %" PRIu64 " to NCCL",
               member->number, info.path_calls[ONEHOP_PATH_ONE_SHOT],
               info.path_calls[ONEHOP_PATH_TWO_SHOT], (uint64_t)member->passed);
}

static void log_counts_of_the_living(void)
{
    if (getpid() != owner || pthread_mutex_trylock(&lock))
        return;
    for (oh_member *member = members; member; member = member->next)
        if (oh_member_has_kernels(member))
            log_counts(member);
    pthread_mutex_unlock(&lock);
}

/* Later handlers run first, so this one still has the CUDA driver. */
static void register_at_exit(void)
{
    atexit(log_counts_of_the_living);
}

void oh_members_count_at_exit(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, register_at_exit);
}

static void discard(oh_member *member)
{
    /* The set-up thread may still be unlocking. */
    pthread_mutex_lock(&member->lock);
    pthread_mutex_unlock(&member->lock);
    oh_roll_leave(&member->roll);
    if (member->ours) {
        oh_order_drain(member->order);
        log_counts(member);
        onehop_comm_destroy(member->ours);
    }
    oh_order_close(member->order);
    pthread_cond_destroy(&member->changed);
    pthread_mutex_destroy(&member->lock);
    free(member->held);
    free(member->shrinks);
    free(member);
}

static bool is_needed(const oh_member *member)
{
    return !member->retired || member->busy || member->working || member->flushers;
}

static oh_member *take_unused(void)
{
    oh_member **link = &members;

    pthread_mutex_lock(&lock);
    while (*link && is_needed(*link))
        link = &(*link)->next;
    oh_member *member = *link;
    if (member) {
        *link = member->next;
        if (member->handle)
            entry_of(member->handle, member)->member = NULL;
        else
            free(take_spare());
    }
    pthread_mutex_unlock(&lock);
    return member;
}

void oh_members_reap(void)
{
    for (oh_member *member; (member = take_unused());)
        discard(member);
}

void oh_member_retire(oh_member *member)
{
    oh_members_publish();
    pthread_mutex_lock(&lock);
    member->retired = true;
    if (member->handle)
        entry_of(member->handle, member)->handle = NULL;
    for (oh_member *child = members; child && member->handle; child = child->next) {
        if (child->parent != member->handle || !child->working || child->handle)
            continue;
        child->retired = true;
        child->cancelled = true;
    }
    pthread_mutex_unlock(&lock);
    oh_members_reap();
}
