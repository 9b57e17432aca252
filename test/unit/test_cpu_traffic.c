/* The bytes that a rank moves through shared memory, counted by standing between the back end and
 * its kernels. The table that this prints is the one in docs/cpu.md. */
#include <sys/resource.h>

#include "test/unit/cpu_world.h"

#define MESSAGE_BYTES (2 << 20) /* of the larger buffer */

typedef struct {
    size_t read, written;
} traffic;

static const oh_cpu_kernels *real;
static traffic moved[ONEHOP_MAX_RANKS];
static _Thread_local int own_rank;

static void tally(size_t *total, const char *address, size_t bytes)
{
    const oh_shm *shm = shm_of(own_rank);

    if ((uintptr_t)address - (uintptr_t)shm->memory < world_size * shm->region_bytes)
        *total += bytes;
}

static void counted_copy(char *to, const char *from, size_t bytes, bool stream)
{
    tally(&moved[own_rank].read, from, bytes);
    tally(&moved[own_rank].written, to, bytes);
    real->copy(to, from, bytes, stream);
}

static void counted_relay(char *output, char *slot, const char *input, size_t bytes, bool stream)
{
    tally(&moved[own_rank].read, slot, bytes);
    tally(&moved[own_rank].written, slot, bytes);
    real->relay(output, slot, input, bytes, stream);
}

static void counted_sum(const oh_fold *fold)
{
    for (int source = 0; source < fold->count; source++) {
        tally(&moved[own_rank].read, fold->sources[source], fold->bytes);
        if (fold->leave != OH_LEAVE_UNCHANGED)
            tally(&moved[own_rank].written, fold->sources[source], fold->bytes);
    }
    real->fold[ONEHOP_U32][ONEHOP_SUM](fold);
}

/* Any other kernel is null, so nothing can pass uncounted. */
static const oh_cpu_kernels counting = {
    .name = "counting",
    .fold[ONEHOP_U32][ONEHOP_SUM] = counted_sum,
    .copy = counted_copy,
    .relay = counted_relay,
};

static void counted_call(member *self)
{
    own_rank = self->config.rank;
    oh_shm *shm = shm_of(own_rank);
    const uint32_t epoch = shm->epoch;

    moved[own_rank] = (traffic){0};
    shm->kernels = &counting;
    call(self);
    const size_t headers = (size_t)(shm->epoch - epoch) * (world_size - 1) * OH_SHM_LINE_BYTES;
    moved[own_rank].read += headers;
    moved[own_rank].written += headers;
}

/* Rank r's input at index i is i + r. */
static uint32_t expected_at(oh_collective collective, int rank, size_t count, size_t index)
{
    if (collective == OH_ALL_GATHER)
        return index % count + index / count;
    const size_t first = collective == OH_REDUCE_SCATTER ? rank * count : 0;
    return world_size * (first + index) + world_size * (world_size - 1) / 2;
}

/* The most that any rank reads or writes, in messages. */
static double count_traffic(oh_collective collective)
{
    static uint32_t send[MESSAGE_BYTES / sizeof(uint32_t) + ONEHOP_MAX_RANKS];
    const size_t part = MESSAGE_BYTES / sizeof *send / world_size;
    const size_t count = collective == OH_ALL_REDUCE ? part * world_size : part;
    const size_t recv_count = collective == OH_REDUCE_SCATTER ? part : part * world_size;
    size_t most = 0;

    for (size_t i = 0; i < sizeof send / sizeof *send; i++)
        send[i] = i;
    for (int rank = 0; rank < world_size; rank++) {
        world[rank].shape = (oh_shape){count, collective, ONEHOP_U32, .op = ONEHOP_SUM};
        world[rank].send = (char *)(send + rank);
        world[rank].recv = malloc(recv_count * oh_dtype_bytes(ONEHOP_U32));
    }
    on_every_rank(counted_call, ONEHOP_OK);
    for (int rank = 0; rank < world_size; rank++) {
        for (size_t i = 0; i < recv_count; i += 61)
            assert_int_equal(((uint32_t *)world[rank].recv)[i],
                             expected_at(collective, rank, count, i));
        free(world[rank].recv);
        most = moved[rank].read > most ? moved[rank].read : most;
        most = moved[rank].written > most ? moved[rank].written : most;
    }
    return (double)most / MESSAGE_BYTES;
}

/* No algorithm can bring a rank less than the lower bound: all of the message but its own part. */
static void traffic_stays_within_1_percent_of_the_least_possible(void **state)
{
    const int sizes[] = {2, 3, 4, 8, 16, 32, 64};
    const oh_collective order[] = {OH_ALL_REDUCE, OH_REDUCE_SCATTER, OH_ALL_GATHER};

    print_message("ranks all-reduce reduce-scatter all-gather\n");
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        double messages[3];

        create(sizes[i], 0, ONEHOP_OK);
        real = shm_of(0)->kernels;
        for (int j = 0; j < 3; j++) {
            const double least = (order[j] == OH_ALL_REDUCE ? 2 : 1) * (1 - 1.0 / world_size);
            messages[j] = count_traffic(order[j]);
            if (messages[j] < least || messages[j] > 1.01 * least)
                fail_msg("%s on %d ranks moves %g messages, not %g", oh_collective_name(order[j]),
                         world_size, messages[j], least);
        }
        print_message("%5d %10.3f %14.3f %10.3f\n", world_size, messages[0], messages[1],
                      messages[2]);
        destroy(state);
    }
}

static void the_count_shows_that_one_shot_would_grow_with_the_world(void **state)
{
    (void)state;
    setenv("ONEHOP_ALGORITHM", "one-shot", 1);
    create(8, 0, ONEHOP_OK);
    real = shm_of(0)->kernels;
    assert_float_equal(count_traffic(OH_ALL_REDUCE), 7, 0.05);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(traffic_stays_within_1_percent_of_the_least_possible),
        TEST(the_count_shows_that_one_shot_would_grow_with_the_world),
    };
    struct rlimit files;

    /* Every rank's sockets are in this one process. */
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    return cmocka_run_group_tests(tests, NULL, NULL);
}
