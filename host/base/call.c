#include "base/call.h"

#include <stdio.h>

#define NAME(names, value)                                                                         \
    ((unsigned)(value) < sizeof(names) / sizeof *(names) ? (names)[value] : "unknown")

const char *oh_dtype_name(onehop_dtype dtype)
{
    static const char *const names[] = {"int8", "uint8", "int32", "uint32", "int64",   "uint64",
                                        "fp16", "fp32",  "fp64",  "bf16",   "fp8e4m3", "fp8e5m2"};
    return NAME(names, dtype);
}

const char *oh_op_name(onehop_op op)
{
    static const char *const names[] = {"sum", "prod", "max", "min", "avg"};
    return NAME(names, op);
}

const char *oh_collective_name(oh_collective collective)
{
    return (unsigned)collective < OH_COLLECTIVES ? oh_traits_of(collective)->name : "unknown";
}

const char *oh_path_name(onehop_path path)
{
    static const char *const names[] = {"one-shot", "two-shot", "NCCL", "declined"};
    return NAME(names, path);
}

static void describe(char *text, size_t size, int rank, const oh_shape *shape)
{
    /* A peer's shape has come through memory that it can write. */
    const oh_traits *traits = oh_traits_of(
        (unsigned)shape->collective < OH_COLLECTIVES ? shape->collective : OH_ALL_REDUCE);
    char detail[32] = "";

    if (traits->detail)
        snprintf(detail, sizeof detail, ", %s %u", traits->detail, oh_shape_detail(shape));
    else if (traits->reduces)
        snprintf(detail, sizeof detail, ", %s", oh_op_name(shape->op));
    snprintf(text, size, "rank %d called %s (%s %zu, %s%s)", rank,
             oh_collective_name(shape->collective), traits->unit, shape->count,
             oh_dtype_name(shape->dtype), detail);
}

void oh_describe_mismatch(char *text, size_t size, int rank, const oh_shape *ours, int peer,
                          const oh_shape *theirs)
{
    char sides[2][128];

    describe(sides[rank > peer], sizeof *sides, rank, ours);
    describe(sides[rank <= peer], sizeof *sides, peer, theirs);
    snprintf(text, size, "%s but %s", sides[0], sides[1]);
}
