/* What is the CPU back end's own: the caller's floating-point mode, ranks with different
 * instruction sets, and the smallest buffers. Ranks are threads. */
#include <fenv.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "api/comm.h"
#include "backend/shm/shm.h"
#include "base/error.h"
#include "kernels/cpu/float_mode.h"
#include "test/unit/cpu_reference.h"

#define RANKS 3

#ifdef __x86_64__
#define FLUSH_TO_ZERO 0x8040u
#define FOREIGN_SET "neon"
#else
#define FLUSH_TO_ZERO 0x7080000u /* FZ and FZ16, with default NaNs and Arm's other fp16 */
#define FOREIGN_SET "avx512"
#endif

typedef struct member {
    void (*task)(struct member *);
    onehop_config config;
    onehop_comm *comm;
    onehop_status status;
    char error[OH_MESSAGE_BYTES];
    oh_shape shape;
    char *send, *recv;
    bool mode_kept;
} member;

static member world[RANKS];

static void *run_task(void *argument)
{
    member *self = argument;

    self->task(self);
    snprintf(self->error, sizeof self->error, "%s", onehop_last_error());
    return NULL;
}

static void on_every_rank(void (*task)(member *), onehop_status expected)
{
    pthread_t threads[RANKS];

    for (int rank = 0; rank < RANKS; rank++) {
        world[rank].task = task;
        assert_int_equal(pthread_create(&threads[rank], NULL, run_task, &world[rank]), 0);
    }
    for (int rank = 0; rank < RANKS; rank++)
        pthread_join(threads[rank], NULL);
    for (int rank = 0; rank < RANKS; rank++)
        if (world[rank].status != expected)
            fail_msg("rank %d: %s: %s", rank, onehop_status_string(world[rank].status),
                     world[rank].error);
}

static void join(member *self)
{
    self->status = onehop_comm_create(&self->config, &self->comm);
}

static void create(size_t max_buffer_bytes, onehop_status expected)
{
    static char address[ONEHOP_ADDRESS_BYTES];

    assert_int_equal(oh_bootstrap_local_address(address), ONEHOP_OK);
    for (int rank = 0; rank < RANKS; rank++)
        world[rank].config = (onehop_config){sizeof(onehop_config), rank,  RANKS, address,
                                             ONEHOP_DEVICE_CPU,     60000, 0,     max_buffer_bytes};
    on_every_rank(join, expected);
}

static int destroy(void **state)
{
    (void)state;
    for (int rank = 0; rank < RANKS; rank++) {
        onehop_comm_destroy(world[rank].comm);
        world[rank].comm = NULL;
    }
    unsetenv("ONEHOP_ALGORITHM");
    unsetenv("ONEHOP_FIRST_EPOCH");
    unsetenv("ONEHOP_CPU_ISA");
    return 0;
}

static void call(member *self)
{
    const oh_shape shape = self->shape;

    if (shape.collective == OH_ALL_GATHER)
        self->status =
            onehop_all_gather(self->send, self->recv, shape.count, shape.dtype, self->comm, NULL);
    else
        self->status =
            (shape.collective == OH_ALL_REDUCE ? onehop_all_reduce : onehop_reduce_scatter)(
                self->send, self->recv, shape.count, shape.dtype, shape.op, self->comm, NULL);
}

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

static void check_output(const oh_shape *shape, char *const *inputs, int rank)
{
    const bool gathers = shape->collective == OH_ALL_GATHER;
    const size_t first = shape->collective == OH_REDUCE_SCATTER ? rank * shape->count : 0;

    for (size_t i = 0; i < shape->count * (gathers ? RANKS : 1); i++) {
        uint64_t actual = element(shape->dtype, world[rank].recv, i);
        uint64_t expected = gathers
                                ? element(shape->dtype, inputs[i / shape->count], i % shape->count)
                                : reduce_element(shape->dtype, shape->op, inputs, RANKS, first + i);
        if (gathers || !is_nan(shape->dtype, expected) || !is_nan(shape->dtype, actual))
            assert_int_equal(actual, expected);
    }
}

static void check_call(oh_shape shape, void (*task)(member *))
{
    const size_t most = RANKS * shape.count;
    char *inputs[RANKS];

    for (int rank = 0; rank < RANKS; rank++) {
        world[rank].shape = shape;
        world[rank].send = inputs[rank] = test_malloc(most * oh_dtype_bytes(shape.dtype));
        world[rank].recv = test_malloc(most * oh_dtype_bytes(shape.dtype));
        fill(shape.dtype, inputs[rank], shape.collective == OH_REDUCE_SCATTER ? most : shape.count,
             true);
    }
    on_every_rank(task, ONEHOP_OK);
    for (int rank = 0; rank < RANKS; rank++)
        check_output(&shape, inputs, rank);
    for (int rank = 0; rank < RANKS; rank++) {
        test_free(world[rank].send);
        test_free(world[rank].recv);
    }
}

static void check_many_calls(void)
{
    for (size_t count = 0; count < 30000; count += 1 + count / 2)
        for (oh_collective collective = 0; collective < OH_RMSNORM; collective++)
            check_call((oh_shape){count, collective, random_bits() % OH_DTYPE_COUNT,
                                  random_bits() % OH_OP_COUNT, 0},
                       call);
}

static void the_callers_float_mode_changes_no_bit_and_is_kept(void **state)
{
    (void)state;
    create(0, ONEHOP_OK);
    for (onehop_dtype dtype = ONEHOP_F16; dtype < OH_DTYPE_COUNT; dtype++) {
        for (onehop_op op = 0; op < OH_OP_COUNT; op++) {
            check_call((oh_shape){1000, OH_ALL_REDUCE, dtype, op, 0}, call_in_a_hostile_mode);
            for (int rank = 0; rank < RANKS; rank++)
                assert_true(world[rank].mode_kept);
        }
    }
}

/* Threads share one environment, so the sets are put in by hand. */
static void ranks_may_use_different_instruction_sets(void **state)
{
    (void)state;
    create(0, ONEHOP_OK);
    if (((oh_shm *)world[0].comm->state)->kernels == &oh_cpu_scalar)
        skip();
    ((oh_shm *)world[1].comm->state)->kernels = &oh_cpu_scalar;
    check_many_calls();
}

static void an_instruction_set_that_the_cpu_lacks_is_named(void **state)
{
    (void)state;
    setenv("ONEHOP_CPU_ISA", FOREIGN_SET, 1);
    create(0, ONEHOP_ERR_UNSUPPORTED);
    for (int rank = 0; rank < RANKS; rank++)
        assert_non_null(strstr(world[rank].error, "ONEHOP_CPU_ISA is " FOREIGN_SET));
}

static void too_small_a_buffer_limit_is_refused_with_the_least_that_works(void **state)
{
    onehop_info info = ONEHOP_INFO_INIT;

    (void)state;
    create(100, ONEHOP_ERR_ARGUMENT);
    const char *advice = strstr(world[RANKS - 1].error, "at least ");
    assert_non_null(advice);
    const size_t least = strtoul(advice + strlen("at least "), NULL, 10);
    create(least - 1, ONEHOP_ERR_ARGUMENT);
    create(least, ONEHOP_OK);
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
        create(sysconf(_SC_PAGESIZE), ONEHOP_OK);
        oh_backend_shm.path(world[0].comm->state, &(oh_shape){.count = i ? 1 : 1 << 20}, path);
        assert_non_null(strstr(path, algorithms[i]));
        check_many_calls();
        destroy(state);
    }
}

/* Past the size from which outputs bypass the caches. */
static void large_outputs_are_exact(void **state)
{
    (void)state;
    create(0, ONEHOP_OK);
    for (oh_collective collective = 0; collective < OH_RMSNORM; collective++)
        check_call((oh_shape){(1 << 19) + 9, collective, ONEHOP_U64, ONEHOP_SUM, 0}, call);
}

#define TEST(name) cmocka_unit_test_teardown(name, destroy)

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
