/* The meter, on kernels small enough to count by hand. */
#include "harness.h"

#include "test/sim/ptx/meter.h"

/* Runs the kernel on both devices, and returns the counts of the one that ended last. */
static ptx_counts measure(kernel source)
{
    ptx_counts counts[DEVICES];
    ptx_meter_start();
    ptx_grid *first = start(source);
    source.device = 1;
    assert_int_equal(run_together(first, start(source)), PTX_FINISHED);
    assert_int_equal(ptx_meter_stop(counts, DEVICES), DEVICES);
    reset(NULL);
    assert_int_equal(counts[0].crossings, counts[1].crossings);
    assert_int_equal(counts[0].warp_instructions, counts[1].warp_instructions);
    return counts[1];
}

#define AWAIT(offset)                                                                              \
    "{ wait: ld.relaxed.sys.u32 r0, [own+" #offset "]; setp.eq.u32 p0, r0, 0; @p0 bra wait; }"
#define HOP(offset) "st.relaxed.sys.u32 [peer+" #offset "], 1;" AWAIT(offset)

static void crossings_follow_dependences(void **state)
{
    (void)state;
    static const struct {
        const char *body;
        uint32_t crossings, fences, remote_read_bytes;
    } cases[] = {
        {"st.u32 [own], 1; ld.u32 r0, [own];", 0, 0, 0},
        {HOP(0), 1, 0, 0},
        {"st.u32 [peer+4], 1;" HOP(0) AWAIT(4), 1, 0, 0},
        {HOP(0) HOP(4) HOP(8), 3, 0, 0},
        {"ld.u32 r0, [peer]; ld.u32 r1, [peer+4];", 2, 0, 8},
        {"ld.u32 r0, [peer]; mad.wide.u32 d0, r0, 4, peer; ld.u32 r1, [d0];", 4, 0, 8},
        {"ld.u32 r1, [peer+8]; st.u32 [own+12], r1; bar.sync 0;" HOP(0), 3, 0, 4},
        {"fence.acq_rel.sys; fence.acq_rel.gpu;" HOP(0), 1, 1, 0},
        {"st.u32 [peer+4], 1; st.release.sys.u32 [peer], 1;" AWAIT(0), 3, 1, 0},
    };
    foreach (item, cases) {
        ptx_counts counts = measure((kernel){.body = item->body});
        assert_int_equal(counts.crossings, item->crossings);
        assert_int_equal(counts.system_fences, item->fences);
        assert_int_equal(counts.remote_read_bytes, item->remote_read_bytes);
    }
}

static void a_hop_needs_system_scope_at_both_ends(void **state)
{
    (void)state;
    static const struct {
        const char *body;
        bool unscoped;
    } cases[] = {
        {HOP(0) "st.u32 [own+4], 1; ld.u32 r0, [own+4];", false},
        {"st.u32 [peer], 1;" AWAIT(0), true},
        {"st.relaxed.gpu.u32 [peer], 1;" AWAIT(0), true},
        {HOP(0) "ld.relaxed.gpu.u32 r0, [own];", true},
    };
    foreach (item, cases)
        assert_int_equal(measure((kernel){.body = item->body}).unscoped_bytes > 0, item->unscoped);
}

static void a_block_barrier_passes_a_dependence_between_warps(void **state)
{
    (void)state;
    kernel source = {"setp.lt.u32 p1, t, 32; @p1 bra second;" HOP(0) "second: bar.sync 0;"
                                                                     "@!p1 exit;" HOP(4),
                     .threads = 64};
    assert_int_equal(measure(source).crossings, 2);
}

static void only_dependent_loads_add_trips_before_the_push(void **state)
{
    (void)state;
    static const struct {
        const char *body;
        uint32_t trips;
    } cases[] = {
        {"st.u32 [peer+8], 1;", 0},
        {"ld.u32 r0, [own]; ld.u32 r1, [own+4]; add.u32 r0, r0, r1; st.u32 [peer+8], r0;", 1},
        {"ld.u32 r0, [own]; mad.wide.u32 d0, r0, 4, own; ld.u32 r1, [d0]; st.u32 [peer+8], r1;", 2},
        {"ld.u32 r0, [own]; setp.ne.u32 p0, r0, 0; @p0 exit; ld.u32 r1, [own+4];"
         "st.u32 [peer+8], r1;",
         2},
    };
    foreach (item, cases)
        assert_int_equal(measure((kernel){.body = item->body}).trips_before_push, item->trips);
}

static void bytes_and_instructions_are_counted_without_the_waiting(void **state)
{
    (void)state;
    ptx_counts counts = measure((kernel){"multimem.st.b64 [0x40000008], 1;" HOP(0), .threads = 40});
    assert_int_equal(counts.peer_bytes[!counts.device], 40 * 4);
    assert_int_equal(counts.peer_bytes[counts.device], 0);
    assert_int_equal(counts.multicast_bytes, 40 * 8);
    assert_int_equal(counts.longest_warp, 10); /* four to set up, five here, and the exit */
    assert_int_equal(counts.thread_instructions, 40 * 10);
}

static void polls_are_in_flight_until_one_is_used(void **state)
{
    (void)state;
    ptx_counts counts = measure((kernel){
        .body = "st.v2.u32 [peer], {1, 1}; wait: ld.relaxed.sys.v2.u32 {r0, r1}, [own];"
                "mov.u32 r2, r0; ld.relaxed.sys.u32 r3, [own+8]; ld.relaxed.sys.u32 r4, [own+12];"
                "setp.eq.u32 p0, r2, 0; ld.relaxed.sys.u32 r5, [own+16];"
                "add.u32 r5, r5, 1; @p0 bra wait;"});
    assert_int_equal(counts.poll_bits, 64);
    assert_int_equal(counts.polls_in_flight, 3);
    assert_int_equal(measure((kernel){.body = HOP(0) HOP(4)}).polls_in_flight, 1);
}

#define GRID_BARRIER(count)                                                                        \
    "{ red.add.u32 [own], 1; wait: ld.acquire.gpu.u32 r0, [own]; setp.lt.u32 p0, r0, " #count ";"  \
    "@p0 bra wait; }"

static void waiting_for_another_block_is_a_grid_barrier(void **state)
{
    (void)state;
    assert_int_equal(measure((kernel){GRID_BARRIER(4), .blocks = 4}).grid_barriers, 1);
    assert_int_equal(measure((kernel){GRID_BARRIER(4) GRID_BARRIER(8), .blocks = 4}).grid_barriers,
                     2);
    assert_int_equal(measure((kernel){HOP(0), .blocks = 4}).grid_barriers, 0);
}

int meter_tests(void)
{
    const struct CMUnitTest tests[] = {
        TEST(crossings_follow_dependences),
        TEST(a_hop_needs_system_scope_at_both_ends),
        TEST(a_block_barrier_passes_a_dependence_between_warps),
        TEST(only_dependent_loads_add_trips_before_the_push),
        TEST(bytes_and_instructions_are_counted_without_the_waiting),
        TEST(polls_are_in_flight_until_one_is_used),
        TEST(waiting_for_another_block_is_a_grid_barrier),
    };
    return cmocka_run_group_tests_name("meter", tests, NULL, NULL);
}
