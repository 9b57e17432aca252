/* The collectives, as rounds of: fill the slots, exchange, use the slots. Every call exchanges at
 * least once, even with a count of 0, so that the ranks compare their calls. */
#include <string.h>
#include <sys/param.h>

#include "kernels/cpu/float_mode.h"
#include "transport/shm/exchange.h"

/* All ranks' outputs together: this much would only push everything else out of the last cache. */
#define STREAM_BYTES (32 << 20)
/* This much of a slot is asked for all at once: it ends before the CPU's prefetcher catches on. */
#define AT_ONCE_BYTES 4096
/* See stop_guessing. */
#define GUESSED_SLOT_BYTES 2048
/* A core keeps only about 24 lines on their way. */
#define EARLY_BYTES 1280
/* Less than this is still in the nearest cache when it is read again. */
#define LEAST_DOUBLE_COPY_BYTES (32 << 10)
#define BROADCAST_ROUND_BYTES (64 << 10)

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

/* For rounds of about equal length. After a shorter one, a rank would fill lines that its peer has
 * cached, which takes three times as long. */
OH_INLINE size_t even_round_bytes(const oh_shm *shm, size_t bytes)
{
    if (bytes <= shm->round_bytes)
        return bytes;
    return roundup(howmany(bytes, howmany(bytes, shm->round_bytes)), OH_SHM_LINE_BYTES);
}

OH_INLINE bool streams(const oh_shm *shm, size_t output_bytes)
{
    return output_bytes * shm->world_size >= STREAM_BYTES;
}

OH_INLINE void copy(const oh_shm *shm, char *to, const char *from, size_t bytes, bool stream)
{
    if (shm->threads > 1)
        oh_shm_relay_on_pool(shm, to, (char *)from, NULL, NULL, bytes, stream);
    else
        shm->kernels->copy(to, from, bytes, stream);
}

OH_INLINE void relay(const oh_shm *shm, char *output, char *slot, const char *input,
                     char *input_copy, size_t bytes, bool stream)
{
    if (shm->threads > 1)
        oh_shm_relay_on_pool(shm, output, slot, input, input_copy, bytes, stream);
    else
        shm->kernels->relay(output, slot, input, input_copy, bytes, stream);
}

OH_INLINE void fill(const oh_shm *shm, char *slot, const char *input, size_t bytes)
{
    relay(shm, NULL, slot, input, NULL, bytes, false);
}

/* A CPU guesses that a wait is over, and reads the slot early. That saves a short message a
 * transfer, but takes a longer one's lines from the peer while it still fills them. This is only
 * for speed.
 */
OH_INLINE void stop_guessing(void)
{
#ifdef __x86_64__
    __builtin_ia32_lfence();
#endif
}

OH_INLINE void prefetch(const char *slot, size_t bytes)
{
    for (size_t offset = 0; offset < bytes; offset += OH_SHM_LINE_BYTES)
        __builtin_prefetch(slot + offset);
}

/* A copy has few of a peer's lines on their way at once, since it waits to store each. */
OH_INLINE void prefetch_for_copy(const char *slot, size_t bytes)
{
    if (bytes < GUESSED_SLOT_BYTES)
        return;
    stop_guessing();
    if (bytes <= AT_ONCE_BYTES)
        prefetch(slot, bytes);
}

/* Between sending and receiving, asks for a short message together with its header, which saves a
 * transfer unless the peer is late. The pauses let a peer that is in step finish its stores. With
 * more peers, one is usually late. A prefetch gives no data, so the protocol does not see it. */
OH_INLINE void ask_early(oh_shm *shm, size_t bytes)
{
    if (bytes > AT_ONCE_BYTES || shm->world_size != 2)
        return;
    oh_shm_pause();
    if (bytes > 4 * OH_SHM_LINE_BYTES)
        oh_shm_pause();
    stop_guessing();
    __builtin_prefetch(oh_shm_held(shm)->headers[!shm->rank]);
    prefetch(oh_shm_slots(shm)[!shm->rank], least(bytes, EARLY_BYTES));
}

/* Folds the slots, with `own` in this rank's place. */
OH_INLINE void reduce(const job *work, char **slots, const char *own, oh_fold *fold)
{
    const size_t wanted = fold->bytes <= AT_ONCE_BYTES ? fold->bytes
                          : work->widens               ? OH_PEER_AHEAD_BYTES
                                                       : 0;

    for (OH_EACH_PEER(peer, work->shm))
        prefetch(slots[peer], wanted);
    slots[work->shm->rank] = (char *)own;
    fold->sources = slots;
    fold->count = work->shm->world_size;
    fold->own = work->shm->rank;
    fold->stream = work->stream;
    fold->average = work->average;
    if (work->shm->threads > 1)
        oh_shm_fold_on_pool(work->shm, work->fold, fold);
    else
        work->fold(fold);
}

/* All-reduce with a stride of 0, and reduce-scatter with a stride of `bytes`. A round refills the
 * slots as it reads them, so the first is the one that may be shorter. */
OH_INLINE onehop_status one_shot(const job *work, const char *send, size_t stride, char *recv,
                                 size_t bytes)
{
    oh_shm *shm = work->shm;
    const size_t most = even_round_bytes(shm, bytes);
    size_t round = bytes == most ? bytes : (bytes - 1) % most + 1;

    for (size_t left = bytes, filled = 0; left; filled = round, round = most) {
        if (filled < round)
            for (OH_EACH_PEER(peer, shm))
                fill(shm, oh_shm_slots(shm)[peer] + filled, send + peer * stride + filled,
                     round - filled);
        oh_shm_send_all(shm);
        ask_early(shm, round);
        OH_TRY(oh_shm_receive_all(shm));
        if (round >= GUESSED_SLOT_BYTES)
            stop_guessing();
        left -= round;
        reduce(work, oh_shm_slots(shm), send + shm->rank * stride,
               &(oh_fold){.output = recv,
                          .bytes = round,
                          .leave = left ? OH_LEAVE_REFILL : OH_LEAVE_UNCHANGED,
                          .refill = send + round,
                          .refill_stride = stride});
        send += round;
        recv += round;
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
 * overlaps the wait for the peer's lines with the wait for our input's. `send_copy`, if there is
 * one, gets that input too. */
OH_INLINE void turn_over(const job *work, char *slot, char *recv, span last, const char *send,
                         span next, char *send_copy)
{
    const size_t both = least(last.bytes, next.bytes);
    const size_t rest = next.start + both;

    if (both)
        relay(work->shm, recv + last.start, slot, send + next.start,
              send_copy ? send_copy + next.start : NULL, both, work->stream);
    if (last.bytes > both)
        copy(work->shm, recv + last.start + both, slot + both, last.bytes - both, work->stream);
    if (next.bytes > both)
        relay(work->shm, NULL, slot + both, send + rest, send_copy ? send_copy + rest : NULL,
              next.bytes - both, false);
}

/* Each rank reduces its share, and sends the result back in the slots that brought the terms. */
static onehop_status two_shot(const job *work, const char *send, char *recv, size_t bytes)
{
    oh_shm *shm = work->shm;

    for (span last = {0, 0}, next;; last = next) {
        next = round_after(last, shm->world_size * shm->round_bytes, bytes);
        for (OH_EACH_PEER(peer, shm))
            turn_over(work, oh_shm_slots(shm)[peer], recv, share_of(last, peer, shm->world_size),
                      send, share_of(next, peer, shm->world_size), NULL);
        if (next.bytes == 0)
            return ONEHOP_OK;
        const span mine = share_of(next, shm->rank, shm->world_size);
        OH_TRY(oh_shm_exchange(shm));
        reduce(
            work, oh_shm_slots(shm), send + mine.start,
            &(oh_fold){.output = recv + mine.start, .bytes = mine.bytes, .leave = OH_LEAVE_RESULT});
        OH_TRY(oh_shm_exchange(shm));
    }
}

/* Where ranks share CPUs, each wait costs a switch to every one of them. So only the hubs reduce,
 * and the others wait once. A hub gives each slot back under the old epoch, which leaves every pair
 * of ranks as it was, whether they have exchanged or not. */
static onehop_status two_shot_at_hubs(const job *work, const char *send, char *recv, size_t bytes)
{
    oh_shm *shm = work->shm;
    char *const *lent = oh_shm_slots(shm);
    const span whole = {0, bytes};
    const bool is_hub = shm->rank < shm->placement.hubs;

    for (OH_EACH_PEER_BELOW(hub, shm, shm->placement.hubs))
        turn_over(work, lent[hub], recv, (span){0}, send, share_of(whole, hub, shm->placement.hubs),
                  NULL);
    oh_shm_send(shm, shm->epoch + 1, shm->placement.hubs);
    atomic_fetch_add_explicit(&shm->waiters[shm->rank]->hub_calls, 1, memory_order_relaxed);
    if (is_hub) {
        const span mine = share_of(whole, shm->rank, shm->placement.hubs);
        OH_TRY(oh_shm_receive_all(shm));
        reduce(
            work, oh_shm_slots(shm), send + mine.start,
            &(oh_fold){.output = recv + mine.start, .bytes = mine.bytes, .leave = OH_LEAVE_RESULT});
    }
    oh_shm_send(shm, shm->epoch - 1, is_hub ? shm->world_size : 0);
    OH_TRY(oh_shm_receive(shm, shm->placement.hubs));
    for (OH_EACH_PEER_BELOW(hub, shm, shm->placement.hubs))
        turn_over(work, lent[hub], recv, share_of(whole, hub, shm->placement.hubs), send, (span){0},
                  NULL);
    return ONEHOP_OK;
}

OH_INLINE onehop_status all_reduce(const job *work, const char *send, char *recv, size_t bytes)
{
    const oh_shm *shm = work->shm;

    if (bytes <= shm->one_shot_bytes)
        return one_shot(work, send, 0, recv, bytes);
    if (bytes <= shm->placement.hubs * shm->round_bytes)
        return two_shot_at_hubs(work, send, recv, bytes);
    return two_shot(work, send, recv, bytes);
}

/* All-gather with a stride of 0, and all-to-all with a stride of `bytes`. A gather copies its own
 * part in the pass that fills the first slot, which saves reading it again. But stores to two
 * places at once are slower, which loses more than that for a short part or a streaming one. */
static onehop_status concatenate(oh_shm *shm, const char *send, size_t stride, char *recv,
                                 size_t bytes)
{
    const job work = {.shm = shm, .stream = streams(shm, shm->world_size * bytes)};
    const char *own_input = send + shm->rank * stride;
    char *own = recv + shm->rank * bytes;
    const bool copies_early = own != own_input && !stride && !work.stream &&
                              bytes >= LEAST_DOUBLE_COPY_BYTES && shm->world_size > 1;
    const size_t most = even_round_bytes(shm, bytes);

    for (span last = {0, 0}, next;; last = next) {
        next = round_after(last, most, bytes);
        for (OH_EACH_PEER(peer, shm)) {
            prefetch_for_copy(oh_shm_slots(shm)[peer], last.bytes);
            turn_over(&work, oh_shm_slots(shm)[peer], recv + peer * bytes, last,
                      send + peer * stride, next,
                      copies_early && peer == (shm->rank == 0) ? own : NULL);
        }
        if (next.bytes == 0)
            return ONEHOP_OK;
        oh_shm_send_all(shm);
        if (own != own_input && !copies_early)
            copy(shm, own + next.start, own_input + next.start, next.bytes, work.stream);
        ask_early(shm, next.bytes);
        OH_TRY(oh_shm_receive_all(shm));
    }
}

/* A pool's rounds are as long as they can be. */
static size_t broadcast_round_bytes(const oh_shm *shm, size_t bytes)
{
    if (shm->round_bytes > shm->slot_bytes)
        return shm->round_bytes;
    return least(shm->slot_bytes, BROADCAST_ROUND_BYTES >> (bytes <= BROADCAST_ROUND_BYTES));
}

/* The root fills one round's slots while the others empty the last's, so short rounds start them
 * sooner. Rounds move along the two slots, since lines that a peer has just read are slow to write.
 */
static onehop_status broadcast(oh_shm *shm, int root, const char *send, char *recv, size_t bytes)
{
    const bool stream = streams(shm, bytes);
    const size_t most = broadcast_round_bytes(shm, bytes);
    size_t turn = 0;

    for (span round = {0, 0}; (round = round_after(round, most, bytes)).bytes;) {
        const size_t place = most < shm->slot_bytes ? turn++ / 2 * most & (shm->slot_bytes - 1) : 0;

        if (shm->rank != root) {
            OH_TRY(oh_shm_exchange(shm));
            const char *slot = oh_shm_slots(shm)[root] + place;
            prefetch_for_copy(slot, round.bytes);
            copy(shm, recv + round.start, slot, round.bytes, stream);
            continue;
        }
        for (OH_EACH_PEER(peer, shm))
            fill(shm, oh_shm_slots(shm)[peer] + place, send + round.start, round.bytes);
        oh_shm_send_all(shm);
        if (recv != send)
            copy(shm, recv + round.start, send + round.start, round.bytes, stream);
        OH_TRY(oh_shm_receive_all(shm));
    }
    return ONEHOP_OK;
}

/* Uneven parts */

static span part_of(const oh_uneven *uneven, int tensor, int rank)
{
    const size_t row_bytes = uneven->tensors[tensor].row_bytes;

    return (span){uneven->starts[rank] * row_bytes,
                  (uneven->starts[rank + 1] - uneven->starts[rank]) * row_bytes};
}

/* What lies in both; with no bytes if nothing does. */
static span common(span a, span b)
{
    const size_t start = a.start > b.start ? a.start : b.start;
    const size_t end = least(a.start + a.bytes, b.start + b.bytes);

    return (span){start, end > start ? end - start : 0};
}

typedef enum { INPUT_TO_SLOT, INPUT_TO_OUTPUT, SLOT_TO_OUTPUT } direction;

/* A rank's message is its parts of all the tensors, end to end. Copies one round of `sender`'s. */
OH_INLINE void copy_message(const job *work, const oh_uneven *uneven, int sender, span round,
                            char *slot, direction way)
{
    for (size_t tensor = 0, before = 0; tensor < (size_t)uneven->tensor_count; tensor++) {
        const span part = part_of(uneven, tensor, sender);
        const span piece = common(round, (span){before, part.bytes});

        if (piece.bytes) {
            const size_t within = piece.start - before;
            char *to = way == INPUT_TO_SLOT
                           ? slot + (piece.start - round.start)
                           : (char *)uneven->tensors[tensor].recv + part.start + within;
            const char *from = way == SLOT_TO_OUTPUT
                                   ? slot + (piece.start - round.start)
                                   : (const char *)uneven->tensors[tensor].send + within;
            if (to != from)
                copy(work->shm, to, from, piece.bytes, work->stream && way != INPUT_TO_SLOT);
        }
        before += part.bytes;
    }
}

/* `bytes` is the longest message, and so every rank makes the same rounds. */
static onehop_status concatenate_uneven(oh_shm *shm, const oh_uneven *uneven, size_t bytes)
{
    const job work = {.shm = shm, .stream = streams(shm, bytes)};
    const size_t most = even_round_bytes(shm, bytes);

    for (span round = {0, 0}; (round = round_after(round, most, bytes)).bytes;) {
        for (OH_EACH_PEER(peer, shm))
            copy_message(&work, uneven, shm->rank, round, oh_shm_slots(shm)[peer], INPUT_TO_SLOT);
        oh_shm_send_all(shm);
        copy_message(&work, uneven, shm->rank, round, NULL, INPUT_TO_OUTPUT);
        OH_TRY(oh_shm_receive_all(shm));
        for (OH_EACH_PEER(peer, shm))
            copy_message(&work, uneven, peer, round, oh_shm_slots(shm)[peer], SLOT_TO_OUTPUT);
    }
    return ONEHOP_OK;
}

static onehop_status reduce_uneven(const job *work, const oh_call *call, size_t bytes)
{
    oh_shm *shm = work->shm;
    const char *send = call->send;
    const span own = part_of(call->uneven, 0, shm->rank);
    const size_t most = even_round_bytes(shm, bytes);

    for (span round = {0, 0}; (round = round_after(round, most, bytes)).bytes;) {
        for (OH_EACH_PEER(peer, shm)) {
            const span part = part_of(call->uneven, 0, peer);
            if (round.start < part.bytes)
                fill(shm, oh_shm_slots(shm)[peer], send + part.start + round.start,
                     least(round.bytes, part.bytes - round.start));
        }
        OH_TRY(oh_shm_exchange(shm));
        if (round.start < own.bytes)
            reduce(work, oh_shm_slots(shm), send + own.start + round.start,
                   &(oh_fold){.output = (char *)call->recv + round.start,
                              .bytes = least(round.bytes, own.bytes - round.start)});
    }
    return ONEHOP_OK;
}

/* Fusions */

/* As many of the call's count as the scratch holds. */
static size_t count_at_once(const oh_shape *shape)
{
    const size_t row = shape->hidden_size ? shape->hidden_size : 1;

    return least(shape->count, OH_SHM_SCRATCH_BYTES / (row * oh_dtype_bytes(oh_wire_dtype(shape))));
}

/* This rank's terms for a stretch of the sum, as they travel. They are made in `room`, unless the
 * input is those terms already. */
static const char *terms_of(const oh_shm *shm, const oh_call *call, span terms, char *room)
{
    const oh_shape *shape = &call->shape;
    const size_t size = oh_dtype_bytes(oh_wire_dtype(shape));

    if (terms.bytes == 0)
        return room;
    if (call->experts) {
        const size_t row_bytes = shape->expert_row * size;
        for (size_t done = 0, bytes; done < terms.bytes; done += bytes) {
            const size_t within = (terms.start + done) % row_bytes;
            bytes = least(row_bytes - within, terms.bytes - done);
            shm->kernels->sum_experts(call, room + done, (terms.start + done) / row_bytes,
                                      within / size, bytes / size);
        }
        return room;
    }
    if (!shape->parts || (shape->parts == 1 && shape->parts_dtype == ONEHOP_F32))
        return (const char *)call->send + terms.start;

    const size_t part_size = oh_dtype_bytes(shape->parts_dtype);
    const size_t elements = call->rmsnorm ? call->rmsnorm->rows * shape->hidden_size : shape->count;
    shm->kernels->sum_parts(shape->parts_dtype, room,
                            (const char *)call->send + terms.start / size * part_size, shape->parts,
                            elements * part_size, terms.bytes / size);
    return room;
}

/* Sends each peer this rank's terms for its share, and sums this rank's share into `sums`, in the
 * output's type. Terms are made in the slots, and this rank's own while the others are on their
 * way.
 */
static onehop_status reduce_shares(const job *work, const oh_call *call, const span *shares,
                                   char *sums, oh_leave leave)
{
    oh_shm *shm = work->shm;
    const span own = shares[shm->rank];
    const bool rounds = call->shape.dtype != oh_wire_dtype(&call->shape);

    for (OH_EACH_PEER(peer, shm)) {
        char *slot = oh_shm_slots(shm)[peer];
        const char *terms = terms_of(shm, call, shares[peer], slot);
        if (terms != slot)
            fill(shm, slot, terms, shares[peer].bytes);
    }
    oh_shm_send_all(shm);
    const char *terms = terms_of(shm, call, own, shm->spare);
    OH_TRY(oh_shm_receive_all(shm));
    reduce(work, oh_shm_slots(shm), terms,
           &(oh_fold){.output = rounds ? shm->spare : sums,
                      .bytes = own.bytes,
                      .leave = rounds ? OH_LEAVE_UNCHANGED : leave});
    if (!rounds)
        return ONEHOP_OK;
    shm->kernels->narrow(call->shape.dtype, sums, shm->spare, own.bytes / sizeof(float));
    for (OH_EACH_PEER(peer, shm))
        if (leave == OH_LEAVE_RESULT)
            fill(shm, oh_shm_slots(shm)[peer], sums, own.bytes / 2);
    return ONEHOP_OK;
}

/* 1 if sums have half the size of their terms, else 0. */
static int narrowing_of(const oh_shape *shape)
{
    return shape->dtype != oh_wire_dtype(shape);
}

/* The sums come back rounded, so only their terms travel as fp32. */
static onehop_status two_shot_from_source(const job *work, const oh_call *call, span whole,
                                          char *sums)
{
    oh_shm *shm = work->shm;
    const int narrowing = narrowing_of(&call->shape);
    span shares[ONEHOP_MAX_RANKS];

    for (int rank = 0; rank < shm->world_size; rank++)
        shares[rank] = share_of(whole, rank, shm->world_size);
    OH_TRY(reduce_shares(work, call, shares,
                         sums + ((shares[shm->rank].start - whole.start) >> narrowing),
                         OH_LEAVE_RESULT));
    OH_TRY(oh_shm_exchange(shm));
    for (OH_EACH_PEER(peer, shm)) {
        prefetch_for_copy(oh_shm_slots(shm)[peer], shares[peer].bytes >> narrowing);
        shm->kernels->copy(sums + ((shares[peer].start - whole.start) >> narrowing),
                           oh_shm_slots(shm)[peer], shares[peer].bytes >> narrowing, false);
    }
    return ONEHOP_OK;
}

/* Sums a stretch that fits in the scratch, into the output's type. */
static onehop_status all_reduce_source(const job *work, const oh_call *call, span whole, char *sums)
{
    oh_shm *shm = work->shm;
    const oh_shape *shape = &call->shape;
    char *wide = narrowing_of(shape) ? shm->spare : sums;

    if ((shape->parts || call->experts) && whole.bytes > shm->one_shot_bytes &&
        !shm->placement.hubs && whole.bytes <= shm->world_size * shm->round_bytes)
        return two_shot_from_source(work, call, whole, sums);
    OH_TRY(all_reduce(work, terms_of(shm, call, whole, wide), wide, whole.bytes));
    if (wide != sums)
        shm->kernels->narrow(shape->dtype, sums, wide, whole.bytes / sizeof(float));
    return ONEHOP_OK;
}

/* Of the rows that `rank` normalises, `most` from `done` on, or fewer. */
static span rows_of(const oh_shm *shm, const oh_call *call, int rank, size_t done, size_t most)
{
    const size_t row_bytes = call->shape.hidden_size * oh_dtype_bytes(oh_wire_dtype(&call->shape));
    const oh_rows rows = oh_rows_of(call, rank, shm->world_size);

    return (span){(rows.first + done) * row_bytes,
                  least(rows.count - least(done, rows.count), most) * row_bytes};
}

/* Leaves the sums of this rank's rows in the scratch. Rank 0 has the most, so every rank makes its
 * rounds. */
static onehop_status scatter_rows(const job *work, const oh_call *call, size_t done, size_t rows)
{
    oh_shm *shm = work->shm;
    const size_t most = rows_of(shm, call, 0, done, rows).bytes;
    span shares[ONEHOP_MAX_RANKS];

    for (span round = {0, 0}; (round = round_after(round, shm->round_bytes, most)).bytes;) {
        for (int rank = 0; rank < shm->world_size; rank++) {
            const span all = rows_of(shm, call, rank, done, rows);
            shares[rank] = common(all, (span){all.start + round.start, round.bytes});
        }
        OH_TRY(reduce_shares(work, call, shares,
                             shm->scratch + (round.start >> narrowing_of(&call->shape)),
                             OH_LEAVE_UNCHANGED));
    }
    return ONEHOP_OK;
}

/* In an all-reduce every rank normalises every row, because the residuals and weights are its own.
 */
static onehop_status sum_and_normalize(const job *work, const oh_call *call)
{
    oh_shm *shm = work->shm;
    const oh_shape *shape = &call->shape;
    const onehop_rmsnorm *norm = call->rmsnorm;
    const size_t rows = oh_rows_of(call, shm->rank, shm->world_size).count;
    const size_t row_bytes = shape->hidden_size * oh_dtype_bytes(shape->dtype);
    const size_t at_once = count_at_once(shape);
    const oh_sink sink = {norm, oh_scales_of(norm->format, norm->layout, rows, shape->hidden_size),
                          shm->spare};

    if (rows && norm->format &&
        (sink.scales.padded_rows > rows || sink.scales.padded_groups > sink.scales.groups))
        memset(norm->scales, 0, oh_scales_bytes(&sink.scales));
    for (size_t done = 0; done < shape->count; done += at_once) {
        if (shape->collective == OH_ALL_REDUCE)
            OH_TRY(all_reduce_source(work, call, rows_of(shm, call, shm->rank, done, at_once),
                                     shm->scratch));
        else
            OH_TRY(scatter_rows(work, call, done, at_once));
        for (size_t row = done; row < least(rows, done + at_once); row++)
            shm->kernels->normalize(&sink, row, shm->scratch + (row - done) * row_bytes);
    }
    return ONEHOP_OK;
}

static onehop_status sum_source(const job *work, const oh_call *call)
{
    const size_t bytes = oh_shape_bytes(&call->shape);

    for (span turn = {0, 0}; (turn = round_after(turn, OH_SHM_SCRATCH_BYTES, bytes)).bytes;)
        OH_TRY(all_reduce_source(work, call, turn,
                                 (char *)call->recv + (turn.start >> narrowing_of(&call->shape))));
    return ONEHOP_OK;
}

bool oh_shm_is_two_shot(const oh_shm *shm, const oh_shape *shape)
{
    oh_shape round = *shape;

    if (oh_is_fused(shape))
        round.count = count_at_once(shape);
    return oh_takes_two_shots(shm->one_shot_bytes, &round);
}

/* Its output's lines have just been read, so streaming would only throw them out of the caches. */
static bool is_in_place(const oh_shm *shm, const oh_call *call, size_t bytes)
{
    const bool scatters = oh_traits_of(call->shape.collective)->scatters;
    const size_t start = call->uneven ? part_of(call->uneven, 0, shm->rank).start
                         : scatters   ? shm->rank * bytes
                                      : 0;

    return call->recv == (const char *)call->send + start;
}

OH_INLINE onehop_status run_reduction(oh_shm *shm, const oh_call *call, size_t bytes)
{
    const oh_shape *shape = &call->shape;
    const onehop_dtype dtype = oh_wire_dtype(shape);
    const bool average = shape->op == ONEHOP_AVG;
    const job work = {shm, shm->kernels->fold[dtype][average ? ONEHOP_SUM : shape->op], average,
                      streams(shm, bytes) && !oh_is_fused(shape) && !is_in_place(shm, call, bytes),
                      !oh_dtype_is(dtype, OH_INTEGER) && oh_dtype_bytes(dtype) < sizeof(float)};

    if (oh_is_fused(shape))
        return call->rmsnorm ? sum_and_normalize(&work, call) : sum_source(&work, call);
    if (call->uneven)
        return reduce_uneven(&work, call, bytes);
    if (oh_traits_of(shape->collective)->scatters)
        return one_shot(&work, call->send, bytes, call->recv, bytes);
    return all_reduce(&work, call->send, call->recv, bytes);
}

onehop_status oh_shm_run_long(oh_shm *shm, const oh_call *call, size_t bytes)
{
    const oh_traits *traits = oh_traits_of(call->shape.collective);

    if (bytes == 0)
        return oh_shm_exchange(shm);
    shm->slot_size = bytes <= shm->short_slot_bytes ? OH_SHM_SHORT_SLOTS : OH_SHM_LONG_SLOTS;
    if (traits->receiving == OH_TAKES_ROOTS)
        return broadcast(shm, call->shape.root, call->send, call->recv, bytes);
    if (traits->receiving == OH_CONCATENATES)
        return call->uneven
                   ? concatenate_uneven(shm, call->uneven, bytes)
                   : concatenate(shm, call->send, traits->scatters ? bytes : 0, call->recv, bytes);

    const oh_float_mode callers = oh_float_mode_enter();
    const onehop_status status = run_reduction(shm, call, bytes);
    oh_float_mode_leave(callers);
    return status;
}
