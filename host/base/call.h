/* A call whose arguments have been checked, and the words for it. */
#ifndef OH_BASE_CALL_H
#define OH_BASE_CALL_H

#include <stdbool.h>

#include "onehop.h"

#define OH_DTYPE_COUNT (ONEHOP_F8E5M2 + 1)
#define OH_OP_COUNT (ONEHOP_AVG + 1)

/* The first three are onehop_collective's. */
typedef enum {
    OH_ALL_REDUCE,
    OH_ALL_GATHER,
    OH_REDUCE_SCATTER,
    OH_RMSNORM,
    OH_COLLECTIVES
} oh_collective;

/* All that the planner and the messages know of a collective. */
typedef struct {
    const char *name;
    const char *unit, *detail; /* the words for a shape's count and, if it has one, its detail */
    bool reduces, has_two_shots;
    bool is_sharded; /* the count is per rank */
    bool falls_back;
    oh_collective limit; /* if it does: which of the first three's limit it has */
} oh_traits;

static inline const oh_traits *oh_traits_of(oh_collective collective)
{
    static const oh_traits table[OH_COLLECTIVES] = {
        {"all-reduce", "count", .reduces = true, .has_two_shots = true, .falls_back = true,
         .limit = OH_ALL_REDUCE},
        {"all-gather", "count", .is_sharded = true, .falls_back = true, .limit = OH_ALL_GATHER},
        {"reduce-scatter", "count", .reduces = true, .is_sharded = true, .falls_back = true,
         .limit = OH_REDUCE_SCATTER},
        {"all-reduce-rmsnorm", "rows", "hidden size", .reduces = true, .has_two_shots = true},
    };
    return &table[collective];
}

/* What all ranks must agree on. */
typedef struct {
    size_t count; /* elements; per rank for all-gather and reduce-scatter; rows for RMSNorm */
    oh_collective collective;
    onehop_dtype dtype;
    onehop_op op;         /* ONEHOP_SUM where the collective has none */
    uint32_t hidden_size; /* 0 but for RMSNorm */
} oh_shape;

typedef struct {
    oh_shape shape;
    const void *send;
    void *recv;
    const onehop_rmsnorm *rmsnorm; /* for RMSNorm, in place of send and recv */
    void *stream;
} oh_call;

static inline size_t oh_dtype_bytes(onehop_dtype dtype)
{
    static const unsigned char bytes[OH_DTYPE_COUNT] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return bytes[dtype];
}

static inline bool oh_is_sharded(oh_collective collective)
{
    return oh_traits_of(collective)->is_sharded;
}

/* What else of a shape the ranks compare, in 20 bits. */
static inline uint32_t oh_shape_detail(const oh_shape *shape)
{
    return shape->hidden_size;
}

/* The bytes in the call's count. */
static inline size_t oh_shape_bytes(const oh_shape *shape)
{
    return shape->count * oh_dtype_bytes(shape->dtype) *
           (shape->collective == OH_RMSNORM ? shape->hidden_size : 1);
}

/* "bf16", "sum", "all-reduce", "one-shot"; "unknown" out of range. */
const char *oh_dtype_name(onehop_dtype dtype);
const char *oh_op_name(onehop_op op);
const char *oh_collective_name(oh_collective collective);
const char *oh_path_name(onehop_path path);

/* Writes the sentence for a mismatch, which shows both sides, the lower rank first. */
void oh_describe_mismatch(char *text, size_t size, int rank, const oh_shape *ours, int peer,
                          const oh_shape *theirs);

#endif
