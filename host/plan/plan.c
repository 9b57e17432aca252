#include "plan/plan.h"

#include <sys/param.h>

#include "base/error.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* Offsets into a buffer are 32 bits wide, and dividing by shard_factor is exact up to this. */
#define LARGEST_BUFFER_BYTES (1024 * MIB)

/* A lane's share of a small message. Fewer would spread it over more SMs, but the 16-byte header
 * would pass 1% of the data. Above 8 ranks an SM's time on all the peers' copies matters more. */
#define SMALL_LANE_VECTORS(world_size) ((world_size) > OH_BATCH ? 64 : 128)

/* Both halves of a slot are whole lines. */
#define SLOT_STEP_VECTORS (2 * OH_LINE_VECTORS)

size_t oh_plan_buffer_bytes(int world_size, size_t limit)
{
    return limit ? MIN(limit, LARGEST_BUFFER_BYTES) : MAX(32 * MIB, world_size * 4 * MIB);
}

onehop_status oh_plan_geometry(int world_size, size_t buffer_bytes, uint32_t max_lanes,
                               oh_geometry *geometry)
{
    /* One line for every sender, in both stages, with a side word for each vector. */
    size_t line_cost = 2 * (size_t)world_size * (OH_LINE_BYTES + OH_LINE_BYTES / 4);
    size_t least = line_cost * (1 + SLOT_STEP_VECTORS / OH_LINE_VECTORS);
    if (buffer_bytes < least)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "max_buffer_bytes is %zu, and %d ranks need at least %zu", buffer_bytes,
                       world_size, least);

    /* A tight buffer gives up lanes before its slots get too small for a small message's share. */
    size_t lines = buffer_bytes / line_cost;
    size_t lanes = lines / (1 + SMALL_LANE_VECTORS(world_size) / OH_LINE_VECTORS);
    lanes = MAX(1, MIN(lanes, MIN(max_lanes, OH_MAX_LANES)));
    size_t slot_vectors =
        (lines / lanes - 1) * OH_LINE_VECTORS / SLOT_STEP_VECTORS * SLOT_STEP_VECTORS;
    size_t stage_bytes = (slot_vectors + OH_LINE_VECTORS) * OH_VECTOR_BYTES * world_size;

    *geometry =
        (oh_geometry){world_size, lanes, slot_vectors, stage_bytes, 2 * lanes * stage_bytes};
    return ONEHOP_OK;
}

oh_choices oh_plan_choose(const oh_machine *machine)
{
    const uint32_t ranks = machine->world_size;
    const bool is_pcie = machine->link == OH_LINK_PCIE || machine->link == OH_LINK_UNKNOWN;

    return (oh_choices){
        .lanes = OH_MAX_LANES,
        .threads = OH_MAX_DATA_THREADS,
        .lane_vectors = SMALL_LANE_VECTORS(ranks),
        .lag = 2,
        .teams = true,
        /* The echo then takes a fifth of a crossing at 360 GB/s. Among more ranks it is a small
         * part of what a rank receives, and unicast takes many stores. */
        .echo_bytes = ranks > OH_BATCH ? SIZE_MAX : 64 * KIB,
        /* FlashInfer's kernels for PCIe start to take turns here, in a few blocks. */
        .paced_bytes = is_pcie && ranks > 2 && ranks <= OH_BATCH ? 32 * KIB : SIZE_MAX,
        .paced_lanes = 8,
        .halves = true,
        /* The writes that it saves then take about as long as its two more fences. */
        .published_bytes = machine->link == OH_LINK_HOST && ranks > 1 && ranks <= OH_BATCH
                               ? 32 * KIB / (ranks - 1)
                               : SIZE_MAX,
    };
}

/* By the reducers of include/onehop/detail/reduce.cuh, for more than a batch of ranks. */
static void plan_stacks(uint32_t world_size, const oh_shape *shape, oh_plan *plan)
{
    const uint32_t last_batch = (world_size - 1) / OH_BATCH;
    const uint32_t levels = MIN(OH_STACK_LEVELS, 32 - __builtin_clz(last_batch));
    const uint32_t slices = howmany(sizeof(float), oh_dtype_bytes(oh_wire_dtype(shape)));

    plan->sum_stack = slices == 2 ? 2 * (levels - 1) : 0;
    plan->general_stack = slices * levels;
}

static oh_method method_for(const oh_choices *choices, const oh_shape *shape, bool two_shot)
{
    const size_t bytes = oh_shape_bytes(shape);

    if (__builtin_expect(bytes < MIN(choices->paced_bytes, choices->published_bytes), 1) ||
        oh_is_fused(shape) || oh_is_general(shape))
        return OH_METHOD_AT_ONCE;
    if (bytes >= choices->published_bytes)
        return shape->collective == OH_ALL_REDUCE || shape->collective == OH_ALL_GATHER
                   ? OH_METHOD_PUBLISHED
                   : OH_METHOD_AT_ONCE;
    return two_shot || shape->collective == OH_ALL_GATHER ||
                   shape->collective == OH_REDUCE_SCATTER || shape->collective == OH_ALL_TO_ALL
               ? OH_METHOD_PACED
               : OH_METHOD_AT_ONCE;
}

/* The threads that it takes to poll every batch of ranks at once. */
static uint32_t team_for(uint32_t world_size)
{
    return 1u << (32 - __builtin_clz((world_size - 1) / OH_BATCH));
}

/* A thread takes a vector at a time. The lanes' shares are multiples of `step`, so that every
 * rank's shard has whole lines, and with few ranks whole warps. */
static void plan_grid(const oh_plan_facts *facts, const oh_shape *shape, oh_plan *plan)
{
    const oh_choices *choices = &facts->choices;
    const uint32_t world_size = facts->geometry.world_size;
    const uint64_t vectors = howmany(oh_shape_bytes(shape), OH_VECTOR_BYTES);
    const bool is_paced = plan->method == OH_METHOD_PACED;
    const uint32_t shards = plan->two_shot ? plan->group : 1;
    const uint32_t step =
        shards * (plan->is_few || shards == 1 ? OH_WARP_THREADS : OH_LINE_VECTORS);
    const uint32_t most =
        MIN(facts->geometry.lanes, is_paced ? choices->paced_lanes : choices->lanes);
    uint32_t threads = choices->threads, team = 1, share = choices->lane_vectors;

    if (__builtin_expect(world_size > OH_BATCH, 0)) {
        if (choices->teams && shape->collective == OH_ALL_REDUCE && !oh_is_general(shape) &&
            !oh_is_fused(shape)) {
            team = team_for(world_size);
            share = MIN(share, threads / team * shards);
        }
        if (threads * plan->general_stack > OH_SHARED_VECTORS)
            threads = OH_SHARED_VECTORS / plan->general_stack / OH_WARP_THREADS * OH_WARP_THREADS;
    }
    if (vectors > (uint64_t)share * most)
        plan->lane_vectors = roundup(howmany(vectors, most), step);
    else
        plan->lane_vectors = roundup(MAX(MIN(share, (uint32_t)vectors), 1), step);
    plan->lanes = MAX(howmany(vectors, plan->lane_vectors), 1);

    /* A team keeps most of a block idle, which pays only while one pass of the block is enough. */
    uint64_t wanted = plan->lane_vectors;
    plan->team = team > 1 && wanted / shards * team <= threads ? team : 1;
    if (plan->team > 1)
        wanted = MAX(wanted, wanted / shards * team);
    plan->data_threads = roundup(MIN(wanted, threads), OH_WARP_THREADS);
    plan->small = plan->lane_vectors == plan->data_threads &&
                  MIN(plan->lane_vectors, vectors) <= plan->round_vectors;
}

void oh_plan_rounds(const oh_plan_facts *facts, const oh_shape *shape, oh_plan *plan)
{
    const oh_geometry *geometry = &facts->geometry;
    const oh_choices *choices = &facts->choices;
    const uint32_t ranks = geometry->world_size;
    const bool two_shot = oh_takes_two_shots(facts->two_shot_bytes, shape);

    *plan = (oh_plan){
        .two_shot = two_shot,
        .method = method_for(choices, shape, two_shot),
        .is_few = ranks == 2 || ranks == 4 || ranks == 8,
        .group = ranks,
        .round_vectors = geometry->slot_vectors,
        .options = choices->options,
    };
    /* Where ranks send unequal amounts, the largest sender's link is the limit instead. */
    if (oh_shape_bytes(shape) > choices->echo_bytes &&
        (shape->collective == OH_ALL_REDUCE || shape->collective == OH_ALL_GATHER) &&
        oh_shape_bytes(shape) / (two_shot ? ranks : 1) > choices->echo_bytes)
        plan->options |= OH_UNICAST;
    if (two_shot) {
        if (plan->method == OH_METHOD_PACED && ranks == 8 && choices->halves)
            plan->group = 4;
        plan->shard_factor = howmany(UINT32_C(1) << 31, plan->group);
        if (plan->method != OH_METHOD_PUBLISHED)
            plan->round_vectors = geometry->slot_vectors / 2 * plan->group;
    }
    if (ranks > OH_BATCH && oh_reduces(shape->collective))
        plan_stacks(ranks, shape, plan);
}

void oh_plan_call(const oh_plan_facts *facts, const oh_shape *shape, oh_plan *plan)
{
    oh_plan_rounds(facts, shape, plan);
    plan_grid(facts, shape, plan);
}
