/* The collectives, as rounds of: fill the slots, trade, use the slots. Every call trades at least
 * once, even with a count of 0, so that the ranks compare their calls. */
#include "backend/shm/trade.h"
#include "kernels/cpu/float_mode.h"

#define INLINE static inline __attribute__((always_inline))

/* An output this large would only push everything else out of the caches. */
#define STREAM_BYTES (4 << 20)
/* A slot this short is asked for all at once: it ends before the CPU's prefetcher catches on. */
#define SHORT_SLOT_BYTES 4096
/* See stop_guessing. */
#define GUESSED_SLOT_BYTES 2048

typedef struct {
    oh_shm *shm;
    void (*fold)(const oh_fold *);
    bool average, stream;
    bool widens; /* the type is narrower than its accumulator */
} job;

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* A CPU guesses that a wait is over, and reads the slot early. That saves a short slot a transfer,
 * but takes a longer one's lines from the peer while it still fills them. This is only for speed.
 */
INLINE void stop_guessing(void)
{
#ifdef __x86_64__
    __builtin_ia32_lfence();
#endif
}

/* Folds the slots, with `own` in this rank's place. */
INLINE void reduce(const job *work, char **slots, const char *own, oh_fold *fold)
{
    const size_t wanted = fold->bytes <= SHORT_SLOT_BYTES ? fold->bytes
                          : work->widens                  ? OH_PEER_AHEAD_BYTES
                                                          : 0;

    for (OH_EACH_PEER(peer, work->shm))
        for (size_t offset = 0; offset < wanted; offset += OH_SHM_LINE_BYTES)
            __builtin_prefetch(slots[peer] + offset);
    slots[work->shm->rank] = (char *)own;
    fold->sources = slots;
    fold->count = work->shm->world_size;
    fold->own = work->shm->rank;
    fold->stream = work->stream;
    fold->average = work->average;
    work->fold(fold);
}

/* All-reduce with a stride of 0, and reduce-scatter with a stride of `bytes`. A round that another
 * whole one follows refills the slots as it reads them. */
INLINE onehop_status one_shot(const job *work, const char *send, size_t stride, char *recv,
                              size_t bytes)
{
    oh_shm *shm = work->shm;
    bool filled = false;

    for (size_t left = bytes, round; left; left -= round, send += round, recv += round) {
        round = least(left, shm->slot_bytes);
        if (!filled)
            for (OH_EACH_PEER(peer, shm))
                shm->kernels->copy(oh_shm_held(shm)->slots[peer], send + peer * stride, round,
                                   false);
        OH_TRY(oh_shm_trade(shm));
        if (round >= GUESSED_SLOT_BYTES)
            stop_guessing();
        filled = left >= 2 * round;
        reduce(work, oh_shm_held(shm)->slots, send + shm->rank * stride,
               &(oh_fold){.output = recv,
                          .bytes = round,
                          .leave = filled ? OH_LEAVE_REFILL : OH_LEAVE_UNCHANGED,
                          .refill = send + round,
                          .refill_stride = stride});
    }
    return ONEHOP_OK;
}

/* A stretch of a buffer. */
typedef struct {
    size_t start, bytes;
} span;

/* Empty at the buffer's end. */
static span round_after(span last, size_t most, size_t buffer_bytes)
{
    const size_t start = last.start + last.bytes;

    return (span){start, least(buffer_bytes - start, most)};
}

/* A round is shared out in whole cache lines, so the last ranks may get less, or nothing. */
static span share_of(span round, int rank, uint32_t ranks)
{
    const uint32_t lines = (round.bytes + OH_SHM_LINE_BYTES - 1) / OH_SHM_LINE_BYTES;
    const size_t each = (size_t)((lines + ranks - 1) / ranks) * OH_SHM_LINE_BYTES;
    const size_t before = least(rank * each, round.bytes);

    return (span){round.start + before, least(each, round.bytes - before)};
}

/* Empties a slot of the last round's result and fills it for the next round. Doing both in one pass
 * overlaps the wait for the peer's lines with the wait for our input's. */
INLINE void turn_over(const job *work, char *slot, char *recv, span last, const char *send,
                      span next)
{
    const oh_cpu_kernels *kernels = work->shm->kernels;
    const size_t both = least(last.bytes, next.bytes);

    if (both)
        kernels->relay(recv + last.start, slot, send + next.start, both, work->stream);
    if (last.bytes > both)
        kernels->copy(recv + last.start + both, slot + both, last.bytes - both, work->stream);
    if (next.bytes > both)
        kernels->copy(slot + both, send + next.start + both, next.bytes - both, false);
}

/* Each rank reduces its share, and sends the result back in the slots that brought the terms. */
static onehop_status two_shot(const job *work, const char *send, char *recv, size_t bytes)
{
    oh_shm *shm = work->shm;

    for (span last = {0, 0}, next;; last = next) {
        next = round_after(last, shm->world_size * shm->slot_bytes, bytes);
        for (OH_EACH_PEER(peer, shm))
            turn_over(work, oh_shm_held(shm)->slots[peer], recv,
                      share_of(last, peer, shm->world_size), send,
                      share_of(next, peer, shm->world_size));
        if (next.bytes == 0)
            return ONEHOP_OK;
        const span mine = share_of(next, shm->rank, shm->world_size);
        OH_TRY(oh_shm_trade(shm));
        reduce(
            work, oh_shm_held(shm)->slots, send + mine.start,
            &(oh_fold){.output = recv + mine.start, .bytes = mine.bytes, .leave = OH_LEAVE_RESULT});
        OH_TRY(oh_shm_trade(shm));
    }
}

/* Where ranks share CPUs, each wait costs a switch to every one of them. So only the hubs reduce,
 * and the others wait once. A hub gives each slot back under the old epoch, which leaves every pair
 * of ranks as it was, whether they have traded or not. */
static onehop_status two_shot_at_hubs(const job *work, const char *send, char *recv, size_t bytes)
{
    oh_shm *shm = work->shm;
    char *const *lent = oh_shm_held(shm)->slots;
    const span whole = {0, bytes};
    const bool is_hub = shm->rank < shm->hubs;

    for (OH_EACH_PEER_BELOW(hub, shm, shm->hubs))
        turn_over(work, lent[hub], recv, (span){0}, send, share_of(whole, hub, shm->hubs));
    oh_shm_send(shm, shm->epoch + 1, shm->hubs);
    if (is_hub) {
        const span mine = share_of(whole, shm->rank, shm->hubs);
        OH_TRY(oh_shm_take_over(shm));
        reduce(
            work, oh_shm_held(shm)->slots, send + mine.start,
            &(oh_fold){.output = recv + mine.start, .bytes = mine.bytes, .leave = OH_LEAVE_RESULT});
    }
    oh_shm_send(shm, shm->epoch - 1, is_hub ? shm->world_size : 0);
    OH_TRY(oh_shm_receive(shm, shm->hubs));
    for (OH_EACH_PEER_BELOW(hub, shm, shm->hubs))
        turn_over(work, lent[hub], recv, share_of(whole, hub, shm->hubs), send, (span){0});
    return ONEHOP_OK;
}

INLINE onehop_status all_reduce(const job *work, const char *send, char *recv, size_t bytes)
{
    const oh_shm *shm = work->shm;

    if (bytes <= shm->one_shot_bytes)
        return one_shot(work, send, 0, recv, bytes);
    if (bytes <= shm->hubs * shm->slot_bytes)
        return two_shot_at_hubs(work, send, recv, bytes);
    return two_shot(work, send, recv, bytes);
}

static onehop_status all_gather(oh_shm *shm, const char *send, char *recv, size_t bytes)
{
    const job work = {.shm = shm, .stream = shm->world_size * bytes >= STREAM_BYTES};
    char *own = recv + shm->rank * bytes;

    for (span last = {0, 0}, next;; last = next) {
        next = round_after(last, shm->slot_bytes, bytes);
        for (OH_EACH_PEER(peer, shm))
            turn_over(&work, oh_shm_held(shm)->slots[peer], recv + peer * bytes, last, send, next);
        if (next.bytes == 0)
            return ONEHOP_OK;
        oh_shm_hand_over(shm);
        if (own != send)
            shm->kernels->copy(own + next.start, send + next.start, next.bytes, work.stream);
        OH_TRY(oh_shm_take_over(shm));
    }
}

static size_t rows_at_once(const oh_shape *shape)
{
    return least(shape->count,
                 OH_SHM_SCRATCH_BYTES / (shape->hidden_size * oh_dtype_bytes(shape->dtype)));
}

/* Every rank normalizes every row, because the residuals and weights are its own. */
static onehop_status rmsnorm(const job *work, const oh_shape *shape, const onehop_rmsnorm *norm)
{
    oh_shm *shm = work->shm;
    const size_t row_bytes = shape->hidden_size * oh_dtype_bytes(shape->dtype);

    for (size_t done = 0, rows; done < shape->count; done += rows) {
        rows = least(shape->count - done, rows_at_once(shape));
        OH_TRY(all_reduce(work, (const char *)norm->input + done * row_bytes, shm->scratch,
                          rows * row_bytes));
        for (size_t row = 0; row < rows; row++)
            shm->kernels->normalize(norm, done + row, shm->scratch + row * row_bytes);
    }
    return ONEHOP_OK;
}

bool oh_shm_is_two_shot(const oh_shm *shm, const oh_shape *shape)
{
    size_t count =
        shape->collective == OH_RMSNORM ? rows_at_once(shape) * shape->hidden_size : shape->count;

    return (shape->collective == OH_ALL_REDUCE || shape->collective == OH_RMSNORM) &&
           count * oh_dtype_bytes(shape->dtype) > shm->one_shot_bytes;
}

INLINE onehop_status run_reduction(oh_shm *shm, const oh_call *call, size_t bytes)
{
    const oh_shape *shape = &call->shape;
    const bool average = shape->op == ONEHOP_AVG;
    const job work = {shm, shm->kernels->fold[shape->dtype][average ? ONEHOP_SUM : shape->op],
                      average, bytes >= STREAM_BYTES && shape->collective != OH_RMSNORM,
                      shape->dtype > ONEHOP_U8 && oh_dtype_bytes(shape->dtype) < sizeof(float)};

    if (shape->collective == OH_ALL_REDUCE)
        return all_reduce(&work, call->send, call->recv, bytes);
    if (shape->collective == OH_REDUCE_SCATTER)
        return one_shot(&work, call->send, bytes, call->recv, bytes);
    return rmsnorm(&work, shape, call->rmsnorm);
}

onehop_status oh_shm_run_long(oh_shm *shm, const oh_call *call, size_t bytes)
{
    if (bytes == 0)
        return oh_shm_trade(shm);
    if (call->shape.collective == OH_ALL_GATHER)
        return all_gather(shm, call->send, call->recv, bytes);

    const oh_float_mode callers = oh_float_mode_enter();
    const onehop_status status = run_reduction(shm, call, bytes);
    oh_float_mode_leave(callers);
    return status;
}
