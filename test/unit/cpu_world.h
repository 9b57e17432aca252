/* A world of CPU ranks as threads of the test, and calls that are checked against the reference. */
#ifndef OH_TEST_CPU_WORLD_H
#define OH_TEST_CPU_WORLD_H

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/error.h"
#include "core/comm.h"
#include "test/unit/cpu_reference.h"
#include "transport/shm/shm.h"

#define LONG_TIMEOUT_MS 60000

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

static member world[ONEHOP_MAX_RANKS];
static int world_size;

static inline void *run_task(void *argument)
{
    member *self = argument;

    self->task(self);
    snprintf(self->error, sizeof self->error, "%s", onehop_last_error());
    return NULL;
}

static inline void on_every_rank(void (*task)(member *), onehop_status expected)
{
    pthread_t threads[ONEHOP_MAX_RANKS];

    for (int rank = 0; rank < world_size; rank++) {
        world[rank].task = task;
        assert_int_equal(pthread_create(&threads[rank], NULL, run_task, &world[rank]), 0);
    }
    for (int rank = 0; rank < world_size; rank++)
        pthread_join(threads[rank], NULL);
    for (int rank = 0; rank < world_size; rank++)
        if (world[rank].status != expected)
            fail_msg("rank %d: %s: %s", rank, onehop_status_string(world[rank].status),
                     world[rank].error);
}

static inline void join(member *self)
{
    self->status = onehop_comm_create(&self->config, &self->comm);
}

static inline void create(int ranks, size_t max_buffer_bytes, onehop_status expected)
{
    static char address[ONEHOP_ADDRESS_BYTES];

    world_size = ranks;
    assert_int_equal(onehop_make_local_address(address), ONEHOP_OK);
    for (int rank = 0; rank < world_size; rank++)
        world[rank].config = (onehop_config){sizeof(onehop_config),
                                             rank,
                                             world_size,
                                             address,
                                             ONEHOP_DEVICE_CPU,
                                             LONG_TIMEOUT_MS,
                                             .max_buffer_bytes = max_buffer_bytes};
    on_every_rank(join, expected);
}

static inline int destroy(void **state)
{
    (void)state;
    for (int rank = 0; rank < world_size; rank++) {
        onehop_comm_destroy(world[rank].comm);
        world[rank].comm = NULL;
    }
    unsetenv("ONEHOP_ALGORITHM");
    unsetenv("ONEHOP_FIRST_EPOCH");
    unsetenv("ONEHOP_CPU_ISA");
    unsetenv("ONEHOP_WARN_AFTER");
    return 0;
}

static inline oh_shm *shm_of(int rank)
{
    return world[rank].comm->state;
}

static inline void call(member *self)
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

static inline void check_output(const oh_shape *shape, char *const *inputs, int rank)
{
    const bool gathers = shape->collective == OH_ALL_GATHER;
    const size_t first = shape->collective == OH_REDUCE_SCATTER ? rank * shape->count : 0;

    for (size_t i = 0; i < shape->count * (gathers ? world_size : 1); i++) {
        uint64_t actual = element(shape->dtype, world[rank].recv, i);
        uint64_t expected =
            gathers ? element(shape->dtype, inputs[i / shape->count], i % shape->count)
                    : reduce_element(shape->dtype, shape->op, inputs, world_size, first + i);
        if (gathers || !is_nan(shape->dtype, expected) || !is_nan(shape->dtype, actual))
            assert_int_equal(actual, expected);
    }
}

static inline void check_call(oh_shape shape, void (*task)(member *))
{
    const size_t most = world_size * shape.count;
    static char *inputs[ONEHOP_MAX_RANKS];

    for (int rank = 0; rank < world_size; rank++) {
        world[rank].shape = shape;
        world[rank].send = inputs[rank] = test_malloc(most * oh_dtype_bytes(shape.dtype));
        world[rank].recv = test_malloc(most * oh_dtype_bytes(shape.dtype));
        fill(shape.dtype, inputs[rank], shape.collective == OH_REDUCE_SCATTER ? most : shape.count,
             true);
    }
    on_every_rank(task, ONEHOP_OK);
    for (int rank = 0; rank < world_size; rank++)
        check_output(&shape, inputs, rank);
    for (int rank = 0; rank < world_size; rank++) {
        test_free(world[rank].send);
        test_free(world[rank].recv);
    }
}

static inline void check_many_calls(void)
{
    for (size_t count = 0; count < 30000; count += 1 + count / 2)
        for (oh_collective collective = 0; collective <= OH_REDUCE_SCATTER; collective++)
            check_call((oh_shape){count, collective, random_bits() % OH_DTYPE_COUNT,
                                  .op = random_bits() % OH_OP_COUNT},
                       call);
}

#define TEST(name) cmocka_unit_test_teardown(name, destroy)

#endif
