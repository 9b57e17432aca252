/* onehop: small collectives in one hop.
 *
 * Calls.    Every rank makes the same calls in the same order. A GPU call is asynchronous on
 *           `stream` (a cudaStream_t or CUstream) and may be captured into a CUDA graph. A CPU call
 *           returns when it is done, and its stream is NULL. Buffers may come from any allocator,
 *           at any alignment.
 * Order.    A communicator's GPU calls run in the order in which they were made, whatever their
 *           streams. So do the graphs that hold them, unless NCCL_GRAPH_MIXING_SUPPORT is 0.
 * Threads.  One thread at a time makes a communicator's calls. onehop_comm_abort, _status, _info,
 *           _set_timeout and _is_busy, and onehop_explain, may be called from any thread, up to the
 *           start of onehop_comm_destroy. Communicators are independent, but for the calls that go
 *           to NCCL, whose own rules then apply (docs/internals/planner.md).
 * Context.  A GPU communicator lives in its device's primary context, the one the CUDA runtime
 *           uses. No call changes the calling thread's current context. After cudaDeviceReset it
 *           can only be destroyed.
 * Graphs.   A graph and its communicator may be destroyed in either order. After an abort or a
 *           destroy, a replay's calls fail at once; the memory is freed with the last graph.
 * fork.     A child's calls on its parent's communicators are ONEHOP_ERR_ARGUMENT. It does not
 *           keep its parent's rank alive, and may create CPU communicators of its own.
 * Errors.   A refused call (ONEHOP_ERR_ARGUMENT, _UNSUPPORTED) leaves its output untouched. It does
 *           no harm if all ranks refuse it, and is otherwise ONEHOP_ERR_MISMATCH. After any other
 *           error, here or on a peer, every call returns that first error, until the communicator
 *           is suspended and resumed. A failed CPU call's output is undefined. A GPU call that
 *           fails after it was enqueued leaves NaN in its output, or the lowest signed or highest
 *           unsigned integer (bytes of 0xff). onehop_comm_status tells whether it failed, and why.
 * Structs.  Each starts with its size: start from its _INIT. Fields past that size take their
 *           defaults, so a program runs on any later library.
 */
#ifndef ONEHOP_H
#define ONEHOP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ONEHOP_VERSION_MAJOR 0
#define ONEHOP_VERSION_MINOR 2
#define ONEHOP_VERSION_PATCH 0
#define ONEHOP_VERSION                                                                             \
    (ONEHOP_VERSION_MAJOR * 10000 + ONEHOP_VERSION_MINOR * 100 + ONEHOP_VERSION_PATCH)

#define ONEHOP_MAX_RANKS 72
#define ONEHOP_MAX_HIDDEN_SIZE 16384
#define ONEHOP_ADDRESS_BYTES 256
#define ONEHOP_MAX_PATHS 8
#define ONEHOP_MAX_TENSORS 8    /* in one onehop_all_gather_many */
#define ONEHOP_MAX_PARTS 64     /* partial sums on one rank */
#define ONEHOP_MAX_TOP_K 64     /* experts for one token */
#define ONEHOP_MAX_ARGUMENTS 64 /* of a kernel of your own */
#define ONEHOP_MAX_ARGUMENT_BYTES 2048

#define ONEHOP_FROM_LAUNCHER (-1)     /* rank, world_size */
#define ONEHOP_DEVICE_UNSET (-1)      /* refused: a device must be chosen */
#define ONEHOP_DEVICE_CPU (-2)        /* shared memory, within one host */
#define ONEHOP_DEVICE_LOCAL_RANK (-3) /* this rank's number on its host, or the only GPU shown */
#define ONEHOP_FOREVER (-1)           /* timeout_ms */

typedef struct onehop_comm onehop_comm;

typedef enum {
    ONEHOP_OK,
    ONEHOP_ERR_ARGUMENT,
    ONEHOP_ERR_UNSUPPORTED,
    ONEHOP_ERR_SYSTEM,
    ONEHOP_ERR_CUDA,
    ONEHOP_ERR_NCCL,
    ONEHOP_ERR_TIMEOUT,
    ONEHOP_ERR_PEER_LOST,
    ONEHOP_ERR_MISMATCH,
    ONEHOP_ERR_ABORTED,
    ONEHOP_ERR_SUSPENDED
} onehop_status;

/* These two have NCCL's values. */
typedef enum {
    ONEHOP_I8,
    ONEHOP_U8,
    ONEHOP_I32,
    ONEHOP_U32,
    ONEHOP_I64,
    ONEHOP_U64,
    ONEHOP_F16,
    ONEHOP_F32,
    ONEHOP_F64,
    ONEHOP_BF16,
    ONEHOP_F8E4M3,
    ONEHOP_F8E5M2
} onehop_dtype;
typedef enum { ONEHOP_SUM, ONEHOP_PROD, ONEHOP_MAX, ONEHOP_MIN, ONEHOP_AVG } onehop_op;

/* What becomes of a GPU call that NCCL would run faster, or that the links cannot carry. Every rank
 * decides alike, and onehop_explain tells why. Ranks that share a GPU, a world of one and CPU ranks
 * run every call themselves. */
typedef enum {
    ONEHOP_FALLBACK_DEFAULT, /* the ONEHOP_FALLBACK setting, else NCCL */
    ONEHOP_FALLBACK_NCCL,    /* hand it to NCCL; as NEVER where NCCL cannot serve */
    ONEHOP_FALLBACK_DECLINE, /* ONEHOP_ERR_UNSUPPORTED, with nothing enqueued */
    ONEHOP_FALLBACK_NEVER    /* onehop's kernels at every size, or an error at creation */
} onehop_fallback;

typedef struct {
    size_t size;
    int rank, world_size; /* default: the launcher's; with no launcher, rank 0 of 1 */
    /* From onehop_make_address, or a bare name (one host), or "host:port" with ONEHOP_TOKEN set.
     * Default: ONEHOP_ADDRESS, else derived from the launcher. A sub-group of the launcher's ranks
     * must set one here that no other group uses. */
    const char *address;
    int device; /* required: a CUDA ordinal, ONEHOP_DEVICE_LOCAL_RANK or ONEHOP_DEVICE_CPU */
    /* For joining and for each wait, or ONEHOP_FOREVER. 0: ONEHOP_TIMEOUT, else 10 minutes. */
    int64_t timeout_ms;
    onehop_fallback fallback;
    /* The most memory that a rank shares, the same on all. It limits no message: larger ones take
     * more rounds. A GPU takes at least one 2 MiB page. 0: ONEHOP_MAX_BUFFER_BYTES, else 4 MiB
     * per rank of the world, and at least 32 MiB. */
    size_t max_buffer_bytes;
    int64_t join_timeout_ms; /* for joining alone, or ONEHOP_FOREVER. 0: as timeout_ms */
    const char *name;        /* optional: what the log calls the communicator. It is copied */
    /* Optional: asked now and then, on the calling thread, while that waits for a peer. An answer
     * other than 0 ends the wait and fails the communicator, with ONEHOP_ERR_ABORTED. */
    int (*wait_hook)(void *context);
    void *wait_context;
    /* If not 0, a GPU call that fails does not end until onehop_comm_abort, _suspend or _destroy,
     * so that nothing later on its stream can take its output for a result. */
    int hold_on_failure;
    /* Optional, both or neither: a pool of threads for a CPU rank's large calls, with the same
     * result bits. Both are called on the calling thread. pool_threads says how many threads it has
     * now. pool_run returns once it has run task(argument, i) for each i below `tasks`, in any
     * order and on any threads. A task never waits. Ranks' pools may differ. */
    int (*pool_threads)(void *context);
    void (*pool_run)(void *context, int tasks, void (*task)(void *argument, int index),
                     void *argument);
    void *pool_context;
} onehop_config;

#define ONEHOP_CONFIG_INIT                                                                         \
    {                                                                                              \
        sizeof(onehop_config), ONEHOP_FROM_LAUNCHER, ONEHOP_FROM_LAUNCHER, NULL,                   \
            ONEHOP_DEVICE_UNSET, 0, ONEHOP_FALLBACK_DEFAULT, 0, 0, NULL, NULL, NULL, 0, NULL,      \
            NULL, NULL                                                                             \
    }

typedef enum {
    ONEHOP_SHARING_CPU,    /* the CPU back end's shared memory */
    ONEHOP_SHARING_FABRIC, /* fabric handles: one NVLink domain, across hosts too */
    ONEHOP_SHARING_VMM,    /* virtual memory management descriptors */
    ONEHOP_SHARING_IPC,    /* cudaIpc handles, or plain pointers within a process */
    ONEHOP_SHARING_HOST,   /* pinned host memory, for GPUs with no peer access */
    ONEHOP_SHARING_NONE    /* no way works, so every call falls back */
} onehop_sharing;

typedef enum {
    ONEHOP_ALL_REDUCE,
    ONEHOP_ALL_GATHER,
    ONEHOP_REDUCE_SCATTER,
    ONEHOP_BROADCAST,
    ONEHOP_ALL_TO_ALL,
    ONEHOP_ALL_GATHER_V,
    ONEHOP_REDUCE_SCATTER_V
} onehop_collective;

typedef enum {
    ONEHOP_PATH_ONE_SHOT,
    ONEHOP_PATH_TWO_SHOT,
    ONEHOP_PATH_NCCL,    /* NCCL's order of reduction, and so its bits */
    ONEHOP_PATH_DECLINED /* ONEHOP_ERR_UNSUPPORTED */
} onehop_path;

typedef struct {
    size_t size;
    int rank, world_size;
    int device; /* a CUDA ordinal, or ONEHOP_DEVICE_CPU */
    onehop_sharing sharing;
    int multicast; /* whether pushes to all peers are sent once */
    /* The rank that the first error names; this one, if it replayed while suspended; or -1. */
    int failed_rank;
    size_t buffer_bytes; /* the memory that this rank holds for the communicator */
    uint64_t calls;      /* collectives run or enqueued; a graph's replays are not counted */
    /* By onehop_path: the calls that have run so far, a graph's at each replay; and those that
     * were declined or external, once each. */
    uint64_t path_calls[ONEHOP_MAX_PATHS];
    int max_blocks; /* for onehop/device.cuh: the most in a grid's x, the same on all ranks; or 0 */
} onehop_info;

#define ONEHOP_INFO_INIT                                                                           \
    {                                                                                              \
        sizeof(onehop_info), 0, 0, 0, ONEHOP_SHARING_CPU, 0, -1, 0, 0, {0}, 0                      \
    }

typedef struct {
    size_t size;
    onehop_path path;
    int blocks, threads; /* the grid, if the call is a kernel of onehop's; else 0 */
    const char *reason;  /* a sentence; valid until onehop_comm_destroy */
} onehop_plan;

#define ONEHOP_PLAN_INIT                                                                           \
    {                                                                                              \
        sizeof(onehop_plan), ONEHOP_PATH_ONE_SHOT, 0, 0, NULL                                      \
    }

/* How normalised rows are quantised. docs/fusion.md has the formulas. */
typedef enum {
    ONEHOP_FORMAT_FP8_STATIC,     /* one given scale */
    ONEHOP_FORMAT_FP8_TOKEN,      /* an fp32 scale for each row */
    ONEHOP_FORMAT_FP8_GROUP,      /* an fp32 scale for each 128 elements */
    ONEHOP_FORMAT_FP8_GROUP_POW2, /* the same, a power of two; its exponent byte if packed */
    ONEHOP_FORMAT_MXFP8,          /* an exponent byte for each 32 */
    ONEHOP_FORMAT_NVFP4           /* e2m1, two to a byte, and an e4m3 scale for each 16 */
} onehop_format;

/* Where the scales go. Padding is written as zeros. */
typedef enum {
    ONEHOP_LAYOUT_LINEAR,  /* row after row */
    ONEHOP_LAYOUT_128X4,   /* MXFP8 and NVFP4: tiles of 128 rows and 4 groups */
    ONEHOP_LAYOUT_8X4,     /* likewise, of 8 rows */
    ONEHOP_LAYOUT_PACKED,  /* those, and FP8_GROUP_POW2: columns of 4 bytes, as in DeepGEMM */
    ONEHOP_LAYOUT_COLUMNS, /* fp32 scales: column after column */
    ONEHOP_LAYOUT_ALIGNED_COLUMNS /* likewise, each padded to a multiple of 4 rows */
} onehop_layout;

/* Makes a call's input the experts' output rows. This rank's term for token t is then
 *
 *     round(scale * (sum over j of weights[t][j] * input[indices[t][j]]) + shared[t])
 *
 * in fp32, from j = 0 on. An index of -1 is skipped, and any other that is not below input_rows
 * makes the token's row NaN. No output may overlap the input or these buffers. */
typedef struct {
    size_t size;
    size_t input_rows;          /* may differ between ranks, and be 0 */
    int top_k;                  /* 1 to ONEHOP_MAX_TOP_K */
    onehop_dtype weights_dtype; /* ONEHOP_F32, _BF16 or _F16 */
    const int32_t *indices;     /* top_k for each token */
    const void *weights;        /* likewise, aligned as their type; optional */
    const void *shared;         /* optional: a shared expert's row for each token */
    float scale;
} onehop_experts;

#define ONEHOP_EXPERTS_INIT                                                                        \
    {                                                                                              \
        sizeof(onehop_experts), 0, 0, ONEHOP_F32, NULL, NULL, NULL, 1.0f                           \
    }

/* All-reduce, residual add and RMSNorm of `rows` contiguous rows. With round() to `dtype`:
 *
 *     z = round(round(sum of input over the ranks) + residual_in)       -> residual_out
 *     y = round(z / sqrt(mean(z * z) + epsilon) * (weight + weight_bias)) -> output
 *     y in `format`; by default y / *fp8_scale, saturated               -> output_fp8
 *
 * residual_out and output may each be exactly input or residual_in, but not each other.
 * It never falls back, and is ONEHOP_ERR_UNSUPPORTED with ONEHOP_SHARING_NONE. */
typedef struct {
    size_t size;
    size_t rows, hidden_size; /* hidden_size is 1 to ONEHOP_MAX_HIDDEN_SIZE */
    onehop_dtype dtype;       /* ONEHOP_BF16, ONEHOP_F16 or ONEHOP_F32 */
    onehop_dtype fp8_dtype;   /* ONEHOP_F8E4M3, or for FP8_STATIC also ONEHOP_F8E5M2 */
    const void *input;
    const void *residual_in; /* optional */
    void *residual_out;      /* optional */
    const void *weight;      /* hidden_size elements of dtype */
    float weight_bias;       /* 1 for models that scale by 1 + w */
    float epsilon;
    void *output;           /* at least one of the two outputs */
    void *output_fp8;       /* one byte per element; half of one in NVFP4 */
    const float *fp8_scale; /* for FP8_STATIC; in device memory on a GPU */
    /* If `parts` is not 0, `input` holds partial sums, as for onehop_all_reduce_partials: `parts`
     * times `rows` rows of parts_dtype. No output may then overlap it. */
    int parts;
    onehop_dtype parts_dtype;
    onehop_format format; /* the same on all ranks; its group must divide hidden_size */
    onehop_layout layout;
    void *scales;                  /* written: onehop_scales_bytes, aligned to 4 */
    const float *global_scale;     /* for NVFP4; in device memory on a GPU */
    const onehop_experts *experts; /* optional, but not with `parts`. Read during the call */
} onehop_rmsnorm;

#define ONEHOP_RMSNORM_INIT                                                                        \
    {                                                                                              \
        sizeof(onehop_rmsnorm), 0, 0, ONEHOP_BF16, ONEHOP_F8E4M3, NULL, NULL, NULL, NULL, 0.0f,    \
            1e-6f, NULL, NULL, NULL, 0, ONEHOP_F32, ONEHOP_FORMAT_FP8_STATIC,                      \
            ONEHOP_LAYOUT_LINEAR, NULL, NULL, NULL                                                 \
    }

/* A kernel of your own. onehop::launch, in onehop/device.cuh, fills this in. */
typedef struct {
    size_t size;
    uint64_t protocol; /* of the header that the kernel was built with */
    void *function;    /* a CUfunction */
    unsigned grid[3], threads;
    size_t shared_bytes;
    size_t argument_count;        /* not counting the handle, which comes first */
    const void *const *arguments; /* copied during the call */
    const size_t *argument_bytes;
} onehop_kernel;

/* Like ncclGetUniqueId: rank 0's process calls it, and sends the printable string, which holds a
 * secret, to the other ranks by any means. An address serves one communicator. */
onehop_status onehop_make_address(char address[ONEHOP_ADDRESS_BYTES]);
/* The same for ranks that share a user and a network namespace. Any process may make it, and no
 * TCP port is opened. */
onehop_status onehop_make_local_address(char address[ONEHOP_ADDRESS_BYTES]);

/* Blocks until all ranks have joined. */
onehop_status onehop_comm_create(const onehop_config *config, onehop_comm **comm);

/* Makes a whole world of `count` GPU ranks in this process: comms[i] is rank i, on devices[i], or
 * on device i if `devices` is NULL. The config's rank, world size, address and device are not used,
 * and it may be NULL. */
onehop_status onehop_comm_create_all(const onehop_config *config, int count, const int *devices,
                                     onehop_comm **comms);

/* Waits only for this rank's enqueued calls; abort first to skip them. Needs no peer. If one of
 * them has failed and no other call has said so, it returns that error, and destroys the
 * communicator all the same. NULL is allowed. */
onehop_status onehop_comm_destroy(onehop_comm *comm);

/* Fails the communicator, which releases waits here and on the peers. It also ends a resume. */
onehop_status onehop_comm_abort(onehop_comm *comm);

/* Waits for this rank's enqueued calls, as destroy does, and lets go of all that it shares, of its
 * sockets and of its threads. It needs no peer, and works after a failure too. Like destroy, it
 * returns a call's error that no other call has told, and suspends all the same. Calls are then
 * ONEHOP_ERR_SUSPENDED, and so is the status; a replay's calls fail at once.
 *
 * A buffer that a peer's kernels can still reach is freed once all peers have suspended or left. To
 * be sure of that, call this again after they have. Once a call that goes to NCCL has been
 * captured, it is ONEHOP_ERR_UNSUPPORTED, and changes nothing. */
onehop_status onehop_comm_suspend(onehop_comm *comm);

/* Blocks until all ranks have joined at `address`, each by this call or by onehop_comm_create. NULL
 * is the address that it was created with. The error is cleared, and graphs that were captured
 * earlier stay valid. If it fails, the communicator stays suspended and may try again. Ranks of one
 * process, as from onehop_comm_create_all, each need a thread for it. */
onehop_status onehop_comm_resume(onehop_comm *comm, const char *address);

/* The communicator's first error, a kernel's included. Sets onehop_last_error. */
onehop_status onehop_comm_status(onehop_comm *comm);

/* This rank's limit on each wait from now on, in graphs that were captured earlier too: positive,
 * ONEHOP_FOREVER, or 0 for the one that it was created with. */
onehop_status onehop_comm_set_timeout(onehop_comm *comm, int64_t timeout_ms);

/* 1 if a GPU call that has been enqueued or replayed has yet to end, else 0. It does not wait. With
 * NCCL_GRAPH_MIXING_SUPPORT=0 it does not see replays. */
int onehop_comm_is_busy(onehop_comm *comm);

/* On a GPU this copies the counts from the device, which takes microseconds. If the device does not
 * answer within 3 s, they are those last read. */
onehop_status onehop_comm_info(onehop_comm *comm, onehop_info *info);

/* Unless a call goes to NCCL, reductions give the same bits on every rank, size, algorithm and back
 * end: values are widened (fp8, fp16 and bf16 to fp32), combined pairwise in rank order, and
 * rounded once, to nearest even. Pairwise: of n values, the first k are combined, then the rest,
 * then the two results, where k is the largest power of two below n.
 *
 * In place, as in NCCL: send == recv for all-reduce; send == recv + rank * count_per_rank for
 * all-gather; recv == send + rank * count_per_rank for reduce-scatter. No other overlap is allowed.
 */
onehop_status onehop_all_reduce(const void *send, void *recv, size_t count, onehop_dtype dtype,
                                onehop_op op, onehop_comm *comm, void *stream);
onehop_status onehop_all_gather(const void *send, void *recv, size_t count_per_rank,
                                onehop_dtype dtype, onehop_comm *comm, void *stream);
onehop_status onehop_reduce_scatter(const void *send, void *recv, size_t count_per_rank,
                                    onehop_dtype dtype, onehop_op op, onehop_comm *comm,
                                    void *stream);
onehop_status onehop_all_reduce_rmsnorm(const onehop_rmsnorm *rmsnorm, onehop_comm *comm,
                                        void *stream);

/* For sequence parallelism: the input has all `rows`, and the residuals, outputs and scales only
 * this rank's. Each rank gets rows / world_size neighbouring rows, and the first rows % world_size
 * ranks one more. An output that is in place starts at this rank's rows of the input. */
onehop_status onehop_reduce_scatter_rmsnorm(const onehop_rmsnorm *rmsnorm, onehop_comm *comm,
                                            void *stream);
/* The size of `scales` for `rows` rows of output, or the reason why these do not fit together. */
onehop_status onehop_scales_bytes(onehop_format format, onehop_layout layout, size_t rows,
                                  size_t hidden_size, size_t *bytes);

/* The expert sum of `rows` tokens, and its all-reduce. `hidden_size` and `dtype` are as for
 * onehop_rmsnorm. It never falls back. */
onehop_status onehop_all_reduce_experts(const void *send, void *recv, size_t rows,
                                        size_t hidden_size, onehop_dtype dtype,
                                        const onehop_experts *experts, onehop_comm *comm,
                                        void *stream);

/* `send` holds this rank's `parts` partial sums, each of `count` elements, end to end. All ranks'
 * parts are added pairwise in fp32, and the sum is rounded once, to `dtype`. So the same parts give
 * the same bits however many ranks hold them. `parts` is a power of two up to ONEHOP_MAX_PARTS, and
 * both types are ONEHOP_F32, _BF16 or _F16. The buffers may not overlap. It never falls back. */
onehop_status onehop_all_reduce_partials(const void *send, void *recv, size_t count, int parts,
                                         onehop_dtype parts_dtype, onehop_dtype dtype,
                                         onehop_comm *comm, void *stream);

/* Only the root's `send` is read. In place: send == recv. */
onehop_status onehop_broadcast(const void *send, void *recv, size_t count, onehop_dtype dtype,
                               int root, onehop_comm *comm, void *stream);
/* Part r of `send` goes to rank r, and part r of `recv` comes from it. They may not overlap. */
onehop_status onehop_all_to_all(const void *send, void *recv, size_t count_per_rank,
                                onehop_dtype dtype, onehop_comm *comm, void *stream);

/* `counts` has one count for each rank, is the same on all, and is read from host memory during the
 * call. Any may be 0. The parts lie end to end; in place, a rank's own part is where it lies among
 * them. */
onehop_status onehop_all_gather_v(const void *send, void *recv, const size_t *counts,
                                  onehop_dtype dtype, onehop_comm *comm, void *stream);
onehop_status onehop_reduce_scatter_v(const void *send, void *recv, const size_t *counts,
                                      onehop_dtype dtype, onehop_op op, onehop_comm *comm,
                                      void *stream);
/* onehop_all_gather_v of 1 to ONEHOP_MAX_TENSORS tensors in one call. Rank r gives rows[r] rows of
 * each, and a row of tensor t has row_bytes[t] bytes. */
onehop_status onehop_all_gather_many(const void *const *send, void *const *recv,
                                     const size_t *row_bytes, int tensors, const size_t *rows,
                                     onehop_comm *comm, void *stream);

/* Launches a kernel that makes collectives itself, as one call, counted as one-shot. It never falls
 * back, and is ONEHOP_ERR_UNSUPPORTED on CPUs and with ONEHOP_SHARING_NONE. */
onehop_status onehop_launch(const onehop_kernel *kernel, onehop_comm *comm, void *stream);

/* Put these around a call that you make yourself, to NCCL say, on `stream`. It then has its place
 * in the communicator's order, and is counted with the declined calls. In a group, start at once
 * and end after the group: its calls and yours then run side by side, and neither waits for the
 * other. One end answers all the starts before it, and may come from another thread. In a group,
 * a NULL `comm` stands for a call that belongs to no communicator of onehop's; the first end on the
 * group's thread, with any `comm` or NULL, then makes the streams wait for the group's own calls.
 */
onehop_status onehop_external_start(onehop_comm *comm, void *stream);
onehop_status onehop_external_end(onehop_comm *comm);

/* The path that a call would take, and why. The answer is the same on every rank, and is as cheap
 * as a call. `count` is as for the collective, or the largest of its counts; for several tensors,
 * ask about the most bytes that a rank gives. A collective that has no `op` takes any. */
onehop_status onehop_explain(onehop_comm *comm, onehop_collective collective, size_t count,
                             onehop_dtype dtype, onehop_op op, onehop_plan *plan);

/* Returns when every rank's host has called it; it does not wait for streams. In a group, it waits
 * at the group's end. */
onehop_status onehop_barrier(onehop_comm *comm);

/* Put these around one thread's calls for many ranks: without them, a call that goes to NCCL can
 * block the host until the other ranks have made it. GPU calls are checked at once and enqueued at
 * the outermost end, taking the ranks in turn, and the communicators in an order that all ranks
 * share. If one is refused, none moves any data, and the end returns that error. One that is
 * declined is only left out. CPU calls run at once. */
onehop_status onehop_group_start(void);
onehop_status onehop_group_end(void);
/* Ends the group, at any depth, as if its calls had not been made. */
onehop_status onehop_group_cancel(void);

/* This thread's last failure, as a sentence; "" if it has had none. */
const char *onehop_last_error(void);
const char *onehop_status_string(onehop_status status);
/* The library's ONEHOP_VERSION. */
int onehop_version(void);

#ifdef __cplusplus
}
#endif

#endif
