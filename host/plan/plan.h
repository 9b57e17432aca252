/* From what the ranks agreed at creation, and a call's shape, to an algorithm and a grid. Pure, so
 * every rank comes to the same plan. */
#ifndef OH_PLAN_H
#define OH_PLAN_H

#include "onehop/detail/arguments.h"
#include "plan/limits.h"

#define OH_SHARED_VECTORS (OH_SHARED_BYTES / OH_VECTOR_BYTES)

/* How a buffer is cut up. Fixed at creation. */
typedef struct {
    uint32_t world_size;
    uint32_t lanes;
    uint32_t slot_vectors; /* what one sender can put in one stage of a lane */
    uint32_t stage_bytes, side_offset;
} oh_geometry;

/* What only a stopwatch can settle. gpu-check's sweep times other values of each. */
typedef struct {
    uint32_t lanes;        /* the most that a call takes */
    uint32_t threads;      /* the most data threads of a lane: 256 or 512 */
    uint32_t lane_vectors; /* a lane's share, until the lanes run out */
    uint32_t lag;          /* how many of a thread's vectors its pushes are ahead of its polls */
    uint32_t options;      /* as in oh_arguments */
    uint32_t paced_lanes;
    uint32_t teams;  /* whether several threads may poll for one vector */
    uint32_t halves; /* whether 8 paced ranks add in two groups */
    /* Multicast sends a rank's data back to it too. Above this many bytes of that, unicast. */
    size_t echo_bytes;
    size_t paced_bytes, published_bytes; /* the least calls that take those methods */
} oh_choices;

typedef struct {
    oh_geometry geometry;
    oh_choices choices;
    size_t two_shot_bytes; /* an all-reduce of more than this takes two shots */
} oh_plan_facts;

/* How the data travels. kernels/gpu/pcie.cuh has the last two. */
typedef enum { OH_METHOD_AT_ONCE, OH_METHOD_PACED, OH_METHOD_PUBLISHED } oh_method;

typedef struct {
    oh_method method;
    bool two_shot;
    bool is_few; /* 2, 4 or 8 ranks */
    bool small;  /* one round of at most one vector per thread */
    uint32_t lanes, data_threads;
    uint32_t round_vectors, shard_factor, group, team, options; /* as in oh_arguments */
    uint64_t lane_vectors;
    /* Each data thread's stack in shared memory, in vectors, for the two reducers. */
    uint32_t sum_stack, general_stack;
} oh_plan;

/* The size of each rank's buffer: `limit`, or the default if that is 0. */
size_t oh_plan_buffer_bytes(int world_size, size_t limit);

/* Fails if `buffer_bytes` is too few for one lane. `max_lanes` is at least 1. */
onehop_status oh_plan_geometry(int world_size, size_t buffer_bytes, uint32_t max_lanes,
                               oh_geometry *geometry);

oh_choices oh_plan_choose(const oh_machine *machine);

/* All but the grid. */
void oh_plan_rounds(const oh_plan_facts *facts, const oh_shape *shape, oh_plan *plan);
/* For a call that is not fused. */
void oh_plan_call(const oh_plan_facts *facts, const oh_shape *shape, oh_plan *plan);

#endif
