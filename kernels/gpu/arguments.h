/* What the host and the kernels share: the buffer's layout and the kernels' arguments.
 * For both C and CUDA. */
#ifndef OH_KERNELS_GPU_ARGUMENTS_H
#define OH_KERNELS_GPU_ARGUMENTS_H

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

/* RMSNorm keeps whole rows in shared memory; this is the longest row, and sm_75's limit. */
#define OH_ROW_STORE_BYTES (ONEHOP_MAX_HIDDEN_SIZE * 4)
#define OH_MAX_ROW_GROUPS (OH_ROW_STORE_BYTES / OH_VECTOR_BYTES / OH_WARP_THREADS)

/* Reserved too, so that a sender finds a failure and an escape with the same compare. */
#define OH_FAILED OH_EMPTY

/* In device memory, this rank's alone. */
typedef struct {
    struct {
        uint32_t epoch;
        uint32_t ticket; /* equals the epoch unless a kernel is in the lane */
        uint32_t padding[30];
    } lanes[OH_MAX_LANES];
    uint32_t failed; /* 0, or OH_FAILED */
    uint32_t padding[31];
    uint64_t calls[16];                             /* how many have run, by onehop_path */
    uint32_t sums[OH_MAX_LANES][OH_MAX_ROW_GROUPS]; /* RMSNorm: each lane's inbox, or EMPTY */
} oh_lane_states;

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

/* In host memory that the device maps. */
typedef struct {
    /* From the first thread to fail. The headers, of a mismatch, are written first. */
    oh_header ours, theirs;
    uint32_t failure; /* oh_cause | peer << 8 */
    uint32_t late;    /* 1 + a rank that a wait has needed for longer than warn_ns; or 0 */
    /* From the host. */
    uint32_t stop;
    uint32_t left[(ONEHOP_MAX_RANKS + 31) / 32]; /* a bit per rank */
} oh_mailbox;

typedef struct {
    uint64_t residual_in, residual_out, weight, output_fp8, fp8_scale;
    uint64_t rows, lane_rows;
    uint32_t pass_rows; /* how many fit in shared memory at once */
    uint32_t row_lanes; /* small: how many share a row */
    uint32_t hidden_size, row_vectors;
    float weight_bias, epsilon;
    uint32_t fp8_dtype;
} oh_rmsnorm_arguments;

/* What the first push needs comes first, in as few lines of the constant cache as can be. */
typedef struct {
    uint64_t input, output;
    uint64_t states;       /* oh_lane_states */
    uint64_t buffer;       /* our own */
    uint64_t multicast;    /* or 0 */
    uint64_t bytes;        /* of the message; per rank for all-gather and reduce-scatter */
    uint64_t lane_vectors; /* each lane's share of it */
    uint32_t data_threads;
    uint32_t round_vectors; /* the most of a lane's share that goes in one round */
    uint32_t rank, world_size;
    uint32_t stage_bytes, side_offset;
    uint32_t half_slot;    /* two-shot: the vector of a slot at which the gather starts */
    uint32_t shard_factor; /* two-shot: 2^31 / world_size, rounded up, to divide by; else 0 */
    oh_header header;
    uint64_t mailbox; /* oh_mailbox */
    uint64_t timeout_ns;
    uint64_t warn_ns;
    uint32_t dtype, op;
    uint64_t peers[ONEHOP_MAX_RANKS]; /* the buffers of rank + 1, rank + 2, and so on around */
    oh_rmsnorm_arguments rmsnorm;
} oh_arguments;

#endif
