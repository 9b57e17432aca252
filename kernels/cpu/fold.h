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

/* One step's share of each source: `vectors` pieces at `offset`. */
typedef struct {
    onehop_dtype dtype;
    onehop_op op;
    char *const *sources;
    size_t offset, piece;
    int vectors;
} step_terms;

/* for (EACH_ACCUMULATOR(i, of)) */
#define EACH_ACCUMULATOR(i, of)                                                                    \
    int(i) = 0;                                                                                    \
    (i) < (of).vectors *parts_of((of).dtype);                                                      \
    (i)++

INLINE vector term(step_terms of, int source, int i)
{
    const int parts = parts_of(of.dtype);

    return load_part(of.dtype, of.sources[source] + of.offset + i / parts * of.piece, of.piece,
                     i % parts);
}

/* The sources from `first` up to `end`, from the left. */
INLINE void fold_in_turn(step_terms of, int first, int end, vector *totals)
{
    UNROLLED
    for (EACH_ACCUMULATOR(i, of))
        totals[i] = term(of, first, i);
    for (int source = first + 1; source < end; source++) {
        UNROLLED
        for (EACH_ACCUMULATOR(i, of))
            totals[i] = combine(of.dtype, of.op, totals[i], term(of, source, i));
    }
}

INLINE void fold_four(step_terms of, int first, vector *totals)
{
    UNROLLED
    for (EACH_ACCUMULATOR(i, of))
        totals[i] = combine(
            of.dtype, of.op, combine(of.dtype, of.op, term(of, first, i), term(of, first + 1, i)),
            combine(of.dtype, of.op, term(of, first + 2, i), term(of, first + 3, i)));
}

/* The sums of unfinished subtrees wait on a stack. The first is the largest. */
#define TREE_DEPTH 6
_Static_assert(ONEHOP_MAX_RANKS <= 2 << TREE_DEPTH, "the stack is too short");

INLINE void join_subtree(step_terms of, const vector *left, vector *totals)
{
    UNROLLED
    for (EACH_ACCUMULATOR(i, of))
        totals[i] = combine(of.dtype, of.op, left[i], totals[i]);
}

/* Sources go in fours, and each four joins the subtrees that it completes, as a count carries. For
 * the three or fewer that are left over, pairwise order is the order from the left. */
INLINE void fold_pairwise(step_terms of, int count, vector *totals)
{
    vector stack[TREE_DEPTH][STEP_VECTORS];
    vector(*top)[STEP_VECTORS] = stack;

    if (__builtin_constant_p(count) && count == 8) {
        fold_four(of, 0, *stack);
        fold_four(of, 4, totals);
        join_subtree(of, *stack, totals);
        return;
    }
    for (int first = 0;;) {
        fold_four(of, first, totals);
        if (first + 4 == count)
            break;
        for (int carry = first; carry & 4; carry >>= 1)
            join_subtree(of, *--top, totals);
        UNROLLED
        for (EACH_ACCUMULATOR(i, of))
            (*top)[i] = totals[i];
        top++;
        first += 4;
        if (first + 4 > count) {
            fold_in_turn(of, first, count, totals);
            break;
        }
    }
    while (top > stack)
        join_subtree(of, *--top, totals);
}

/* Folds `vectors` pieces at `offset` into `results`. */
INLINE void fold_pieces(onehop_dtype dtype, onehop_op op, const oh_fold *fold, size_t offset,
                        int vectors, size_t piece, vector *results)
{
    const step_terms of = {dtype, op, fold->sources, offset, piece, vectors};
    const bool rounds = !oh_dtype_is(dtype, OH_INTEGER) && (op == ONEHOP_SUM || op == ONEHOP_PROD);
    const int parts = parts_of(dtype);
    vector totals[STEP_VECTORS];

    /* Only rounding makes the order matter. */
    if (rounds && fold->count > 3)
        fold_pairwise(of, fold->count, totals);
    else
        fold_in_turn(of, 0, fold->count, totals);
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
     * way. In a long range, the walk's streams do better. */
    const bool reads_ahead = parts_of(dtype) > 1 && fold->count == 2 &&
                             (fold->stream || fold->bytes < 4 * SHORTEST_SPLIT_BYTES);
    walk steps =
        start_walk(offset, fold->bytes, step, fold->stream || fold->count > 2 || reads_ahead);

    for (; steps.steps_left; steps = walk_on(steps)) {
        if (reads_ahead)
            read_ahead(fold->sources[!fold->own] + steps.at, vectors, OH_PEER_AHEAD_BYTES);
        else if (fold->count == 2)
            read_streams_ahead(steps, fold->sources[!fold->own], fold->output);
        fold_step(dtype, op, fold, steps.at, vectors, VECTOR_BYTES, fold->stream);
    }
    return steps.end;
}

/* The same loop with the sources known, for the commonest call: two ranks' sum of floats, in the
 * caches. The shorter a step, the more of the peer's lines are on their way. A sum of two commutes,
 * so the peer's can always be the second. */
INLINE size_t add_pair_steps(onehop_dtype dtype, const oh_fold *fold, size_t offset, oh_leave leave)
{
    const int first = fold->own;
    char *const sources[] = {fold->sources[first], fold->sources[1 - first]};
    const oh_fold pair = {
        .sources = sources,
        .count = 2,
        .output = fold->output,
        .bytes = fold->bytes,
        .leave = leave,
        .refill =
            leave == OH_LEAVE_REFILL ? fold->refill + (1 - first) * fold->refill_stride : NULL,
    };

    return fold_steps(dtype, ONEHOP_SUM, &pair, offset);
}

/* The loop with the count known, so that a usual world's tree stays in registers. */
INLINE size_t add_steps(onehop_dtype dtype, oh_fold fold, size_t offset, int count)
{
    fold.count = count;
    return fold_steps(dtype, ONEHOP_SUM, &fold, offset);
}

INLINE void fold_all(onehop_dtype dtype, onehop_op op, const oh_fold *given)
{
    oh_fold fold = *given; /* a copy, which the stores cannot alias */
    const bool adds = op == ONEHOP_SUM && !fold.average && oh_dtype_is(dtype, OH_MODEL_FLOAT);

    /* Streaming needs aligned stores, which an output that splits its elements cannot have. */
    fold.stream &= (uintptr_t)fold.output % oh_dtype_bytes(dtype) == 0;
    size_t end = fold.stream ? bytes_before_line(fold.output, fold.bytes) : 0;

    /* Pieces up to `end`, steps, and then pieces again. */
    for (size_t offset = 0, piece; offset < fold.bytes; end = fold.bytes) {
        for (; offset < end; offset += piece) {
            piece = next_piece(end - offset);
            fold_step(dtype, op, &fold, offset, 1, piece, false);
        }
        if (adds && fold.count == 4)
            offset = add_steps(dtype, fold, offset, 4);
        else if (adds && fold.count == 8)
            offset = add_steps(dtype, fold, offset, 8);
        else if (!adds || fold.count != 2)
            offset = fold_steps(dtype, op, &fold, offset);
        else if (fold.stream)
            offset = add_steps(dtype, fold, offset, 2);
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
