/* The loops that touch data on a CPU, once for each instruction set. All sets give the same bits,
 * but for a NaN's sign and payload. Buffers have any alignment, and no byte outside them is read or
 * written. Arithmetic needs the default floating-point mode: see float_mode.h. */
#ifndef OH_CPU_KERNELS_H
#define OH_CPU_KERNELS_H

#include "base/settings.h"
#include "core/fusions.h"

/* A loop that asks for a peer's lines does so this far ahead of its place. */
#define OH_PEER_AHEAD_BYTES 1024

/* What a fold leaves in each source that it has read, `own` aside. */
typedef enum {
    OH_LEAVE_UNCHANGED,
    OH_LEAVE_RESULT,
    OH_LEAVE_REFILL /* source i gets the bytes at refill + i * refill_stride */
} oh_leave;

typedef struct {
    char *const *sources; /* combined pairwise, in this order */
    int count, own;
    char *output; /* may be exactly one of the sources */
    size_t bytes;
    bool stream;  /* the data is too large for the caches, so the output bypasses them */
    bool average; /* the result is divided by `count` */
    oh_leave leave;
    const char *refill;
    size_t refill_stride;
} oh_fold;

/* What becomes of the rows of a sum. */
typedef struct {
    const onehop_rmsnorm *norm;
    oh_scales scales; /* their padding is the caller's to zero */
    char *spare;      /* room for ONEHOP_MAX_HIDDEN_SIZE floats */
} oh_sink;

typedef struct {
    const char *name;
    /* By type and operation. ONEHOP_AVG is ONEHOP_SUM with `average`. */
    void (*fold[OH_DTYPE_COUNT][ONEHOP_AVG])(const oh_fold *fold);
    /* The same, quicker for less than a cache line. It ignores `stream` and `leave`. */
    void (*fold_short[OH_DTYPE_COUNT][ONEHOP_AVG])(const oh_fold *fold);
    /* The buffers do not overlap. */
    void (*copy)(char *to, const char *from, size_t bytes, bool stream);
    /* In one pass: `slot` to `output`, and `input` to `slot` and to `input_copy`. `output` and
     * `input_copy` may be NULL. Only `output` streams, and only without `input_copy`. */
    void (*relay)(char *output, char *slot, const char *input, char *input_copy, size_t bytes,
                  bool stream);
    /* Adds `parts` runs of `count` elements, `stride` bytes apart, pairwise into fp32. */
    void (*sum_parts)(onehop_dtype dtype, char *sums, const char *first, int parts, size_t stride,
                      size_t count);
    /* Rounds fp32 to bf16 or fp16. */
    void (*narrow)(onehop_dtype dtype, char *to, const char *from, size_t count);
    /* This rank's term for `count` elements of a token's row, from `column` on. */
    void (*sum_experts)(const oh_call *call, char *to, size_t token, size_t column, size_t count);
    /* All that follows the ranks' sum, for one row. `sum` holds it, and is overwritten. */
    void (*normalize)(const oh_sink *sink, size_t row, char *sum);
} oh_cpu_kernels;

/* OH_ISA_AUTO gives the widest set that runs here. One that cannot is ONEHOP_ERR_UNSUPPORTED. */
onehop_status oh_cpu_select(oh_isa isa, const oh_cpu_kernels **kernels);

/* For oh_cpu_select. Only those of the build's own architecture exist. */
extern const oh_cpu_kernels oh_cpu_scalar, oh_cpu_neon, oh_cpu_avx2, oh_cpu_avx512;

#endif
