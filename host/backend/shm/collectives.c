/* The collectives, as rounds of: fill the slots, trade, use the slots. Every call trades at least
 * once, even with a count of 0, so that the ranks compare their calls. */
#include "backend/shm/trade.h"
#include "kernels/cpu/float_mode.h"

#define INLINE static inline __attribute__((always_inline))

/* An output this large would only push everything else out of the caches. */
#define STREAM_BYTES (4 << 20)

typedef struct {
    oh_shm *shm;
    void (*fold)(const oh_fold *);
    bool average, stream;
} job;

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Where this rank now holds `bytes` for each peer. */
INLINE char **held(oh_shm *shm, size_t bytes)
{
    return bytes <= OH_SHM_NOTE_BYTES ? oh_shm_held(shm)->notes : oh_shm_held(shm)->slots;
}

/* Trades `bytes` from send + peer * stride with each peer. */
INLINE onehop_status exchange(oh_shm *shm, const char *send, size_t stride, size_t bytes)
{
    char *const *slots = held(shm, bytes);

    for (OH_EACH_PEER(peer, shm))
        shm->kernels->copy(slots[peer], send + peer * stride, bytes, false);
    return oh_shm_trade(shm);
}

INLINE void reduce(const job *work, char **slots, const char *own, char *output, size_t bytes,
                   bool echo)
{
    const oh_shm *shm = work->shm;

    slots[shm->rank] = (char *)own;
    work->fold(&(oh_fold){slots, shm->world_size, shm->rank, output, bytes, echo, work->stream,
                          work->average});
}

/* All-reduce with a stride of 0, and reduce-scatter with a stride of `bytes`. */
INLINE onehop_status one_shot(const job *work, const char *send, size_t stride, char *recv,
                              size_t bytes)
{
    oh_shm *shm = work->shm;

    for (size_t done = 0, round; done < bytes; done += round) {
        round = least(bytes - done, shm->slot_bytes);
        OH_TRY(exchange(shm, send + done, stride, round));
        reduce(work, held(shm, round), send + shm->rank * stride + done, recv + done, round, false);
    }
    return ONEHOP_OK;
}

typedef struct {
    size_t start, bytes;
} share;

/* A round's bytes are shared out in whole cache lines, so the last ranks may get fewer, or none. */
static share share_of(int rank, size_t each, size_t round)
{
    size_t start = least(rank * each, round);

    return (share){start, least(each, round - start)};
}

/* Each rank reduces its share, and sends the result back in the slots that brought the terms. */
static onehop_status two_shot_round(const job *work, const char *send, char *recv, size_t round)
{
    oh_shm *shm = work->shm;
    const size_t each =
        ((round - 1) / (shm->world_size * OH_SHM_LINE_BYTES) + 1) * OH_SHM_LINE_BYTES;
    const share mine = share_of(shm->rank, each, round);

    for (OH_EACH_PEER(peer, shm)) {
        share theirs = share_of(peer, each, round);
        shm->kernels->copy(oh_shm_held(shm)->slots[peer], send + theirs.start, theirs.bytes, false);
    }
    OH_TRY(oh_shm_trade(shm));
    reduce(work, oh_shm_held(shm)->slots, send + mine.start, recv + mine.start, mine.bytes, true);
    OH_TRY(oh_shm_trade(shm));
    for (OH_EACH_PEER(peer, shm)) {
        share theirs = share_of(peer, each, round);
        shm->kernels->copy(recv + theirs.start, oh_shm_held(shm)->slots[peer], theirs.bytes,
                           work->stream);
    }
    return ONEHOP_OK;
}

INLINE onehop_status all_reduce(const job *work, const char *send, char *recv, size_t bytes)
{
    const oh_shm *shm = work->shm;

    if (bytes <= shm->one_shot_bytes)
        return one_shot(work, send, 0, recv, bytes);
    for (size_t done = 0, round; done < bytes; done += round) {
        round = least(bytes - done, shm->world_size * shm->slot_bytes);
        OH_TRY(two_shot_round(work, send + done, recv + done, round));
    }
    return ONEHOP_OK;
}

static onehop_status all_gather(oh_shm *shm, const char *send, char *recv, size_t bytes)
{
    const bool stream = shm->world_size * bytes >= STREAM_BYTES;
    char *own = recv + shm->rank * bytes;

    for (size_t done = 0, round; done < bytes; done += round) {
        round = least(bytes - done, shm->slot_bytes);
        OH_TRY(exchange(shm, send + done, 0, round));
        if (own != send)
            shm->kernels->copy(own + done, send + done, round, stream);
        for (OH_EACH_PEER(peer, shm))
            shm->kernels->copy(recv + peer * bytes + done, held(shm, round)[peer], round, stream);
    }
    return ONEHOP_OK;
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
                      average, bytes >= STREAM_BYTES && shape->collective != OH_RMSNORM};

    if (shape->collective == OH_ALL_REDUCE)
        return all_reduce(&work, call->send, call->recv, bytes);
    if (shape->collective == OH_REDUCE_SCATTER)
        return one_shot(&work, call->send, bytes, call->recv, bytes);
    return rmsnorm(&work, shape, call->rmsnorm);
}

onehop_status oh_shm_run(void *state, const oh_call *call)
{
    oh_shm *shm = state;
    const size_t bytes = call->shape.count * oh_dtype_bytes(call->shape.dtype);

    shm->kind = oh_shm_kind(&call->shape);
    shm->count = call->shape.count;
    if (bytes == 0)
        return oh_shm_trade(shm);
    if (call->shape.collective == OH_ALL_GATHER)
        return all_gather(shm, call->send, call->recv, bytes);

    const oh_float_mode callers = oh_float_mode_enter();
    const onehop_status status = run_reduction(shm, call, bytes);
    oh_float_mode_leave(callers);
    return status;
}
