/* The cost model against the figures that it is fitted to, and the paths that limits give. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "plan/routes.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

static oh_limits fit(int world_size, int architecture, oh_link_kind link)
{
    return oh_fit_limits(&(oh_machine){world_size, architecture, link, false, ""});
}

static void two_shot_starts_within_what_other_libraries_have_found(void **state)
{
    static const struct {
        int ranks, architecture;
        size_t least, most;
    } published[] = {{4, 90, 256 * KIB, 512 * KIB},
                     {8, 90, 128 * KIB, 256 * KIB},
                     {4, 100, 256 * KIB, 1127 * KIB},
                     {8, 100, 128 * KIB, 512 * KIB},
                     {16, 100, 64 * KIB, 256 * KIB}};

    (void)state;
    for (size_t i = 0; i < sizeof published / sizeof *published; i++)
        assert_in_range(
            fit(published[i].ranks, published[i].architecture, OH_LINK_NVSWITCH).one_shot_bytes,
            published[i].least, published[i].most);
    assert_true(fit(2, 90, OH_LINK_NVSWITCH).one_shot_bytes == SIZE_MAX);
}

static void published_wins_are_ours_and_published_losses_are_not(void **state)
{
    (void)state;
    assert_in_range(fit(4, 70, OH_LINK_PCIE).fallback_bytes[OH_LIMIT_ALL_REDUCE], 4 * KIB + 1,
                    119 * KIB);
    assert_in_range(fit(8, 100, OH_LINK_NVSWITCH).fallback_bytes[OH_LIMIT_GATHER], 40 * KIB,
                    2 * MIB);
    assert_in_range(fit(8, 90, OH_LINK_NVSWITCH).fallback_bytes[OH_LIMIT_ALL_REDUCE], 256 * KIB,
                    8 * MIB);
}

static void a_row_of_7168_bf16_is_ours_wherever_nvlink_joins_the_ranks(void **state)
{
    (void)state;
    for (int ranks = 2; ranks <= ONEHOP_MAX_RANKS; ranks++) {
        oh_limits limits = fit(ranks, 100, OH_LINK_FABRIC);
        for (int collective = 0; collective < OH_LIMITS; collective++)
            assert_in_range(limits.fallback_bytes[collective], 14 * KIB + 1, 64 * MIB);
    }
}

static void a_worse_or_unknown_link_never_keeps_more(void **state)
{
    (void)state;
    for (int ranks = 2; ranks <= 8; ranks++) {
        const size_t nvlink = fit(ranks, 80, OH_LINK_NVLINK).fallback_bytes[OH_LIMIT_ALL_REDUCE];
        const size_t pcie = fit(ranks, 80, OH_LINK_PCIE).fallback_bytes[OH_LIMIT_ALL_REDUCE];

        assert_true(fit(ranks, 80, OH_LINK_NVSWITCH).fallback_bytes[OH_LIMIT_ALL_REDUCE] > nvlink);
        assert_true(nvlink > pcie);
        assert_int_equal(fit(ranks, 80, OH_LINK_UNKNOWN).fallback_bytes[OH_LIMIT_ALL_REDUCE], pcie);
        assert_in_range(fit(ranks, 80, OH_LINK_HOST).fallback_bytes[OH_LIMIT_ALL_REDUCE], 1,
                        pcie - 1);
    }
}

static void nothing_is_ours_without_a_link_or_on_many_pcie_ranks(void **state)
{
    const oh_limits cases[] = {fit(2, 90, OH_LINK_NONE), fit(9, 90, OH_LINK_PCIE),
                               fit(16, 90, OH_LINK_HOST)};

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        for (oh_collective collective = 0; collective <= OH_REDUCE_SCATTER; collective++)
            assert_int_equal(oh_choose_path(&cases[i], &(oh_shape){.collective = collective}),
                             ONEHOP_PATH_NCCL);
}

static void each_limit_is_exact_and_has_its_reason(void **state)
{
    static oh_routes routes = {
        .limits = {1024, {4096, 2048, 512}},
        .basis = "a basis",
        .fallback = ONEHOP_PATH_NCCL,
        .keeps_fp8 = true,
        .has_kernels = true,
    };
    static const struct {
        oh_shape shape;
        onehop_path path;
        const char *says;
    } cases[] = {
        {{512, OH_ALL_REDUCE, ONEHOP_BF16, .op = ONEHOP_SUM},
         ONEHOP_PATH_ONE_SHOT,
         "one shot up to 1 KiB"},
        {{513, OH_ALL_REDUCE, ONEHOP_BF16, .op = ONEHOP_SUM},
         ONEHOP_PATH_TWO_SHOT,
         "two shots above 1 KiB"},
        {{2047, OH_ALL_REDUCE, ONEHOP_F16, .op = ONEHOP_SUM}, ONEHOP_PATH_TWO_SHOT, "below 4 KiB"},
        {{2048, OH_ALL_REDUCE, ONEHOP_F16, .op = ONEHOP_SUM},
         ONEHOP_PATH_NCCL,
         "from 4 KiB on, by a basis"},
        {{255, OH_ALL_REDUCE, ONEHOP_F32, .op = ONEHOP_MAX}, ONEHOP_PATH_ONE_SHOT, "below 1 KiB"},
        {{256, OH_ALL_REDUCE, ONEHOP_I32, .op = ONEHOP_SUM}, ONEHOP_PATH_NCCL, "from 1 KiB on"},
        {{2047, OH_ALL_GATHER, ONEHOP_U8, .op = ONEHOP_SUM},
         ONEHOP_PATH_ONE_SHOT,
         "2 KiB per rank"},
        {{2048, OH_ALL_GATHER, ONEHOP_F8E4M3, .op = ONEHOP_SUM},
         ONEHOP_PATH_NCCL,
         "2 KiB per rank"},
        {{128, OH_REDUCE_SCATTER, ONEHOP_F32, .op = ONEHOP_SUM},
         ONEHOP_PATH_NCCL,
         "512 B per rank"},
        {{MIB, OH_ALL_REDUCE, ONEHOP_F8E5M2, .op = ONEHOP_SUM},
         ONEHOP_PATH_TWO_SHOT,
         "this NCCL lacks"},
        {{MIB, OH_ALL_REDUCE, ONEHOP_BF16, .hidden_size = 8},
         ONEHOP_PATH_TWO_SHOT,
         "above 1 KiB, by"},
    };

    (void)state;
    oh_routes_explain(&routes);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *reason = oh_reason(&routes, &cases[i].shape, cases[i].path);
        assert_int_equal(oh_route(&routes, &cases[i].shape), cases[i].path);
        if (!strstr(reason, cases[i].says))
            fail_msg("\"%s\" does not say \"%s\"", reason, cases[i].says);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_shot_starts_within_what_other_libraries_have_found),
        cmocka_unit_test(published_wins_are_ours_and_published_losses_are_not),
        cmocka_unit_test(a_row_of_7168_bf16_is_ours_wherever_nvlink_joins_the_ranks),
        cmocka_unit_test(a_worse_or_unknown_link_never_keeps_more),
        cmocka_unit_test(nothing_is_ours_without_a_link_or_on_many_pcie_ranks),
        cmocka_unit_test(each_limit_is_exact_and_has_its_reason),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
