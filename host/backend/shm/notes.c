/* Calls whose data fits in the headers. They cost one trade of a cache line, so each instruction
 * between a peer's arrival and this rank's next hand-over counts, and those during the wait do not.
 */
#include <string.h>

#include "backend/shm/trade.h"
#include "kernels/cpu/float_mode.h"

#define INLINE static inline __attribute__((always_inline))

/* The last piece may overlap the one before. */
INLINE void copy_in_pieces(char *to, const char *from, size_t bytes, size_t piece)
{
    for (size_t offset = 0; offset + piece < bytes; offset += piece)
        memcpy(to + offset, from + offset, piece);
    memcpy(to + bytes - piece, from + bytes - piece, piece);
}

INLINE void copy_note(char *to, const char *from, size_t bytes)
{
    if (bytes >= 8)
        copy_in_pieces(to, from, bytes, 8);
    else if (bytes >= 2)
        copy_in_pieces(to, from, bytes, 2);
    else
        *to = *from;
}

INLINE void send_notes(oh_shm *shm, const char *send, size_t stride, size_t bytes)
{
    char *const *notes = oh_shm_held(shm)->notes;

    for (OH_EACH_PEER(peer, shm))
        copy_note(notes[peer], send + peer * stride, bytes);
    oh_shm_hand_over(shm);
}

INLINE onehop_status gather(oh_shm *shm, const char *send, char *recv, size_t bytes)
{
    send_notes(shm, send, 0, bytes);
    if (recv + shm->rank * bytes != send)
        copy_note(recv + shm->rank * bytes, send, bytes);
    OH_TRY(oh_shm_take_over(shm));
    for (OH_EACH_PEER(peer, shm))
        copy_note(recv + peer * bytes, oh_shm_held(shm)->notes[peer], bytes);
    return ONEHOP_OK;
}

INLINE onehop_status reduce(oh_shm *shm, const oh_call *call, size_t stride, size_t bytes)
{
    send_notes(shm, call->send, stride, bytes);

    const bool average = call->shape.op == ONEHOP_AVG;
    void (*const fold)(const oh_fold *) =
        shm->kernels->fold_short[call->shape.dtype][average ? ONEHOP_SUM : call->shape.op];
    char **notes = oh_shm_held(shm)->notes;
    const oh_fold terms = {.sources = notes,
                           .count = shm->world_size,
                           .output = call->recv,
                           .bytes = bytes,
                           .average = average};

    notes[shm->rank] = (char *)call->send + shm->rank * stride;
    const oh_float_mode callers = oh_float_mode_enter();
    const onehop_status status = oh_shm_take_over(shm);
    if (!status)
        fold(&terms);
    oh_float_mode_leave(callers);
    return status;
}

onehop_status oh_shm_run(void *state, const oh_call *call)
{
    oh_shm *shm = state;
    const oh_collective collective = call->shape.collective;
    const size_t bytes = call->shape.count * oh_dtype_bytes(call->shape.dtype);

    shm->kind = oh_shm_kind(&call->shape);
    shm->count = call->shape.count;
    if (bytes == 0 || bytes > OH_SHM_NOTE_BYTES || collective > OH_REDUCE_SCATTER ||
        (collective == OH_ALL_REDUCE && bytes > shm->one_shot_bytes))
        return oh_shm_run_long(shm, call, bytes);
    if (collective == OH_ALL_GATHER)
        return gather(shm, call->send, call->recv, bytes);
    return reduce(shm, call, collective == OH_REDUCE_SCATTER ? bytes : 0, bytes);
}
