/* What a wait does after its first spins: spin on or yield, then sleep, and watch for failures. */
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "transport/shm/exchange.h"

#define SPINS 32
#define YIELDS 4
#define SPIN_NS 100000 /* about twice what it takes to wake an idle CPU */
#define CROWDED_SPIN_NS 10000
#define TIME_SLICE_NS 700000 /* a yield that takes this long has lost a time slice */
#define LONGEST_YIELD_BAN 4096
#define FIRST_NAP_NS 1000000
#define HUB_GRACE_MS 500
#define LONGEST_NAP_NS 16000000 /* bounds how late a failure is seen */

onehop_status oh_shm_fail_mismatch(oh_shm *shm, int peer)
{
    const oh_shm_header *header = oh_shm_held(shm)->headers[peer];
    const oh_signature theirs = {header->count, header->kind};
    char text[OH_MESSAGE_BYTES];

    oh_describe_mismatch(text, sizeof text, shm->rank, shm->call, peer, theirs);
    return oh_team_fail(shm->world->team, ONEHOP_ERR_MISMATCH, peer, "%s", text);
}

/* Looks at every sender, so that one slow rank does not hide another's death or mismatch. */
static onehop_status check_peers(oh_shm *shm, int senders)
{
    oh_team *team = shm->world->team;
    const oh_health *health = oh_team_health(team);

    if (atomic_load(&health->status))
        return oh_team_status(team, NULL);
    for (OH_EACH_PEER_BELOW(peer, shm, senders)) {
        /* In this order: a rank may send its part, and then leave. */
        bool left = atomic_load(&health->left[peer]);
        bool arrived = oh_shm_arrived(shm, peer);
        if (arrived && !oh_shm_matches(shm, peer))
            return oh_shm_fail_mismatch(shm, peer);
        if (left && !arrived)
            return oh_team_fail_lost(team, peer);
    }
    return ONEHOP_OK;
}

int oh_shm_tell_cpu(oh_shm *shm)
{
    _Atomic int *told = &shm->waiters[shm->rank]->cpu;
    const int cpu = sched_getcpu();

    if (atomic_load_explicit(told, memory_order_relaxed) != cpu)
        atomic_store_explicit(told, cpu, memory_order_relaxed);
    return cpu;
}

/* How long a wait may spin: not at all if a rank that it needs is on our CPU, and briefly if any
 * is. A rank that waits for hubs cannot tell who is needed. A rank that has moved misleads us only
 * until it next waits, or wakes someone. */
static int64_t spin_budget_ns(oh_shm *shm, int senders)
{
    const int cpu = oh_shm_tell_cpu(shm);
    int64_t budget = SPIN_NS;

    for (OH_EACH_PEER(peer, shm)) {
        if (atomic_load_explicit(&shm->waiters[peer]->cpu, memory_order_relaxed) != cpu)
            continue;
        if (shm->rank >= senders || !oh_shm_arrived(shm, peer))
            return 0;
        budget = CROWDED_SPIN_NS;
    }
    return budget;
}

/* A yield is the cheapest way to let another rank run, but it hands a busy stranger a whole time
 * slice, where a sleeper would get its core back on waking. So a slow yield bans yielding for some
 * waits, and the ban doubles while that goes on. Returns the time. */
static int64_t yield(oh_shm *shm, int64_t before)
{
    sched_yield();
    const int64_t now = oh_now_ns();

    if (now - before < TIME_SLICE_NS) {
        shm->next_yield_ban -= (shm->next_yield_ban + 63) / 64;
    } else {
        shm->yield_ban = shm->next_yield_ban;
        if (shm->next_yield_ban < LONGEST_YIELD_BAN)
            shm->next_yield_ban = 2 * shm->next_yield_ban + 1;
    }
    return now;
}

/* Returns whether the peer has arrived. Yields are few, because they do nothing for a rank that is
 * asleep, or in another scheduling group, as each session is on many systems. */
static bool wait_awake(oh_shm *shm, int peer, int senders, int64_t start)
{
    int64_t now = start;

    for (int yields = 0;;) {
        const int64_t budget = spin_budget_ns(shm, senders);
        shm->spins = budget ? SPINS : 0;
        if (now - start < budget) {
            now = oh_now_ns();
        } else if (budget == SPIN_NS || yields++ == YIELDS) {
            return false;
        } else if (shm->yield_ban) {
            shm->yield_ban--;
            return false;
        } else {
            now = yield(shm, now);
        }
        if (oh_shm_spin(shm, peer))
            return true;
    }
}

void oh_shm_wake(oh_shm *shm, oh_shm_header *header)
{
    oh_shm_tell_cpu(shm);
    syscall(SYS_futex, &header->epoch, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* A hub is not to blame while it waits for another rank. */
static int culprit(const oh_shm *shm, int peer, int senders)
{
    const int further = (int)atomic_load(&shm->waiters[peer]->awaited) - 1;

    return senders < shm->world_size && further >= 0 && further != shm->rank ? further : peer;
}

static bool has_passed(int64_t limit_ms, int64_t waited_ms)
{
    return limit_ms != ONEHOP_FOREVER && waited_ms >= limit_ms;
}

/* A rank that is no hub can finish a call, and leave, only once every hub has begun to answer. So
 * a hub that stays silent after that is not in the call, and cannot tell us of the departure.
 * *since_ms starts at -1. */
static onehop_status check_beyond_hubs(oh_shm *shm, int hub, int hubs, int64_t waited_ms,
                                       int64_t *since_ms)
{
    const oh_health *health = oh_team_health(shm->world->team);

    for (int rank = hubs; rank < shm->world_size; rank++) {
        if (!atomic_load(&health->left[rank]))
            continue;
        if (*since_ms < 0)
            *since_ms = waited_ms;
        if (waited_ms - *since_ms > HUB_GRACE_MS && !oh_shm_arrived(shm, hub))
            return oh_team_fail_lost(shm->world->team, rank);
    }
    return ONEHOP_OK;
}

/* A sender has no fence between storing its header and reading our waiter, so it can miss the
 * waiter while its store is still on the way. The store then has until the kernel reads the header
 * to land. If it ever takes longer, the cost is one nap, since naps end by themselves. */
static onehop_status sleep_until_arrival(oh_shm *shm, int peer, int senders, int64_t start)
{
    const oh_settings *settings = &shm->world->settings;
    _Atomic uint32_t *epoch = &oh_shm_held(shm)->headers[peer]->epoch;
    /* What the header shows until the peer writes it. A hub's answer steps back. */
    const uint32_t stale = senders < shm->world_size ? shm->epoch + 1 : shm->epoch - 1;
    struct timespec nap = {.tv_nsec = FIRST_NAP_NS};
    int64_t departure_ms = -1;

    while (!oh_shm_arrived(shm, peer)) {
        const int64_t waited_ms = (oh_now_ns() - start) / 1000000;
        const bool late = has_passed(oh_team_health(shm->world->team)->timeout_ms, waited_ms);
        if (nap.tv_nsec > FIRST_NAP_NS && shm->world->wait_hook &&
            shm->world->wait_hook(shm->world->wait_context))
            return oh_team_fail(shm->world->team, ONEHOP_ERR_ABORTED, shm->rank,
                                "rank %d was interrupted while it waited for rank %d", shm->rank,
                                peer);
        OH_TRY(check_peers(shm, senders));
        OH_TRY(check_beyond_hubs(shm, peer, senders, waited_ms, &departure_ms));
        if (late && !oh_shm_arrived(shm, peer))
            return oh_team_fail_timeout(shm->world->team, culprit(shm, peer, senders));
        if (!shm->warned && has_passed(settings->warn_ms, waited_ms)) {
            shm->warned = true;
            oh_warn_of_late_rank(shm->world, culprit(shm, peer, senders));
        }
        syscall(SYS_futex, epoch, FUTEX_WAIT, stale, &nap, NULL, 0);
        if (nap.tv_nsec < LONGEST_NAP_NS)
            nap.tv_nsec *= 2;
    }
    return ONEHOP_OK;
}

onehop_status oh_shm_wait(oh_shm *shm, int peer, int senders)
{
    _Atomic uint32_t *awaited = &shm->waiters[shm->rank]->awaited;
    const int64_t start = oh_now_ns();

    if (wait_awake(shm, peer, senders, start))
        return ONEHOP_OK;
    atomic_store(awaited, peer + 1);
    /* After a failure the waiter stays, for `culprit`. */
    OH_TRY(sleep_until_arrival(shm, peer, senders, start));
    atomic_store_explicit(awaited, 0, memory_order_relaxed);
    return ONEHOP_OK;
}
