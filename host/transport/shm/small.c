/* Calls whose data fits in the headers. They cost one exchange of a cache line, so each instruction
 * between a peer's arrival and this rank's next hand-over counts, and those during the wait do not.
 */
#include <string.h>

#include "kernels/cpu/float_mode.h"
#include "transport/shm/exchange.h"

/* Below this, waking a pool's threads may take longer than the call. */
#define LEAST_POOL_BYTES (512 << 10)

/* The last piece may overlap the one before. */
OH_INLINE void copy_in_pieces(char *to, const char *from, size_t bytes, size_t piece)
{
    for (size_t offset = 0; offset + piece < bytes; offset += piece)
        memcpy(to + offset, from + offset, piece);
    memcpy(to + bytes - piece, from + bytes - piece, piece);
}

OH_INLINE void copy_small(char *to, const char *from, size_t bytes)
{
    if (bytes >= 8)
        copy_in_pieces(to, from, bytes, 8);
    else if (bytes >= 2)
        copy_in_pieces(to, from, bytes, 2);
    else
        *to = *from;
}

OH_INLINE void send_inline(oh_shm *shm, const char *send, size_t stride, size_t bytes)
{
    char *const *inlined = oh_shm_held(shm)->inlined;

    for (OH_EACH_PEER(peer, shm))
        copy_small(inlined[peer], send + peer * stride, bytes);
    oh_shm_send_all(shm);
}

OH_INLINE onehop_status concatenate(oh_shm *shm, const oh_call *call, size_t stride, size_t bytes)
{
    const char *own = (const char *)call->send + shm->rank * stride;
    char *recv = call->recv;

    send_inline(shm, call->send, stride, bytes);
    if (recv + shm->rank * bytes != own)
        copy_small(recv + shm->rank * bytes, own, bytes);
    OH_TRY(oh_shm_receive_all(shm));
    for (OH_EACH_PEER(peer, shm))
        copy_small(recv + peer * bytes, oh_shm_held(shm)->inlined[peer], bytes);
    return ONEHOP_OK;
}

OH_INLINE onehop_status broadcast(oh_shm *shm, const oh_call *call, size_t bytes)
{
    const int root = call->shape.root;

    if (shm->rank == root) {
        send_inline(shm, call->send, 0, bytes);
        if (call->recv != call->send)
            copy_small(call->recv, call->send, bytes);
        return oh_shm_receive_all(shm);
    }
    OH_TRY(oh_shm_exchange(shm));
    copy_small(call->recv, oh_shm_held(shm)->inlined[root], bytes);
    return ONEHOP_OK;
}

OH_INLINE onehop_status reduce(oh_shm *shm, const oh_call *call, size_t stride, size_t bytes)
{
    send_inline(shm, call->send, stride, bytes);

    const bool average = call->shape.op == ONEHOP_AVG;
    void (*const fold)(const oh_fold *) =
        shm->kernels->fold_short[call->shape.dtype][average ? ONEHOP_SUM : call->shape.op];
    char **inlined = oh_shm_held(shm)->inlined;
    const oh_fold terms = {.sources = inlined,
                           .count = shm->world_size,
                           .output = call->recv,
                           .bytes = bytes,
                           .average = average};

    inlined[shm->rank] = (char *)call->send + shm->rank * stride;
    const oh_float_mode callers = oh_float_mode_enter();
    const onehop_status status = oh_shm_receive_all(shm);
    if (!status)
        fold(&terms);
    oh_float_mode_leave(callers);
    return status;
}

/* `collective` is a constant, so that its traits and most of its signature cost nothing. */
OH_INLINE onehop_status run_plain(oh_shm *shm, const oh_call *call, oh_collective collective)
{
    const oh_traits *traits = oh_traits_of(collective);
    const oh_shape *given = &call->shape;
    const oh_shape shape = {given->count,
                            collective,
                            given->dtype,
                            given->op,
                            .root = traits->receiving == OH_TAKES_ROOTS ? given->root : 0,
                            .checksum = traits->is_uneven ? given->checksum : 0};
    const size_t bytes = oh_shape_bytes(&shape);

    shm->call = oh_signature_of(&shape);
    shm->slot_size = OH_SHM_NO_SLOTS;
    if (bytes >= LEAST_POOL_BYTES && shm->placement.has_pools)
        return oh_shm_run_on_pool(shm, call, bytes);
    if (bytes == 0 || bytes > OH_SHM_INLINE_BYTES || traits->is_uneven ||
        (traits->has_two_shots && call->path == ONEHOP_PATH_TWO_SHOT))
        return oh_shm_run_long(shm, call, bytes);
    if (traits->receiving == OH_REDUCES)
        return reduce(shm, call, traits->scatters ? bytes : 0, bytes);
    if (traits->receiving == OH_CONCATENATES)
        return concatenate(shm, call, traits->scatters ? bytes : 0, bytes);
    return broadcast(shm, call, bytes);
}

/* A refused call returns at once, so the ranks compare their refusals before their next call. */
/* NOLINTBEGIN(misc-no-recursion): it comes back once, with no refusals left. */
static __attribute__((noinline)) onehop_status run_any(oh_shm *shm, const oh_call *call)
{
    if (call->shape.collective == OH_REFUSED) {
        shm->refusals++;
        return ONEHOP_OK;
    }
    shm->slot_size = OH_SHM_NO_SLOTS;
    if (shm->refusals) {
        shm->call = oh_signature_of(&(oh_shape){shm->refusals, .collective = OH_REFUSED});
        shm->refusals = 0;
        OH_TRY(oh_shm_exchange(shm));
        if (!oh_is_fused(&call->shape))
            return oh_shm_run(shm, call);
    }
    shm->call = oh_signature_of(&call->shape);
    return oh_shm_run_long(shm, call, oh_shape_bytes(&call->shape));
}

onehop_status oh_shm_run(void *state, const oh_call *call)
{
    oh_shm *shm = state;

#define RUN_PLAIN(constant, ...)                                                                   \
    if (call->shape.collective == OH_##constant)                                                   \
        return run_plain(shm, call, OH_##constant);
    if (__builtin_expect(!shm->refusals && !oh_is_fused(&call->shape), 1)) {
        OH_EACH_COLLECTIVE(RUN_PLAIN)
    }
    return run_any(shm, call);
}
/* NOLINTEND(misc-no-recursion) */
