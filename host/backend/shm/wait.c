/* What a wait does once spinning has not been enough: yield, then sleep, and watch for failures. */
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backend/shm/trade.h"
#include "base/clock.h"

#define SPINS 256
#define CROWDED_SPINS 0

#define YIELD_NS 200000      /* how long a wait yields before it sleeps */
#define TIME_SLICE_NS 700000 /* a yield that takes this long has lost a time slice */
#define LONGEST_YIELD_BAN 4096
#define FIRST_NAP_NS 1000000
#define LONGEST_NAP_NS 16000000 /* bounds how late a failure is seen */

onehop_status oh_shm_tune_waits(oh_shm *shm)
{
    cpu_set_t mine;
    cpu_set_t all[ONEHOP_MAX_RANKS];

    /* Refused on a machine with more CPUs than the set holds, which is room for any world. */
    if (sched_getaffinity(0, sizeof mine, &mine))
        memset(&mine, 0xff, sizeof mine);
    OH_TRY(oh_bootstrap_all_gather(shm->world->bootstrap, &mine, all, sizeof mine));
    for (OH_EACH_PEER(peer, shm))
        CPU_OR(&mine, &mine, &all[peer]);
    shm->spins = CPU_COUNT(&mine) < shm->world_size ? CROWDED_SPINS : SPINS;
    return ONEHOP_OK;
}

onehop_status oh_shm_fail_mismatch(oh_shm *shm, int peer)
{
    const oh_shm_header *header = oh_shm_held(shm)->headers[peer];
    const oh_shape ours = oh_shm_shape(shm->kind, shm->count);
    const oh_shape theirs = oh_shm_shape(header->kind, header->count);
    char text[OH_MESSAGE_BYTES];

    oh_describe_mismatch(text, sizeof text, shm->rank, &ours, peer, &theirs);
    return oh_bootstrap_fail(shm->world->bootstrap, ONEHOP_ERR_MISMATCH, peer, "%s", text);
}

/* Looks at every peer, so that one slow rank does not hide another's death or mismatch. */
static onehop_status check_peers(oh_shm *shm)
{
    oh_bootstrap *bootstrap = shm->world->bootstrap;
    const oh_health *health = oh_bootstrap_health(bootstrap);

    if (atomic_load(&health->status))
        return oh_bootstrap_status(bootstrap, NULL);
    for (OH_EACH_PEER(peer, shm)) {
        /* In this order: a rank may send its part, and then leave. */
        bool left = atomic_load(&health->left[peer]);
        bool arrived = oh_shm_arrived(shm, peer);
        if (arrived && !oh_shm_matches(shm, peer))
            return oh_shm_fail_mismatch(shm, peer);
        if (left && !arrived)
            return oh_bootstrap_fail_lost(bootstrap, peer);
    }
    return ONEHOP_OK;
}

/* A yield is the cheapest way to let another rank run, but it hands a busy stranger a whole time
 * slice, where a sleeper would get its core back on waking. So a slow yield bans yielding for some
 * waits, and the ban doubles while that goes on. */
static bool yield_until_arrival(oh_shm *shm, int peer, int64_t start)
{
    if (shm->yield_ban) {
        shm->yield_ban--;
        return false;
    }
    for (int64_t before = start, now; before - start < YIELD_NS; before = now) {
        sched_yield();
        now = oh_now_ns();
        if (now - before > TIME_SLICE_NS) {
            shm->yield_ban = shm->next_yield_ban;
            if (shm->next_yield_ban < LONGEST_YIELD_BAN)
                shm->next_yield_ban = 2 * shm->next_yield_ban + 1;
        } else if (oh_shm_arrived(shm, peer)) {
            shm->next_yield_ban -= (shm->next_yield_ban + 63) / 64;
            return true;
        }
    }
    return false;
}

void oh_shm_wake(oh_shm_header *header)
{
    syscall(SYS_futex, &header->epoch, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* A sender has no fence between storing its header and reading our bell, so it can miss the bell
 * while its store is still on the way. The store then has until the kernel reads the header to
 * land. If it ever takes longer, the cost is one nap, since naps end by themselves. */
static onehop_status sleep_until_arrival(oh_shm *shm, int peer, int64_t start)
{
    const int64_t timeout_ms = shm->world->settings.timeout_ms;
    struct timespec nap = {.tv_nsec = FIRST_NAP_NS};

    while (!oh_shm_arrived(shm, peer)) {
        bool late = timeout_ms != ONEHOP_FOREVER && (oh_now_ns() - start) / 1000000 >= timeout_ms;
        OH_TRY(check_peers(shm));
        if (late && !oh_shm_arrived(shm, peer))
            return oh_bootstrap_fail_timeout(shm->world->bootstrap, peer);
        /* Until the peer writes it, the header is as we sent it in the last trade. */
        syscall(SYS_futex, &oh_shm_held(shm)->headers[peer]->epoch, FUTEX_WAIT, shm->epoch - 1,
                &nap, NULL, 0);
        if (nap.tv_nsec < LONGEST_NAP_NS)
            nap.tv_nsec *= 2;
    }
    return ONEHOP_OK;
}

onehop_status oh_shm_wait(oh_shm *shm, int peer)
{
    _Atomic uint32_t *awaited = &shm->bells[shm->rank]->awaited;
    const int64_t start = oh_now_ns();

    if (yield_until_arrival(shm, peer, start))
        return ONEHOP_OK;
    atomic_store(awaited, peer + 1);
    onehop_status status = sleep_until_arrival(shm, peer, start);
    atomic_store_explicit(awaited, 0, memory_order_relaxed);
    return status;
}
