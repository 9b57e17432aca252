#include "plan/fusion.h"

#include <sys/param.h>

/* The most data threads in a block of a cluster.
 *
 * The lanes count on half of the SMs. But a cluster must lie in one GPC, so each GPC may leave room
 * for `blocks` - 1 blocks unused. A GPC has 8 SMs or more, so there is room all the same if an SM
 * holds 1 + (blocks - 1) / 4 blocks. */
static uint32_t most_threads(uint32_t blocks, uint32_t sm_threads)
{
    const uint32_t warps = sm_threads / OH_WARP_THREADS / (1 + howmany(blocks - 1, 4));

    return MIN(OH_MAX_DATA_THREADS, (warps - 1) * OH_WARP_THREADS);
}

/* Partial sums alone have no rows, so they are cut into some of nearly one length. */
static void find_rows(const oh_shape *shape, oh_rows_arguments *rows)
{
    rows->hidden_size = shape->hidden_size | shape->expert_row;
    rows->rows = shape->count;
    if (!rows->hidden_size) {
        rows->rows = howmany(shape->count, ONEHOP_MAX_HIDDEN_SIZE / 2);
        rows->hidden_size = roundup(rows->rows ? howmany(shape->count, rows->rows) : 1, 8);
    } else if (!shape->hidden_size) {
        rows->rows /= shape->expert_row;
    }
    rows->row_bytes = rows->hidden_size * oh_dtype_bytes(shape->dtype);
}

/* One SM is slow over all the peers' copies of a row, so while there are lanes to spare, several
 * share each. Their parts are whole warps. Otherwise a lane has whole rows. */
static void share_rows(const oh_plan_facts *facts, const oh_shape *shape, uint32_t widening,
                       oh_fused_plan *plan)
{
    oh_rows_arguments *rows = &plan->rows;
    const uint32_t vectors = howmany(rows->row_bytes, OH_VECTOR_BYTES);
    const uint32_t least_share = MAX(facts->choices.lane_vectors / widening, 1);
    const uint32_t most = MIN(facts->geometry.lanes, facts->choices.lanes);

    if (rows->rows == 0 || rows->rows > most) {
        rows->span = vectors;
        rows->row_lanes = 1;
        rows->lane_rows = howmany(rows->rows, most);
        plan->call.lanes = rows->rows ? howmany(rows->rows, rows->lane_rows) : 1;
        return;
    }
    uint32_t lanes = MIN(most / (uint32_t)rows->rows, howmany(vectors, least_share));
    if (shape->hidden_size) {
        lanes = MIN(lanes, OH_MAX_ROW_LANES);
        /* The inbox has no room for padding after the longest rows. */
        while (roundup(howmany(vectors, OH_WARP_THREADS), lanes) > OH_INBOX_GROUPS)
            lanes--;
    }
    rows->span = roundup(howmany(vectors, lanes), OH_WARP_THREADS);
    rows->row_lanes = howmany(vectors, rows->span);
    rows->lane_rows = 1;
    plan->call.lanes = rows->rows * rows->row_lanes;
}

/* The terms of 16-bit rows of partial sums are twice their size, and need room of their own. */
static void plan_passes(const oh_shape *shape, uint32_t widening, oh_fused_plan *plan)
{
    oh_rows_arguments *rows = &plan->rows;
    const uint32_t room = OH_SHARED_VECTORS - plan->call.sum_stack * OH_MAX_DATA_THREADS;

    rows->pass_rows = 1;
    if (rows->lane_rows > 1) {
        const uint32_t places = roundup(howmany(rows->span, OH_WARP_THREADS), 4);
        uint32_t most = MAX(1, room / (2 * widening - 1) / rows->span);
        if (shape->hidden_size)
            most = MIN(most, OH_INBOX_GROUPS / places);
        rows->pass_rows = MIN(rows->lane_rows, most);
    }
    plan->stack_start = rows->terms_start = rows->pass_rows * rows->span;
    if (widening > 1) {
        plan->call.round_vectors =
            MIN(plan->call.round_vectors, MIN(2 * rows->terms_start, room - rows->terms_start));
        plan->stack_start += plan->call.round_vectors;
    }
}

void oh_plan_fused_call(const oh_plan_facts *facts, const oh_shape *shape, oh_fused_plan *plan)
{
    const uint32_t widening = shape->parts && shape->dtype != ONEHOP_F32 ? 2 : 1;
    oh_rows_arguments *rows = &plan->rows;

    *plan = (oh_fused_plan){0};
    oh_plan_rounds(facts, shape, &plan->call);
    find_rows(shape, rows);
    share_rows(facts, shape, widening, plan);
    plan_passes(shape, widening, plan);
    rows->is_few = plan->call.is_few;
    rows->lanes_factor = howmany(UINT32_C(1) << 31, rows->row_lanes);
    rows->span_factor = howmany(UINT32_C(1) << 31, rows->span);

    const uint32_t cluster = shape->hidden_size ? rows->row_lanes : 1;
    const uint32_t most = most_threads(cluster, OH_FUSED_THREADS);
    const uint32_t warps = howmany(rows->terms_start * widening, OH_WARP_THREADS);
    const uint32_t turns = howmany(warps * OH_WARP_THREADS, most);

    plan->call.data_threads = howmany(warps, turns) * OH_WARP_THREADS;
    const uint32_t vectors = rows->span * widening;
    if (rows->lane_rows == 1 && vectors <= plan->call.round_vectors)
        plan->small = vectors <= most                                     ? OH_ANY_SMALL
                      : vectors <= most_threads(cluster, OH_LEAN_THREADS) ? OH_LEAN_ONLY
                                                                          : OH_GENERAL_ONLY;
}
