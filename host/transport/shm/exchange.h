/* The one step that every collective is made of. Inline, because it is the whole fast path. */
#ifndef OH_SHM_EXCHANGE_H
#define OH_SHM_EXCHANGE_H

#include "base/error.h"
#include "transport/shm/shm.h"

/* for (OH_EACH_PEER(peer, shm)): every rank but this one. */
#define OH_EACH_PEER(peer, shm) OH_EACH_PEER_BELOW(peer, shm, (shm)->world_size)
#define OH_EACH_PEER_BELOW(peer, shm, end)                                                         \
    int(peer) = (shm)->rank == 0;                                                                  \
    (peer) < (end);                                                                                \
    (peer) += 1 + ((peer) + 1 == (shm)->rank)

/* Fails the communicator, because a peer's header states another call. */
onehop_status oh_shm_fail_mismatch(oh_shm *shm) __attribute__((cold));

static inline bool oh_shm_matches(oh_shm *shm, int peer)
{
    const oh_shm_header *header = oh_shm_held(shm)->headers[peer];

    return header->kind == shm->call.kind && header->count == shm->call.count;
}

static inline void oh_shm_pause(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

/* Returns whether the peer has arrived. */
static inline bool oh_shm_spin(oh_shm *shm, int peer)
{
    const oh_shm_header *header = oh_shm_held(shm)->headers[peer];
    const uint32_t epoch = shm->epoch;

    for (unsigned spins = shm->spins; !oh_shm_shows(header, epoch); spins--) {
        if (spins == 0)
            return false;
        oh_shm_pause();
    }
    return true;
}

/* Moves to the next or the previous epoch, and gives the peers below `receivers` the slots that
 * this rank holds for them. Never waits. */
static inline void oh_shm_send(oh_shm *shm, uint32_t epoch, int receivers)
{
    oh_shm_header *const *headers = oh_shm_held(shm)->headers;

    shm->epoch = epoch;
    shm->turns[shm->slot_size] ^= true;
    for (OH_EACH_PEER_BELOW(peer, shm, receivers)) {
        headers[peer]->kind = shm->call.kind;
        headers[peer]->count = shm->call.count;
        atomic_store_explicit(&headers[peer]->epoch, epoch, memory_order_release);
    }
    /* No fence comes between: see sleep_until_arrival in wait.c. */
    atomic_signal_fence(memory_order_seq_cst);
    for (OH_EACH_PEER_BELOW(peer, shm, receivers))
        if (atomic_load_explicit(&shm->waiters[peer]->awaited, memory_order_relaxed) ==
            (uint32_t)shm->rank + 1)
            oh_shm_wake(shm, headers[peer]);
}

/* Returns once this rank holds the slots that the peers below `senders` send in this epoch. */
static inline onehop_status oh_shm_receive(oh_shm *shm, int senders)
{
    for (OH_EACH_PEER_BELOW(peer, shm, senders)) {
        if (!oh_shm_spin(shm, peer))
            OH_TRY(oh_shm_wait(shm, peer, senders));
        if (!oh_shm_matches(shm, peer))
            return oh_shm_fail_mismatch(shm);
    }
    return ONEHOP_OK;
}

/* The two halves of an exchange. */
static inline void oh_shm_send_all(oh_shm *shm)
{
    oh_shm_send(shm, shm->epoch + 1, shm->world_size);
}

static inline onehop_status oh_shm_receive_all(oh_shm *shm)
{
    return oh_shm_receive(shm, shm->world_size);
}

static inline onehop_status oh_shm_exchange(oh_shm *shm)
{
    oh_shm_send_all(shm);
    return oh_shm_receive_all(shm);
}

#endif
