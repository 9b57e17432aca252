/* The benchmark's statistics, and its choices of switch points and of NCCL's best setting, on
 * made-up timings. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "bench/report/report.h"
#include "bench/run/tune.h"

#define KIB ((size_t)1 << 10)
#define FIT (48 * KIB)

static bench_summary steady(double us)
{
    return (bench_summary){.lower_quartile = us, .median = us, .upper_quartile = us};
}

/* A letter for each size, doubling from 1 KiB. Two-shot takes 100 us, and so does NCCL with the
 * hand-over. One-shot wins at 'w', loses at 'l', wins by 2% at '=', and at '?' wins in the median
 * but not in a quarter of its samples. */
static oh_limits choose(const char *story, size_t fit)
{
    bench_curve curves[OH_LIMITS] = {0};
    int count = (int)strlen(story);

    curves[0].count = count;
    for (int i = 0; i < count; i++) {
        bench_summary ours = steady(story[i] == 'l' ? 150 : story[i] == '=' ? 98 : 50);
        if (story[i] == '?')
            ours.upper_quartile = 120;
        /* Largest first, since users may give sizes in any order. */
        curves[0].points[count - 1 - i] = (bench_point){KIB << i, ours, steady(100), steady(98)};
    }
    curves[1] = curves[2] = curves[0];
    return bench_choose_limits(curves, fit);
}

static void calls_are_ours_up_to_the_last_sure_win(void **state)
{
    static const struct {
        const char *story;
        size_t largest; /* that stays ours */
    } cases[] = {
        {"wwwlll", 4 * KIB}, {"wwww", 8 * KIB},    {"wwlwwll", 16 * KIB}, {"lwwl", 4 * KIB},
        {"wllwwww", KIB},    {"wwlwlwl", 2 * KIB}, {"wwlw", 2 * KIB},     {"ww==l", 2 * KIB},
        {"w??l", KIB},       {"w", KIB},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        for (int plain = 0; plain < OH_LIMITS; plain++)
            assert_int_equal(choose(cases[i].story, FIT).fallback_bytes[plain],
                             cases[i].largest + 1);
    assert_int_equal(choose("llll", FIT).fallback_bytes[OH_LIMIT_GATHER], 0);
    assert_int_equal(choose("lllwl", FIT).fallback_bytes[OH_LIMIT_GATHER], 0);
}

static void the_fit_decides_on_two_shots_only_beyond_the_sizes_measured(void **state)
{
    (void)state;
    assert_int_equal(choose("ww=?ll", FIT).one_shot_bytes, 8 * KIB);
    assert_int_equal(choose("wlwwll", FIT).one_shot_bytes, 8 * KIB);
    assert_int_equal(choose("www", FIT).one_shot_bytes, FIT);
    assert_int_equal(choose("www", SIZE_MAX).one_shot_bytes, SIZE_MAX);
    assert_int_equal(choose("wwwwwwww", FIT).one_shot_bytes, 128 * KIB);
    assert_int_equal(choose("lll", FIT).one_shot_bytes, KIB - 1);
}

/* With k in KiB: one shot takes 3 + k/8 and two 6 + k/32, which meet at 32. NCCL takes 10 + k/64,
 * and 2 more when handed a call: level with one shot at 82, and with two at 384. */
static void straight_lines_switch_where_they_cross(void **state)
{
    bench_curve curves[OH_LIMITS] = {{.count = 12}};

    (void)state;
    for (int i = 0; i < curves[0].count; i++) {
        double k = 1 << i;
        curves[0].points[i] =
            (bench_point){KIB << i, steady(3 + k / 8), steady(6 + k / 32), steady(10 + k / 64)};
    }
    curves[1] = curves[2] = curves[0];
    curves[OH_REDUCE_SCATTER].count = 3;
    oh_limits limits = bench_choose_limits(curves, FIT);
    assert_int_equal(limits.one_shot_bytes, 32 * KIB);
    assert_int_equal(limits.fallback_bytes[OH_LIMIT_ALL_REDUCE], 256 * KIB + 1);
    assert_int_equal(limits.fallback_bytes[OH_LIMIT_GATHER], 64 * KIB + 1);
    assert_int_equal(limits.fallback_bytes[OH_LIMIT_SCATTER], 4 * KIB + 1);
}

static void statistics_are_those_of_the_textbook(void **state)
{
    float few[] = {9, 4, 2, 5, 4, 7, 4, 5};
    float many[200];

    (void)state;
    bench_summary got = bench_summarise(few, 8);
    bench_summary expected = {2, 4, 4.5, 5, 9, 9, 5, 40};
    assert_memory_equal(&got, &expected, sizeof got);
    for (int i = 0; i < 200; i++)
        many[i] = (float)(200 - i);
    assert_int_equal(bench_summarise(many, 200).p99, 198);
    got = bench_summarise(&(float){3}, 1);
    expected = (bench_summary){3, 3, 3, 3, 3, 3, 3, 0};
    assert_memory_equal(&got, &expected, sizeof got);
}

static void add_row(bench_report *report, oh_collective collective, double ours,
                    const double nccl[3])
{
    bench_outcome *outcome = &report->outcomes[report->count++];

    outcome->row =
        bench_make_row(report->options, &bench_collectives[collective], report->world_size, 3);
    outcome->results[BENCH_ONEHOP] = (bench_result){true, steady(ours), 0};
    for (int i = 0; i < 3; i++)
        outcome->results[BENCH_NCCL + i] = (bench_result){nccl[i] > 0, steady(nccl[i]), 0};
}

static void speedups_are_over_the_fastest_setting_that_ran(void **state)
{
    static bench_options options = {.sizes = {3}, .size_count = 1, .hidden_size = 8};
    static bench_report report = {.options = &options, .world_size = 2, .timed = true};
    const char *gather, *scatter;
    double gather_speedup, scatter_speedup, nccl_us;

    (void)state;
    add_row(&report, OH_ALL_GATHER, 4, (double[]){20, 6, 0});
    add_row(&report, OH_REDUCE_SCATTER, 8, (double[]){20, 7, 4});
    options.json_fd = memfd_create("report", 0);
    assert_int_equal(bench_format_json.finish(&report), ONEHOP_OK);
    lseek(options.json_fd, 0, SEEK_SET);
    json_t *document = json_loadfd(options.json_fd, 0, NULL);
    assert_int_equal(json_unpack(document, "{s[{s{ss}} {s{ss}}] s[{sf sf sf}]}", "rows", "nccl",
                                 "setting", &gather, "nccl", "setting", &scatter, "vllm",
                                 "ag_speedup", &gather_speedup, "rs_speedup", &scatter_speedup,
                                 "nccl_ag_us", &nccl_us),
                     0);
    assert_string_equal(gather, "symmetric-windows");
    assert_string_equal(scatter, "NCCL_SYM_NOWIN_ENABLE=1");
    assert_true(gather_speedup == 1.5 && scatter_speedup == 0.5 && nccl_us == 6);
    json_decref(document);
    close(options.json_fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(calls_are_ours_up_to_the_last_sure_win),
        cmocka_unit_test(the_fit_decides_on_two_shots_only_beyond_the_sizes_measured),
        cmocka_unit_test(straight_lines_switch_where_they_cross),
        cmocka_unit_test(speedups_are_over_the_fastest_setting_that_ran),
        cmocka_unit_test(statistics_are_those_of_the_textbook),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
