/* What the host shares with the kernels of marks.cu. For both C and CUDA. */
#ifndef OH_KERNELS_GPU_MARKS_H
#define OH_KERNELS_GPU_MARKS_H

#include "onehop.h"

/* The device's clock, in ticks of about a millisecond, which wrap. */
#define OH_TICK_SHIFT 20
/* A lease that claims to last longer than this comes from a wrong guess at that clock. */
#define OH_LONGEST_LEASE_TICKS 1280

/* In host memory that the device maps. Refused calls take a number like any other, and numbers
 * wrap. The host writes `stop`, `hold`, `released` and `lease`. */
typedef struct {
    /* One vector, so that the end of a call costs one read across PCIe. */
    uint32_t stop;
    uint32_t ended; /* the number of the last call to end */
    uint64_t calls; /* how many of those were not refused */

    uint64_t signature_count; /* the oh_signature of the call that is running */
    uint32_t signature_kind;
    uint32_t running;

    uint32_t released;    /* the last refused call that every rank has refused too */
    uint32_t result_lost; /* a call has ended after `stop` */
    uint32_t hold;        /* such a call does not end while this is set */

    uint32_t clock; /* as the end of a call last read it */
    uint32_t lease; /* until this tick, a clear `stop` means that no peer has aborted NCCL */
} oh_marks;

typedef struct {
    uint64_t marks;
    uint64_t signature_count;
    uint32_t signature_kind, is_refused;
    uint64_t poison;
    uint64_t outputs[ONEHOP_MAX_TENSORS], output_bytes[ONEHOP_MAX_TENSORS];
} oh_mark_arguments;

#endif
