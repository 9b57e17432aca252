/* What is the CPU back end's own: the caller's floating-point mode, ranks with different
 * instruction sets, and the smallest buffers. */
#include <fenv.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/cpu/float_mode.h"
#include "test/unit/cpu_ranks.h"

#define RANKS 3

#ifdef __x86_64__
#define FLUSH_TO_ZERO 0x8040u
#define FOREIGN_SET "neon"
#else
#define FLUSH_TO_ZERO 0x7080000u /* FZ and FZ16, with default NaNs and Arm's other fp16 */
#define FOREIGN_SET "avx512"
#endif

static void call_in_a_hostile_mode(const rank *self, const call *one)
{
    oh_float_mode before;
    oh_float_mode after;

    fesetround(self->number ? FE_UPWARD : FE_TOWARDZERO);
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_ALL_EXCEPT);
    OH_FLOAT_MODE_READ(before);
    before |= FLUSH_TO_ZERO;
    OH_FLOAT_MODE_WRITE(before);
    const onehop_status status = call_start(self, one);
    OH_FLOAT_MODE_READ(after);
    fesetenv(FE_DFL_ENV);
    CHECK_OK(self, status);
    CHECK(self, before == after);
}

ON_RANKS(the_callers_float_mode_changes_no_bit_and_is_kept, RANKS)
{
    static const collective kinds[] = {ALL_REDUCE, REDUCE_SCATTER_V, PARTIALS};

    rank_connect(self);
    for (int turn = 0; turn < LENGTH(kinds) * 6 * OP_COUNT * 2; turn++) {
        const int way = turn / LENGTH(kinds);
        call one = call_varied((call){kinds[turn % LENGTH(kinds)], way % 7 ? 1000 : 4,
                                      ONEHOP_F16 + way % 6, way / 6 % OP_COUNT,
                                      way < 6 * OP_COUNT ? VALUES_SPECIAL : VALUES_ORDINARY},
                               turn);
        calls_place(self, &one, 1);
        calls_fill(self, &one, 1);
        call_in_a_hostile_mode(self, &one);
        calls_check(self, &one, 1);
    }
}

static void run_many_calls(rank *self)
{
    for (size_t count = 0; count < 30000; count += 1 + count / 2) {
        call calls[PLAIN_KINDS];
        for (collective kind = 0; kind < PLAIN_KINDS; kind++) {
            const uint64_t bits = rank_next_seed(self);
            calls[kind] = call_varied((call){kind, count, bits % TYPE_COUNT, (bits >> 8) % OP_COUNT,
                                             bits >> 16 & 1 ? VALUES_SPECIAL : VALUES_ANY_BITS},
                                      bits);
        }
        calls_run(self, calls, LENGTH(calls));
    }
}

ON_RANKS(ranks_may_use_different_instruction_sets, RANKS)
{
    rank_setenv(self, "ONEHOP_CPU_ISA", self->number == 1 ? "scalar" : "auto");
    rank_connect(self);
    if (self->number == 0 && shm_of(self)->kernels == &oh_cpu_scalar)
        rank_skip(self, "this CPU has no other instruction set");
    CHECK(self, (shm_of(self)->kernels == &oh_cpu_scalar) == (self->number == 1));
    run_many_calls(self);
}

ON_RANKS(an_instruction_set_that_the_cpu_lacks_is_named, RANKS)
{
    const onehop_config config = rank_config(self);

    rank_setenv(self, "ONEHOP_CPU_ISA", FOREIGN_SET);
    CHECK_STATUS(self, rank_try_connect(self, &config), ONEHOP_ERR_UNSUPPORTED,
                 "ONEHOP_CPU_ISA is " FOREIGN_SET);
}

static onehop_status connect_within(rank *self, size_t max_buffer_bytes)
{
    onehop_config config = rank_config(self);

    config.max_buffer_bytes = max_buffer_bytes;
    return rank_try_connect(self, &config);
}

ON_RANKS(too_small_a_buffer_limit_is_refused_with_the_least_that_works, RANKS)
{
    CHECK_STATUS(self, connect_within(self, 100), ONEHOP_ERR_ARGUMENT, "at least ");
    const size_t least = strtoul(strrchr(onehop_last_error(), ' '), NULL, 10);
    CHECK_STATUS(self, connect_within(self, least - 1), ONEHOP_ERR_ARGUMENT);
    CHECK_OK(self, connect_within(self, least));
    CHECK(self, rank_info(self).buffer_bytes && rank_info(self).buffer_bytes <= least);
}

ON_RANKS(both_algorithms_are_exact_in_many_rounds_while_the_epoch_wraps, RANKS)
{
    static const char *const algorithms[] = {"one-shot", "two-shot"};

    for (int i = 0; i < LENGTH(algorithms); i++) {
        rank_setenv(self, "ONEHOP_ALGORITHM", algorithms[i]);
        rank_setenv(self, "ONEHOP_FIRST_EPOCH", i ? "4294967295" : "4294967200");
        CHECK_OK(self, connect_within(self, sysconf(_SC_PAGESIZE)));
        CHECK(self, strstr(call_path(self, &(call){ALL_REDUCE, i ? 1 : 1 << 20}), algorithms[i]));
        run_many_calls(self);
    }
}

/* Past the size from which outputs bypass the caches. */
ON_RANKS(large_outputs_are_exact, RANKS)
{
    rank_connect(self);
    for (collective kind = 0; kind < UNFUSED_KINDS; kind++) {
        call one = call_varied((call){kind, (1 << 19) + 9, ONEHOP_U64}, kind);
        calls_run(self, &one, 1);
    }
}

/* An argument is a glob of the tests to run. */
int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_callers_float_mode_changes_no_bit_and_is_kept),
        cmocka_unit_test(ranks_may_use_different_instruction_sets),
        cmocka_unit_test(an_instruction_set_that_the_cpu_lacks_is_named),
        cmocka_unit_test(too_small_a_buffer_limit_is_refused_with_the_least_that_works),
        cmocka_unit_test(large_outputs_are_exact),
        cmocka_unit_test(both_algorithms_are_exact_in_many_rounds_while_the_epoch_wraps),
    };

    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
