/* Reductions: widen, combine pairwise, round once. `dtype` and `op` are constants wherever these
 * functions are inlined, so their branches cost nothing. */
#ifndef OH_CPU_FOLD_H
#define OH_CPU_FOLD_H

#include "kernels/cpu/copy.h"
#include "kernels/cpu/formats.h"

/* Keeps each operand unless the other is below it. A tie or a NaN keeps both, and their union is
 * -0 for zeros of both signs, and a NaN if either is one. */
#define FLOAT_MIN(a, b)                                                                            \
    ((~(vector)((b) < (a)) & (vector)(a)) | (~(vector)((a) < (b)) & (vector)(b)))

#define COMBINE_FLOATS(type, op, a, b)                                                             \
    ((op) == ONEHOP_SUM    ? (vector)((type)(a) + (type)(b))                                       \
     : (op) == ONEHOP_PROD ? (vector)((type)(a) * (type)(b))                                       \
     : (op) == ONEHOP_MIN  ? FLOAT_MIN((type)(a), (type)(b))                                       \
                           : (vector)(-(type)FLOAT_MIN(-(type)(a), -(type)(b))))

/* Sums and products are unsigned, so that they wrap. */
#define COMBINE_INTEGERS(type, wrapping, op, a, b)                                                 \
    ((op) == ONEHOP_SUM    ? (vector)((wrapping)(a) + (wrapping)(b))                               \
     : (op) == ONEHOP_PROD ? (vector)((wrapping)(a) * (wrapping)(b))                               \
     : (op) == ONEHOP_MIN  ? CHOOSE((type)(a) < (type)(b), a, b)                                   \
                           : CHOOSE((type)(a) > (type)(b), a, b))

INLINE vector combine(onehop_dtype dtype, onehop_op op, vector a, vector b)
{
    switch (dtype) {
    case ONEHOP_I8:
        return COMBINE_INTEGERS(i8s, u8s, op, a, b);
    case ONEHOP_U8:
        return COMBINE_INTEGERS(u8s, u8s, op, a, b);
    case ONEHOP_I32:
        return COMBINE_INTEGERS(i32s, vector, op, a, b);
    case ONEHOP_U32:
        return COMBINE_INTEGERS(vector, vector, op, a, b);
    case ONEHOP_I64:
        return COMBINE_INTEGERS(i64s, u64s, op, a, b);
    case ONEHOP_U64:
        return COMBINE_INTEGERS(u64s, u64s, op, a, b);
    case ONEHOP_F64:
        return COMBINE_FLOATS(doubles, op, a, b);
    default:
        return COMBINE_FLOATS(floats, op, a, b);
    }
}

/* No instruction set divides integer vectors, and the long code for it is kept out of the loops. */
static __attribute__((noinline)) vector divide_integers(onehop_dtype dtype, vector sum, int count)
{
    switch (dtype) {
    case ONEHOP_I8:
        return (vector)((i8s)sum / (int8_t)count);
    case ONEHOP_U8:
        return (vector)((u8s)sum / (uint8_t)count);
    case ONEHOP_I32:
        return (vector)((i32s)sum / count);
    case ONEHOP_U32:
        return sum / (uint32_t)count;
    case ONEHOP_I64:
        return (vector)((i64s)sum / count);
    default:
        return (vector)((u64s)sum / (uint64_t)count);
    }
}

INLINE vector divide(onehop_dtype dtype, vector sum, int count)
{
    if (oh_dtype_is(dtype, OH_INTEGER))
        return divide_integers(dtype, sum, count);
    if (dtype == ONEHOP_F64)
        return (vector)((doubles)sum / (double)count);
    return (vector)((floats)sum / (float)count);
}

/* The pairwise order takes its terms two at a time, and keeps the sums of unfinished subtrees on a
 * stack. This is the deepest that it gets. */
#define TREE_DEPTH 6
_Static_assert(ONEHOP_MAX_RANKS <= 2 << TREE_DEPTH && ONEHOP_MAX_PARTS <= 2 << TREE_DEPTH,
               "the stack is too short");

/* How many sums on the stack the pair that starts with term `first` completes. */
INLINE int subtrees_ended(int first, int count, int depth)
{
    return first + 2 >= count ? depth : __builtin_ctz(~(first / 2));
}

/* Folds `vectors` pieces at `offset` into `results`. */
INLINE void fold_pieces(onehop_dtype dtype, onehop_op op, const oh_fold *fold, size_t offset,
                        int vectors, size_t piece, vector *results)
{
    const int parts = parts_of(dtype);
    vector totals[STEP_VECTORS];
    vector stack[TREE_DEPTH][STEP_VECTORS];

    for (int source = 0, depth = 0;; source += 2, depth++) {
        const char *from = fold->sources[source] + offset;
        UNROLLED
        for (int i = 0; i < vectors * parts; i++)
            totals[i] = load_part(dtype, from + i / parts * piece, piece, i % parts);
        if (__builtin_expect(source + 1 < fold->count, 1)) {
            from = fold->sources[source + 1] + offset;
            UNROLLED
            for (int i = 0; i < vectors * parts; i++) {
                vector next = load_part(dtype, from + i / parts * piece, piece, i % parts);
                totals[i] = combine(dtype, op, totals[i], next);
            }
        }
        for (int ended = subtrees_ended(source, fold->count, depth); ended; ended--) {
            depth--;
            UNROLLED
            for (int i = 0; i < vectors * parts; i++)
                totals[i] = combine(dtype, op, stack[depth][i], totals[i]);
        }
        if (source + 2 >= fold->count)
            break;
        UNROLLED
        for (int i = 0; i < vectors * parts; i++)
            stack[depth][i] = totals[i];
    }
    if (op == ONEHOP_SUM && __builtin_expect(fold->average, 0)) {
        UNROLLED
        for (int i = 0; i < vectors * parts; i++)
            totals[i] = divide(dtype, totals[i], fold->count);
    }
    UNROLLED
    for (int i = 0; i < vectors; i++)
        results[i] = pack(dtype, &totals[i * parts]);
}

INLINE void fold_step(onehop_dtype dtype, onehop_op op, const oh_fold *fold, size_t offset,
                      int vectors, size_t piece, bool stream)
{
    vector results[STEP_VECTORS];

    fold_pieces(dtype, op, fold, offset, vectors, piece, results);
    if (fold->leave == OH_LEAVE_RESULT) {
        for (int source = 0; source < fold->count; source++)
            if (source != fold->own)
                put_pieces(fold->sources[source] + offset, results, vectors, piece, false);
    } else if (fold->leave == OH_LEAVE_REFILL) {
        for (int source = 0; source < fold->count; source++)
            if (source != fold->own)
                refill_step(fold->sources[source] + offset,
                            fold->refill + source * fold->refill_stride + offset, vectors, piece,
                            stream);
    }
    if (stream)
        read_ahead(fold->sources[fold->own] + offset, vectors, MEMORY_AHEAD_BYTES);
    if (stream)
        put_pieces(fold->output + offset, results, vectors, piece, true);
    else
        put_pieces(fold->output + offset, results, vectors, piece, false);
}

/* Whole steps from `offset` on. Returns where they end. */
INLINE size_t fold_steps(onehop_dtype dtype, onehop_op op, const oh_fold *fold, size_t offset)
{
    const int vectors = STEP_VECTORS / parts_of(dtype);
    const size_t step = vectors * VECTOR_BYTES;
    /* Widening takes so many instructions that the CPU would have few of a peer's lines on their
     * way. */
    const bool reads_ahead = parts_of(dtype) > 1 && fold->count == 2;
    walk steps =
        start_walk(offset, fold->bytes, step, fold->stream || fold->count > 2 || reads_ahead);

    for (; steps.steps_left; steps = walk_on(steps)) {
        if (reads_ahead)
            read_ahead(fold->sources[!fold->own] + steps.at, vectors, OH_PEER_AHEAD_BYTES);
        fold_step(dtype, op, fold, steps.at, vectors, VECTOR_BYTES, fold->stream);
    }
    return steps.end;
}

/* The same loop with the sources known, for the commonest call: two ranks' sum of floats. A sum of
 * two commutes, so the peer's can always be the second. */
INLINE size_t add_pair_steps(onehop_dtype dtype, const oh_fold *fold, size_t offset, oh_leave leave)
{
    const int first = fold->own;
    char *const sources[] = {fold->sources[first], fold->sources[1 - first]};
    const oh_fold pair = {
        .sources = sources,
        .count = 2,
        .output = fold->output,
        .bytes = fold->bytes,
        .stream = fold->stream,
        .leave = leave,
        .refill =
            leave == OH_LEAVE_REFILL ? fold->refill + (1 - first) * fold->refill_stride : NULL,
    };

    return fold_steps(dtype, ONEHOP_SUM, &pair, offset);
}

INLINE void fold_all(onehop_dtype dtype, onehop_op op, const oh_fold *given)
{
    oh_fold fold = *given; /* a copy, which the stores cannot alias */
    const bool adds_pair = op == ONEHOP_SUM && fold.count == 2 && !fold.average &&
                           (dtype == ONEHOP_F32 || parts_of(dtype) == 2);

    /* Streaming needs aligned stores, which an output that splits its elements cannot have. */
    fold.stream &= (uintptr_t)fold.output % oh_dtype_bytes(dtype) == 0;
    size_t end = fold.stream ? bytes_before_line(fold.output, fold.bytes) : 0;

    /* Pieces up to `end`, steps, and then pieces again. */
    for (size_t offset = 0, piece; offset < fold.bytes; end = fold.bytes) {
        for (; offset < end; offset += piece) {
            piece = next_piece(end - offset);
            fold_step(dtype, op, &fold, offset, 1, piece, false);
        }
        if (!adds_pair)
            offset = fold_steps(dtype, op, &fold, offset);
        else if (fold.leave == OH_LEAVE_UNCHANGED)
            offset = add_pair_steps(dtype, &fold, offset, OH_LEAVE_UNCHANGED);
        else if (fold.leave == OH_LEAVE_RESULT)
            offset = add_pair_steps(dtype, &fold, offset, OH_LEAVE_RESULT);
        else
            offset = add_pair_steps(dtype, &fold, offset, OH_LEAVE_REFILL);
    }
    if (fold.stream)
        end_streaming();
}

/* Apart from fold_all, which takes longer than this to set itself up. */
INLINE void fold_short(onehop_dtype dtype, onehop_op op, const oh_fold *fold)
{
    for (size_t offset = 0, piece; offset < fold->bytes; offset += piece) {
        vector result;

        piece = next_piece(fold->bytes - offset);
        fold_pieces(dtype, op, fold, offset, 1, piece, &result);
        store_piece(fold->output + offset, result, piece);
    }
}

#define DEFINE_FOLD(dtype, op)                                                                     \
    static void fold_##dtype##_##op(const oh_fold *fold)                                           \
    {                                                                                              \
        fold_all(ONEHOP_##dtype, ONEHOP_##op, fold);                                               \
    }                                                                                              \
    static void fold_short_##dtype##_##op(const oh_fold *fold)                                     \
    {                                                                                              \
        fold_short(ONEHOP_##dtype, ONEHOP_##op, fold);                                             \
    }
#define DEFINE_FOLDS(dtype, ...)                                                                   \
    DEFINE_FOLD(dtype, SUM) DEFINE_FOLD(dtype, PROD) DEFINE_FOLD(dtype, MAX) DEFINE_FOLD(dtype, MIN)
#define LIST_OPS(name)                                                                             \
    {                                                                                              \
        name##_SUM, name##_PROD, name##_MAX, name##_MIN                                            \
    }
#define LIST_FOLDS(dtype, ...) [ONEHOP_##dtype] = LIST_OPS(fold_##dtype),
#define LIST_SHORT_FOLDS(dtype, ...) [ONEHOP_##dtype] = LIST_OPS(fold_short_##dtype),

OH_EACH_DTYPE(DEFINE_FOLDS)

#endif
