/* What is the CPU back end's own: the caller's floating-point mode, ranks with different
 * instruction sets, and the smallest buffers. Ranks are threads. */
#include <fenv.h>

#include "kernels/cpu/float_mode.h"
#include "test/unit/cpu_world.h"

#define RANKS 3

#ifdef __x86_64__
#define FLUSH_TO_ZERO 0x8040u
#define FOREIGN_SET "neon"
#else
#define FLUSH_TO_ZERO 0x7080000u /* FZ and FZ16, with default NaNs and Arm's other fp16 */
#define FOREIGN_SET "avx512"
#endif

static void call_in_a_hostile_mode(member *self)
{
    oh_float_mode before;
    oh_float_mode after;

    fesetround(self->config.rank ? FE_UPWARD : FE_TOWARDZERO);
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_ALL_EXCEPT);
    OH_FLOAT_MODE_READ(before);
    before |= FLUSH_TO_ZERO;
    OH_FLOAT_MODE_WRITE(before);
    call(self);
    OH_FLOAT_MODE_READ(after);
    fesetenv(FE_DFL_ENV);
    self->mode_kept = before == after;
}

static void the_callers_float_mode_changes_no_bit_and_is_kept(void **state)
{
    (void)state;
    create(RANKS, 0, ONEHOP_OK);
    for (onehop_dtype dtype = ONEHOP_F16; dtype < OH_DTYPE_COUNT; dtype++) {
        for (onehop_op op = 0; op < OH_OP_COUNT; op++) {
            check_call((oh_shape){1000, OH_ALL_REDUCE, dtype, .op = op}, call_in_a_hostile_mode);
            for (int rank = 0; rank < RANKS; rank++)
                assert_true(world[rank].mode_kept);
        }
    }
}

/* Threads share one environment, so the sets are put in by hand. */
static void ranks_may_use_different_instruction_sets(void **state)
{
    (void)state;
    create(RANKS, 0, ONEHOP_OK);
    if (shm_of(0)->kernels == &oh_cpu_scalar)
        skip();
    shm_of(1)->kernels = &oh_cpu_scalar;
    check_many_calls();
}

static void an_instruction_set_that_the_cpu_lacks_is_named(void **state)
{
    (void)state;
    setenv("ONEHOP_CPU_ISA", FOREIGN_SET, 1);
    create(RANKS, 0, ONEHOP_ERR_UNSUPPORTED);
    for (int rank = 0; rank < RANKS; rank++)
        assert_non_null(strstr(world[rank].error, "ONEHOP_CPU_ISA is " FOREIGN_SET));
}

static void too_small_a_buffer_limit_is_refused_with_the_least_that_works(void **state)
{
    onehop_info info = ONEHOP_INFO_INIT;

    (void)state;
    create(RANKS, 100, ONEHOP_ERR_ARGUMENT);
    const char *advice = strstr(world[RANKS - 1].error, "at least ");
    assert_non_null(advice);
    const size_t least = strtoul(advice + strlen("at least "), NULL, 10);
    create(RANKS, least - 1, ONEHOP_ERR_ARGUMENT);
    create(RANKS, least, ONEHOP_OK);
    assert_int_equal(onehop_comm_info(world[0].comm, &info), ONEHOP_OK);
    assert_in_range(info.buffer_bytes, 1, least);
}

static void both_algorithms_are_exact_in_many_rounds_while_the_epoch_wraps(void **state)
{
    const char *const algorithms[] = {"one-shot", "two-shot"};
    char path[OH_PATH_BYTES];

    for (int i = 0; i < 2; i++) {
        setenv("ONEHOP_ALGORITHM", algorithms[i], 1);
        setenv("ONEHOP_FIRST_EPOCH", i ? "4294967295" : "4294967200", 1);
        create(RANKS, sysconf(_SC_PAGESIZE), ONEHOP_OK);
        oh_transport_shm.path(world[0].comm->state, &(oh_shape){.count = i ? 1 : 1 << 20}, path);
        assert_non_null(strstr(path, algorithms[i]));
        check_many_calls();
        destroy(state);
    }
}

/* Past the size from which outputs bypass the caches. */
static void large_outputs_are_exact(void **state)
{
    (void)state;
    create(RANKS, 0, ONEHOP_OK);
    for (oh_collective collective = 0; collective <= OH_REDUCE_SCATTER; collective++)
        check_call((oh_shape){(1 << 19) + 9, collective, ONEHOP_U64, .op = ONEHOP_SUM}, call);
}

/* An argument is a glob of the tests to run. */
int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        TEST(the_callers_float_mode_changes_no_bit_and_is_kept),
        TEST(ranks_may_use_different_instruction_sets),
        TEST(an_instruction_set_that_the_cpu_lacks_is_named),
        TEST(too_small_a_buffer_limit_is_refused_with_the_least_that_works),
        TEST(large_outputs_are_exact),
        TEST(both_algorithms_are_exact_in_many_rounds_while_the_epoch_wraps),
    };

    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
