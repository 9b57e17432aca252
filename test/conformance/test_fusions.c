/* Quantised outputs, the expert sum and the reduce-scatter with RMSNorm, in every combination. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "test/conformance/suite.h"

typedef enum { FROM_PLAIN, FROM_PARTS, FROM_EXPERTS, SOURCES } source;

static const onehop_dtype float_types[] = {ONEHOP_BF16, ONEHOP_F16, ONEHOP_F32};

/* `turn` picks the types and the optional fields. The hidden size is rounded up for the format. */
static call fused_call(int turn, source from, onehop_format format, size_t rows, size_t hidden_size)
{
    static const float given_scales[] = {1, 448, 0.37F, 3000};
    const uint64_t bits = scramble(options.world.seed << 32 | (unsigned)turn);
    call one = {RMSNORM, rows, float_types[bits % 3],
                .norm = {roundup(hidden_size, format_multiple(format)), .fp8_dtype = ONEHOP_F8E4M3,
                         .fp8_scale = given_scales[bits >> 8 & 3], .epsilon = 1e-6F,
                         .residual_out = bits >> 10 & 1 ? OVER_RESIDUAL : APART, .format = format,
                         .layout = (bits >> 48) % LAYOUT_COUNT,
                         .weights = bits >> 11 & 1 ? VALUES_SPREAD : VALUES_ORDINARY}};

    while (!format_takes(format, one.norm.layout))
        one.norm.layout = (one.norm.layout + 1) % LAYOUT_COUNT;
    if (from == FROM_PARTS) {
        one.parts = 1 << (bits >> 12 & 1);
        one.parts_dtype = float_types[(bits >> 16) % 3];
    } else if (from == FROM_EXPERTS) {
        one.experts = (expert_form){2, 2 * rows + 3, float_types[(bits >> 16) % 3],
                                    bits >> 12 & 1 ? 2.3F : 0, bits >> 13 & 1};
    }
    return one;
}

static call experts_alone(int turn, size_t rows, size_t hidden_size)
{
    call one = fused_call(turn, FROM_EXPERTS, ONEHOP_FORMAT_FP8_STATIC, rows, hidden_size);

    one.norm = (norm_form){hidden_size, .is_absent = true};
    return one;
}

/* The rows and the groups are no multiple of any layout's. */
static void every_format_layout_and_source_is_right(rank *self)
{
    call_queue queue = {self};
    int turn = 0;

    for (onehop_format format = 0; format < FORMAT_COUNT; format++) {
        for (onehop_layout layout = 0; layout < LAYOUT_COUNT; layout++) {
            for (int i = 0; format_takes(format, layout) && i < (int)by_effort(3, 6, 18); i++) {
                call one = fused_call(turn++, i % SOURCES, format, 3, 5 * format_multiple(format));
                one.norm.hidden_size *= format_multiple(format) == 1 ? 27 : 1;
                one.norm.layout = layout;
                one.norm.scatters = (i + layout) % 2;
                one.misalign = turn % 4 ? 0 : turn;
                queue_add(&queue, one);
            }
        }
    }
    queue_run(&queue);
}

static void every_format_is_right_at_the_models_hidden_sizes(rank *self)
{
    static const size_t sizes[] = {2880, 7168, ONEHOP_MAX_HIDDEN_SIZE, 4096, 5120, 8192,
                                   4097, 16367};
    call_queue queue = {self};
    int turn = 0;

    for (onehop_format format = 1; format < FORMAT_COUNT; format++) {
        for (size_t i = 0; i < by_effort(1, LENGTH(sizes), LENGTH(sizes)); i++, turn++) {
            const size_t size = sizes[(i + format + options.world.seed) % LENGTH(sizes)];
            call one = fused_call(turn, turn % SOURCES, format, by_effort(1, 2, 9), size);
            one.norm.scatters = turn % 4 == 3;
            queue_add(&queue, one);
        }
    }
    queue_run(&queue);
}

static void every_format_is_right_for_any_number_of_groups(rank *self)
{
    call_queue queue = {self};
    int turn = 0;

    for (onehop_format format = 1; format < FORMAT_COUNT; format++)
        for (size_t groups = 1; groups <= by_effort(4, 35, 128); groups++)
            queue_add(&queue,
                      fused_call(turn++, FROM_PLAIN, format, 2, groups * format_multiple(format)));
    queue_run(&queue);
}

static void every_layout_is_right_for_rows_that_fill_its_tiles_or_spill(rank *self)
{
    static const size_t rows[] = {0, 1, 8, 129, 33, 128, 4, 260};
    call_queue queue = {self};
    int turn = 0;

    for (onehop_layout layout = 0; layout < LAYOUT_COUNT; layout++) {
        for (size_t i = 0; i < by_effort(4, LENGTH(rows), LENGTH(rows)); i++, turn++) {
            const bool has_bytes = format_takes(ONEHOP_FORMAT_NVFP4, layout);
            const size_t size = !has_bytes ? 128 + 128 * (rows[i] < 99) : i % 2 ? 80 : 64;
            call one = fused_call(turn, FROM_PLAIN,
                                  has_bytes ? ONEHOP_FORMAT_NVFP4 : ONEHOP_FORMAT_FP8_GROUP,
                                  rows[i], size);
            one.norm.layout = layout;
            queue_add(&queue, one);
        }
    }
    queue_run(&queue);
}

static void rows_and_groups_of_zeros_infinities_and_nans_are_as_stated(rank *self)
{
    static const value_kind kinds[] = {VALUES_ZEROS, VALUES_RARE_INFINITY, VALUES_RARE_NAN};
    call_queue queue = {self};
    int turn = 0;

    for (onehop_format format = 0; format < FORMAT_COUNT; format++) {
        for (int i = 0; i < (int)by_effort(6, 18, 18); i++) {
            call one = fused_call(turn++, FROM_PLAIN, format, 2, 256);
            one.dtype = float_types[(i / 6 + i + format) % 3];
            one.norm.weights = VALUES_ORDINARY;
            *(i % 2 ? &one.norm.weights : &one.values) = kinds[i / 2 % 3];
            one.norm.no_residual_in = true;
            one.norm.residual_out = APART;
            queue_add(&queue, one);
        }
    }
    queue_run(&queue);
}

static void the_expert_sum_is_exact_in_every_form(rank *self)
{
    static const size_t sizes[] = {64, 1, 77, 520, 2880, 7168, 16383, ONEHOP_MAX_HIDDEN_SIZE};
    static const int top_ks[] = {1, 8, 3, ONEHOP_MAX_TOP_K, 9};
    call_queue queue = {self};

    for (int turn = 0; turn < (int)by_effort(12, 32, 120); turn++) {
        const size_t size = sizes[turn < 8 ? turn % by_effort(5, 8, 8) : turn % by_effort(4, 4, 8)];
        call one = experts_alone(turn, size > 1000 ? 1 : turn % 7, size);
        one.experts.top_k = size > 500 ? MIN(top_ks[turn % 5], 8) : top_ks[turn % 5];
        one.experts.weights_dtype = turn % 4 == 3 ? 0 : one.experts.weights_dtype;
        one.experts.rows = turn % 6 == 5 ? 1 : one.experts.rows; /* rank 1 then has none */
        one.values = turn % 3 == 2 ? VALUES_SPECIAL : VALUES_ORDINARY;
        one.misalign = turn % 3 == 1 ? turn : 0;
        queue_add(&queue, one);
    }
    queue_run(&queue);
}

static void an_index_out_of_range_spoils_its_token_and_no_other(rank *self)
{
    call_queue queue = {self};

    for (int turn = 0; turn < FORMAT_COUNT + 2; turn++) {
        call one = turn < FORMAT_COUNT ? fused_call(turn, FROM_EXPERTS, turn, 8, 40)
                                       : experts_alone(turn, 8, 40 + turn % 2);
        one.experts.has_wild_indices = true;
        one.norm.scatters = turn == 1 || turn == 4;
        queue_add(&queue, one);
    }
    queue_run(&queue);
}

static void any_number_of_rows_is_scattered_in_place_or_apart(rank *self)
{
    const size_t ranks = self->world_size;
    const size_t rows[] = {0, 1, ranks - 1, ranks, ranks + 1, 3 * ranks - 1, 65 * ranks + 1};
    call_queue queue = {self};

    for (int turn = 0; turn < (int)by_effort(2, 4, 8) * LENGTH(rows); turn++) {
        call one = fused_call(turn, turn % SOURCES, turn % 2 ? turn / 2 % FORMAT_COUNT : 0,
                              rows[turn % LENGTH(rows)], turn % 4 ? 24 : 5);
        one.norm.scatters = true;
        one.norm.fp8_dtype = turn % 4 == 2 ? 0 : one.norm.fp8_dtype;
        if (turn % SOURCES == FROM_PLAIN)
            *(turn % 2 ? &one.norm.output : &one.norm.residual_out) = OVER_INPUT;
        queue_add(&queue, one);
    }
    queue_run(&queue);
}

static void every_source_and_sink_may_take_several_rounds(rank *self)
{
    const size_t rows = MIN(bytes_for_rounds(self, 2), by_effort(1, 2, 8) * 160 * KIB) / 4096 + 1;

    for (int turn = 0; turn < 2 * SOURCES + 1; turn++) {
        const onehop_format format = (turn + options.world.seed) % FORMAT_COUNT;
        call one = turn < 2 * SOURCES ? fused_call(turn, turn % SOURCES, format, rows, 2032 - turn)
                                      : experts_alone(turn, rows, 2047);
        one.experts.top_k = MIN(one.experts.top_k, 1);
        one.norm.scatters = turn % 2;
        one.count += one.norm.scatters ? rows : 0;
        calls_run(self, &one, 1);
    }
}

/* Only one rank's buffers are misaligned, so on a GPU it alone takes the general kernel. A long row
 * is shared by lanes, and ends within a warp. */
static void ranks_that_take_different_kernels_agree(rank *self)
{
    static const char *const algorithms[] = {"one-shot", "two-shot"};
    enum { EXPERTS_ALONE = SOURCES, PARTS_ALONE, SCATTERED, FORMS };
    int turn = 0;

    for (int algorithm = 0; algorithm < LENGTH(algorithms); algorithm++) {
        call_queue queue = {self};

        connect_with(self, "ONEHOP_ALGORITHM", algorithms[algorithm]);
        for (int i = 0; i < (int)by_effort(2, 2, 6) * FORMS; i++, turn++) {
            const int form = i % FORMS;
            const size_t rows = 1 + turn % 2, size = i / FORMS % 2 ? 1160 : 72;
            call one = form == PARTS_ALONE ? (call){PARTIALS, size == 72 ? size : 8200}
                       : form == EXPERTS_ALONE
                           ? experts_alone(turn, rows, size)
                           : fused_call(turn, form % SCATTERED, turn % FORMAT_COUNT, rows, size);

            if (form == PARTS_ALONE || form == FROM_PARTS) {
                one.parts = 1 << turn / FORMS % 3;
                one.parts_dtype = float_types[(turn / FORMS + form) % 3];
            }
            one.dtype = float_types[(turn + turn / FORMS + algorithm) % 2];
            one.norm.scatters = form == SCATTERED;
            one.values = form == PARTS_ALONE ? VALUES_SPECIAL : VALUES_ORDINARY;
            one.misalign = self->number == turn % self->world_size ? 1 + turn : 0;
            queue_add(&queue, one);
        }
        queue_run(&queue);
    }
}

/* What a call wrote for one of its rows: the codes, and then the scales in order. */
typedef struct {
    unsigned char bytes[ONEHOP_MAX_HIDDEN_SIZE + 1024];
} quantised_row;

/* Runs the call. Gives whether this rank has the row, which is counted in the whole sum. */
static bool run_for_row(rank *self, call one, size_t row, quantised_row *result)
{
    const norm_form *form = &one.norm;
    const size_t rows = call_count_of(self, &one, self->number);
    const size_t groups = format_groups(form->format, form->hidden_size);
    const onehop_dtype dtype = scale_dtype(form->format, form->layout);

    calls_place(self, &one, 1);
    call_fill(self, &one);
    calls_submit(self, &one, 1);
    calls_check(self, &one, 1);
    for (int lower = 0; form->scatters && lower < self->number; lower++)
        row -= call_count_of(self, &one, lower);
    if (row >= rows)
        return false;

    const size_t code_bytes = one.buffers[OUTPUT_FP8].bytes / rows;
    char *codes = call_read(self, &one, OUTPUT_FP8);
    char *scales = call_read(self, &one, SCALES);
    *result = (quantised_row){0};
    memcpy(result->bytes, codes + row * code_bytes, code_bytes);
    for (size_t group = 0; group < groups; group++)
        number_store(
            dtype, result->bytes + code_bytes, group,
            number_load(dtype, scales, scale_index(form->layout, rows, groups, row, group)));
    free(codes);
    free(scales);
    return true;
}

/* In fp32 a scale shows every change in the order of a sum. */
static void a_row_is_quantised_alike_alone_in_a_batch_scattered_and_with_no_output(rank *self)
{
    for (int turn = 0; turn < (int)by_effort(5, 15, 30); turn++) {
        call batch = fused_call(turn, turn % SOURCES, 1 + turn % 5, turn < 5 ? 5 : 67,
                                turn == 1 ? 2048 : 250);
        quantised_row expected, found;

        batch.dtype = turn % 5 < 2 ? ONEHOP_F32 : batch.dtype;
        batch.seed = rank_next_seed(self);
        const size_t last = batch.count - 1;
        call others[] = {batch, batch, batch};
        others[0].count = 1;
        others[0].first = last * batch.norm.hidden_size;
        others[0].misalign = turn % 2;
        others[1].norm.scatters = true;
        others[2].norm.output = ABSENT;

        CHECK(self, run_for_row(self, batch, last, &expected));
        for (int i = 0; i < LENGTH(others); i++)
            if (run_for_row(self, others[i], i ? last : 0, &found) &&
                memcmp(&expected, &found, sizeof found) != 0)
                rank_fail(self, "%s: the last row differs from that of a batch of %zu",
                          call_describe(&others[i]), batch.count);
    }
}

static void fill_with_any_fusions(call *calls, int count)
{
    for (int turn = 0; turn < count; turn++) {
        const uint64_t variant = options.world.seed << 32 | (unsigned)turn;
        const call one = {RMSNORM, 1 + turn % 4, float_types[turn % 3], .norm = {40 + turn}};
        calls[turn] = call_fused_anyhow(call_varied(one, variant), variant);
    }
}

static void a_group_keeps_its_own_copy_of_each_fusion(rank *self)
{
    call calls[16];

    fill_with_any_fusions(calls, LENGTH(calls));
    calls_place(self, calls, LENGTH(calls));
    calls_fill(self, calls, LENGTH(calls));
    CHECK_OK(self, onehop_group_start());
    calls_submit(self, calls, LENGTH(calls));
    CHECK_OK(self, onehop_group_end());
    calls_check(self, calls, LENGTH(calls));
}

static void a_graph_of_fusions_replays_with_new_routes(rank *self)
{
    call calls[12];

    fill_with_any_fusions(calls, LENGTH(calls));
    calls_place(self, calls, LENGTH(calls));
    graph captured = calls_capture(self, calls, LENGTH(calls));
    for (int replay = 0; replay < 2; replay++) {
        calls_fill(self, calls, LENGTH(calls));
        graph_launch(self, &captured);
        calls_check(self, calls, LENGTH(calls));
    }
    graph_destroy(self, &captured);
}

const suite_test fusions_tests[] = {
    TEST(every_format_layout_and_source_is_right, 0),
    TEST(every_format_is_right_at_the_models_hidden_sizes, 0),
    TEST(every_format_is_right_for_any_number_of_groups, 0),
    TEST(every_layout_is_right_for_rows_that_fill_its_tiles_or_spill, 0),
    TEST(rows_and_groups_of_zeros_infinities_and_nans_are_as_stated, 0),
    TEST(the_expert_sum_is_exact_in_every_form, 0),
    TEST(an_index_out_of_range_spoils_its_token_and_no_other, 0),
    TEST(any_number_of_rows_is_scattered_in_place_or_apart, 0),
    TEST(every_source_and_sink_may_take_several_rounds, 0),
    TEST(ranks_that_take_different_kernels_agree, OWN_COMMUNICATOR),
    TEST(a_row_is_quantised_alike_alone_in_a_batch_scattered_and_with_no_output, 0),
    TEST(a_group_keeps_its_own_copy_of_each_fusion, NEEDS_OWN_CREATE),
    TEST(a_graph_of_fusions_replays_with_new_routes, NEEDS_GPU),
    {0},
};
