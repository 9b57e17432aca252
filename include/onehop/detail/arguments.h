/* What the host and the kernels share: the buffer's layout and the kernels' arguments.
 * For both C and CUDA. */
#ifndef OH_DETAIL_ARGUMENTS_H
#define OH_DETAIL_ARGUMENTS_H

#include "onehop.h"

/* The reserved words are the two largest ints, so one running maximum tells whether a batch of
 * polls is missing a word, holds an escape, or is ready. */
#define OH_EMPTY 0x7fffffff
#define OH_ESCAPE 0x7ffffffe

/* A buffer is [lane][stage][line][sender][vector], so the senders' copies of one vector lie a
 * constant apart and one address serves a batch of polls. Line 0 holds the header. The side word of
 * the vector at `offset` is at side_offset + offset / 4. */
#define OH_VECTOR_BYTES 16
#define OH_LINE_VECTORS 8
#define OH_LINE_BYTES (OH_LINE_VECTORS * OH_VECTOR_BYTES)

/* A block is up to this many data threads, then one warp for headers and bookkeeping. */
#define OH_MAX_DATA_THREADS 512
#define OH_WARP_THREADS 32
#define OH_MAX_BLOCK_THREADS (OH_MAX_DATA_THREADS + OH_WARP_THREADS)
#define OH_MAX_LANES 64

/* A thread polls this many ranks' copies of a vector at once. */
#define OH_BATCH 8

/* A reduction over several batches keeps totals at up to this many levels of its tree. */
#define OH_STACK_LEVELS 3

/* RMSNorm keeps whole rows in shared memory; this is the longest row, and sm_75's limit. */
#define OH_SHARED_BYTES (ONEHOP_MAX_HIDDEN_SIZE * 4)
#define OH_INBOX_GROUPS (OH_SHARED_BYTES / OH_VECTOR_BYTES / OH_WARP_THREADS)

/* The counter for refused calls, which is no onehop_path. */
#define OH_UNCOUNTED 15

/* Both reserved words hold a NaN in fp32, fp16 and bf16, and so does this. A sum of those types
 * sends it in their place, and needs no escapes. */
#define OH_LARGEST_TERM (OH_ESCAPE - 1)

/* Reserved too, so that a sender finds a failure and an escape with the same compare. */
#define OH_FAILED OH_EMPTY

typedef struct {
    uint64_t buffer;                  /* our own */
    uint64_t multicast;               /* or 0 */
    uint64_t peers[ONEHOP_MAX_RANKS]; /* the buffers of rank + 1, rank + 2, and so on around */
} oh_addresses;

/* In device memory, this rank's alone, at one address for the communicator's life. Kernels find the
 * buffers here and not among their arguments, which a captured graph freezes. */
typedef struct {
    struct {
        uint32_t epoch;
        uint32_t ticket; /* equals the epoch unless a kernel is in the lane */
        uint32_t padding[30];
    } lanes[OH_MAX_LANES];
    uint32_t failed; /* 0, or OH_FAILED */
    /* Written only while no kernel runs. Those of 8 ranks share the flag's cache line. */
    oh_addresses addresses __attribute__((aligned(OH_VECTOR_BYTES)));
    /* How many have run, by onehop_path, and at OH_UNCOUNTED how many were refused. */
    uint64_t calls[OH_UNCOUNTED + 1] __attribute__((aligned(OH_LINE_BYTES)));
    uint32_t inboxes[OH_MAX_LANES][2][OH_INBOX_GROUPS]; /* RMSNorm's, before sm_90 */
} oh_table;

typedef enum {
    OH_CAUSE_NONE,
    OH_CAUSE_STOPPED,
    OH_CAUSE_TIMEOUT,
    OH_CAUSE_PEER_LOST,
    OH_CAUSE_MISMATCH,
    OH_CAUSE_OVERLAP
} oh_cause;

/* No word of it has its top two bits set, so none is reserved. */
typedef struct {
    uint32_t words[4];
} oh_header;

/* In host memory that the device maps. Kernels touch it only in a long wait or after a failure. */
typedef struct {
    /* From the device. Headers are written before a mismatch is reported. */
    oh_header ours;                     /* of the call that waits, or that met another */
    oh_header theirs[ONEHOP_MAX_RANKS]; /* those that differ from ours, with a last word of 1 */
    /* Every millisecond, a waiting thread writes 2 * epoch + 1 for its lane, and 1 for the lowest
     * rank that it lacks. The host zeroes them as it reads. */
    uint32_t rounds[OH_MAX_LANES];
    uint32_t lacks[ONEHOP_MAX_RANKS];
    uint32_t failure;     /* oh_cause | peer << 8, from the first thread to fail */
    uint32_t result_lost; /* a call has ended, or is being held, without its result */
    /* From the host. */
    uint32_t stop;
    uint32_t left[(ONEHOP_MAX_RANKS + 31) / 32]; /* a bit per rank */
    uint32_t hold;                               /* while this is set, no failed kernel ends */
    uint32_t timeout_ms; /* unless 0, a wait gives up by itself, for a host that cannot watch it */
} __attribute__((aligned(OH_VECTOR_BYTES))) oh_mailbox;

/* What a failed call's output is filled with, 8 bytes at a time: NaN, a signed type's lowest value,
 * or an unsigned type's highest. */
static inline uint64_t oh_poison(onehop_dtype dtype)
{
    return dtype == ONEHOP_I8    ? UINT64_C(0x8080808080808080)
           : dtype == ONEHOP_I32 ? UINT64_C(0x8000000080000000)
           : dtype == ONEHOP_I64 ? UINT64_C(0x8000000000000000)
                                 : UINT64_MAX;
}

/* A call's options. None changes what a peer sees. */
enum {
    OH_UNICAST = 1 << 0, /* even if there is a multicast address */
    OH_NO_PREFETCH = 1 << 1,
    /* Lets the next grid in before the peers are heard. That can deadlock two communicators, so it
     * is only for measuring what the wait costs. */
    OH_EARLY_TRIGGER = 1 << 2
};

/* What the first push needs comes first, in as few lines of the constant cache as can be. */
typedef struct {
    uint64_t input, output;
    uint64_t table;        /* oh_table */
    uint64_t bytes;        /* that travel: of the message, or of its largest part if it has parts */
    uint64_t lane_vectors; /* each lane's share of it */
    uint32_t vectors;      /* in `bytes`, for a small kernel */
    uint32_t options;
    uint32_t data_threads;
    uint32_t round_vectors; /* the most of a lane's share that goes in one round */
    uint32_t rank, world_size;
    uint32_t stage_bytes, side_offset;
    uint32_t half_slot;    /* two-shot: the vector of a slot at which the gather starts */
    uint32_t shard_factor; /* two-shot: 2^31 / world_size, rounded up, to divide by; else 0 */
    uint32_t lag;   /* how many of a round's vectors a loop's pushes are ahead of its polls */
    uint32_t team;  /* the threads that reduce one vector, a batch of ranks each */
    uint32_t group; /* paced: the ranks among which a round is dealt out */
    oh_header header;
    uint32_t counter; /* which of the table's `calls` this adds to */
    uint32_t root;
    uint32_t dtype, op;
    uint32_t stack_start;    /* in shared memory, in vectors */
    uint32_t in_host_memory; /* the buffers are */
    uint64_t mailbox;        /* oh_mailbox */
    uint64_t poison;
} oh_arguments;

/* A user's kernel gets this, and keeps its progress in it. Its last warp is the control warp. */
typedef struct {
    oh_arguments call;
    uint32_t calls, has_exchanged;
} oh_handle;

/* The message is the tensors end to end, each as long as its largest part, in whole vectors. */
typedef struct {
    uint64_t input, output;
    uint64_t row_bytes;
    uint64_t first_vector;
} oh_tensor;

/* Rank r's part of each tensor is the rows from starts[r] up to starts[r + 1]. */
typedef struct {
    oh_arguments call;
    uint32_t tensor_count;
    oh_tensor tensors[ONEHOP_MAX_TENSORS];
    uint64_t starts[ONEHOP_MAX_RANKS + 1];
} oh_uneven_arguments;

#endif
