/* Litmus tests: what the memory model allows must happen under some seed, and what it forbids under
 * none. */
#include "harness.h"

#include <stdio.h>
#include <string.h>

enum { SEEDS = 200 };

/* Runs the kernels on a device each. One fails by storing to the last word of its own buffer, or by
 * never ending. */
static int failing_seeds(const char *first, const char *second, uint32_t threads)
{
    int failures = 0;
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        ptx_state state = run_together(
            start((kernel){first, .threads = threads, .seed = 2 * seed}),
            start((kernel){second, .threads = threads, .seed = 2 * seed + 1, .device = 1}));
        failures += state != PTX_FINISHED || memory[0][WORDS - 1] || memory[1][WORDS - 1];
        reset(NULL);
    }
    return failures;
}

#define FAIL_IF(predicate) "@" predicate " st.u32 [own+65532], 1;"

static int stale_messages(const char *ordering)
{
    char writer[512];
    snprintf(writer, sizeof writer,
             "mad.wide.u32 d0, t, 4, peer; st.u32 [d0+16], 1; setp.eq.u32 p0, t, 0; %s"
             "wait: ld.relaxed.sys.u32 r0, [own]; setp.eq.u32 p1, r0, 0; @p1 bra wait;",
             ordering);
    return failing_seeds(writer,
                         "wait: ld.acquire.sys.u32 r0, [own]; setp.eq.u32 p0, r0, 0; @p0 bra wait;"
                         "ld.u32 r1, [mine+16]; setp.eq.u32 p0, r1, 0;" FAIL_IF(
                             "p0") "st.relaxed.sys.u32 [peer], 1;",
                         64);
}

#define FLAG "@p0 st.relaxed.sys.u32 [peer], 1;"

static void a_flag_overtakes_data_unless_a_fence_orders_them(void **state)
{
    (void)state;
    assert_int_equal(stale_messages("fence.acq_rel.sys; bar.sync 0;" FLAG), 0);
    assert_int_equal(stale_messages("bar.sync 0; @p0 membar.sys;" FLAG), 0);
    assert_int_equal(stale_messages("bar.sync 0; @p0 st.release.sys.u32 [peer], 1;"), 0);
    assert_true(stale_messages("bar.sync 0;" FLAG) > 0);
    assert_true(stale_messages("fence.acq_rel.sys;" FLAG) > 0);
    assert_true(stale_messages("fence.acq_rel.cta; bar.sync 0;" FLAG) > 0);
    assert_true(stale_messages("fence.acq_rel.gpu; bar.sync 0;" FLAG) > 0);
    assert_true(stale_messages("bar.sync 0; @p0 st.release.gpu.u32 [peer], 1;") > 0);
}

#define AWAIT(label, address)                                                                      \
    label ": ld.acquire.sys.u32 r0, [" address "]; setp.eq.u32 p1, r0, 0; @p1 bra " label ";"

/* Three grids: the first writes the data and tells the second, which is on the same device. That
 * tells the third, which is not. The data is read by the second, or else by the third. */
static int stale_relays(const char *first_fence, const char *second_fence)
{
    static const char check[] = "ld.u32 r1, [0x10000100]; setp.eq.u32 p0, r1, 0;" FAIL_IF("p0");
    char first[256], second[384], third[256];
    int failures = 0;

    snprintf(first, sizeof first,
             "st.u32 [own+256], 1; %s red.relaxed.gpu.add.u32 [own], 1;" AWAIT("end", "own+4"),
             first_fence);
    snprintf(second, sizeof second, AWAIT("go", "own") "%s red.relaxed.sys.add.u32 [peer], 1;",
             second_fence ?: check);
    snprintf(third, sizeof third, AWAIT("go", "own") "%s st.relaxed.sys.u32 [peer+4], 1;",
             second_fence ? check : "");
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        ptx_grid *writer = start((kernel){first, .seed = seed});
        while (!memory[0][0])
            assert_int_not_equal(ptx_grid_run(writer, 1, 1000), PTX_FAULTED);
        finish(start((kernel){second, .seed = seed}));
        finish(start((kernel){third, .seed = seed, .device = 1}));
        finish(writer);
        failures += memory[0][WORDS - 1] || memory[1][WORDS - 1];
        reset(NULL);
    }
    return failures;
}

static void a_fence_of_gpu_scope_serves_its_own_gpu_and_a_wider_one_passes_that_on(void **state)
{
    (void)state;
    assert_int_equal(stale_relays("fence.acq_rel.gpu;", NULL), 0);
    assert_true(stale_relays("fence.acq_rel.cta;", NULL) > 0);
    assert_int_equal(stale_relays("fence.acq_rel.gpu;", "fence.acq_rel.sys;"), 0);
    assert_true(stale_relays("fence.acq_rel.gpu;", "fence.acq_rel.gpu;") > 0);
}

/* Six rounds over two stages: push the round's number, await it, clear. */
static int broken_exchanges(const char *between_rounds)
{
    char body[768];
    snprintf(body, sizeof body,
             "mov.u32 r0, 1; round: and.b32 r1, r0, 1; mad.lo.u32 r1, r1, 64, t;"
             "mad.wide.u32 d0, r1, 4, peer; mad.wide.u32 d1, r1, 4, own;"
             "st.relaxed.sys.u32 [d0], r0;"
             "wait: ld.relaxed.sys.u32 r2, [d1]; setp.eq.u32 p0, r2, 0; @p0 bra wait;"
             "setp.ne.u32 p0, r2, r0;" FAIL_IF(
                 "p0") "st.relaxed.sys.u32 [d1], 0; %s"
                       "add.u32 r0, r0, 1; setp.le.u32 p0, r0, 6; @p0 bra round;",
             between_rounds);
    return failing_seeds(body, body, 64);
}

static void a_late_clear_destroys_a_push_unless_a_fence_stands_between(void **state)
{
    (void)state;
    assert_int_equal(broken_exchanges("fence.acq_rel.sys; bar.sync 0;"), 0);
    assert_true(broken_exchanges("bar.sync 0;") > SEEDS / 4);
    assert_true(broken_exchanges("fence.acq_rel.gpu; bar.sync 0;") > SEEDS / 4);
}

static int torn_stores(const char *store)
{
    char writer[256];
    snprintf(writer, sizeof writer,
             "%s wait: ld.relaxed.sys.u32 r0, [own]; setp.eq.u32 p1, r0, 0; @p1 bra wait;", store);
    return failing_seeds(writer,
                         "wait: ld.relaxed.sys.v2.u32 {r0, r1}, [own]; or.b32 r2, r0, r1;"
                         "setp.eq.u32 p0, r2, 0; @p0 bra wait; setp.ne.u32 p0, r0, r1;" FAIL_IF(
                             "p0") "st.relaxed.sys.u32 [peer], 1;",
                         1);
}

static void a_vector_tears_between_its_elements_only(void **state)
{
    (void)state;
    assert_true(torn_stores("st.relaxed.sys.v4.u32 [peer], {1, 1, 1, 1};") > 0);
    assert_int_equal(torn_stores("st.relaxed.sys.v2.u64 [peer], {0x100000001, 1};"), 0);
}

static void a_thread_always_sees_its_own_latest_store(void **state)
{
    (void)state;
    const char *body = "st.u32 [mine], 1; st.u32 [mine], 2; st.u8 [mine+1], 3; ld.u32 r0, [mine];"
                       "setp.ne.u32 p0, r0, 0x302;" FAIL_IF("p0");
    assert_int_equal(failing_seeds(body, body, 64), 0);
}

static void a_store_lands_even_if_its_grid_is_never_idle(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= 4; seed++) {
        ptx_grid *grid = start((kernel){"st.u32 [own], 1; busy: bra busy;", .seed = seed});
        for (int slice = 0; slice < 100 && !memory[0][0]; slice++)
            assert_int_equal(ptx_grid_run(grid, 1, 20000), PTX_PROGRESSED);
        assert_int_equal(memory[0][0], 1);
        reset(state);
    }
}

static void held_stores_and_polls_survive_a_new_cut_of_their_range(void **state)
{
    for (uint64_t seed = 1; seed <= 20; seed++) {
        ptx_grid *grid = start((kernel){"st.u32 [mine], t; mad.wide.u32 d0, t, 4, peer;"
                                        "wait: ld.volatile.u32 r0, [d0]; setp.eq.u32 p0, r0, 0;"
                                        "@p0 bra wait;",
                                        .threads = 32, .seed = seed});
        assert_int_equal(settle(grid), PTX_SPINNING);
        piece_bytes = 16;
        assert_int_equal(settle(grid), PTX_SPINNING);
        memset(memory[1], 1, 32 * sizeof memory[1][0]);
        assert_int_equal(settle(grid), PTX_FINISHED);
        assert_int_equal(memory[0][31], 31);
        reset(state);
    }
}

static void a_held_multicast_store_outlives_a_change_of_its_team(void **state)
{
    int held = 0;
    for (uint64_t seed = 1; seed <= 20; seed++) {
        ptx_grid *grid =
            start((kernel){"multimem.st.b32 [0x40000000], 7; wait: ld.volatile.u32 r0, "
                           "[own+4]; setp.eq.u32 p0, r0, 0; @p0 bra wait;",
                           .device = 1, .seed = seed});
        assert_int_equal(settle(grid), PTX_SPINNING);
        held += ptx_grid_holds_stores(grid);
        first_has_left = true;
        memory[1][1] = 1;
        assert_int_equal(settle(grid), PTX_FINISHED);
        assert_int_equal(memory[1][0], 7);
        reset(state);
    }
    assert_true(held > 0);
}

static void record_order(uint64_t seed, uint32_t order[WORDS])
{
    finish(start((kernel){"atom.add.u32 r0, [peer], 1; mad.lo.u32 r1, b, 128, t;"
                          "mad.wide.u32 d0, r0, 4, own; st.u32 [d0], r1;",
                          .threads = 128, .blocks = 6, .seed = seed}));
    memcpy(order, memory[0], sizeof memory[0]);
    reset(NULL);
}

static void a_seed_shuffles_warps_and_replays_exactly(void **state)
{
    (void)state;
    static uint32_t first[WORDS], second[WORDS];
    record_order(0, first);
    for (uint32_t i = 0; i < 6 * 128; i++)
        assert_int_equal(first[i], i);
    record_order(1, first);
    record_order(1, second);
    assert_memory_equal(first, second, sizeof first);
    record_order(2, second);
    assert_memory_not_equal(first, second, sizeof first);
}

int hostility_tests(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_flag_overtakes_data_unless_a_fence_orders_them),
        TEST(a_fence_of_gpu_scope_serves_its_own_gpu_and_a_wider_one_passes_that_on),
        TEST(a_late_clear_destroys_a_push_unless_a_fence_stands_between),
        TEST(a_vector_tears_between_its_elements_only),
        TEST(a_thread_always_sees_its_own_latest_store),
        TEST(a_store_lands_even_if_its_grid_is_never_idle),
        TEST(held_stores_and_polls_survive_a_new_cut_of_their_range),
        TEST(a_held_multicast_store_outlives_a_change_of_its_team),
        TEST(a_seed_shuffles_warps_and_replays_exactly),
    };
    return cmocka_run_group_tests_name("hostility", tests, NULL, NULL);
}
