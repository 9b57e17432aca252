/* The bytes that a rank moves through shared memory, counted by standing between the back end and
 * its kernels. The table that this prints is the one in docs/internals/cpu.md. */
#include <math.h>
#include <stdio.h>
#include <sys/param.h>

#include "test/unit/cpu_ranks.h"

#define MESSAGE_BYTES (2 << 20) /* of the larger buffer */

/* Each rank is a process. */
static const oh_shm *counted;
static const oh_cpu_kernels *real;
static size_t bytes_read, bytes_written;
/* A line that a rank writes goes to the peer's cache, and comes back when the rank reads it. */
static bool is_cached[(1 << 20) / OH_SHM_LINE_BYTES];
static size_t lines_written_uncached;

static void count_if_shared(size_t *total, const char *address, size_t bytes)
{
    const size_t start = (uintptr_t)address - (uintptr_t)counted->memory;

    if (start >= counted->world_size * counted->region_bytes)
        return;
    *total += bytes;
    for (size_t at = start; at < start + bytes && counted->world_size == 2;
         at += OH_SHM_LINE_BYTES) {
        lines_written_uncached += total == &bytes_written && !is_cached[at / OH_SHM_LINE_BYTES];
        is_cached[at / OH_SHM_LINE_BYTES] = total == &bytes_read;
    }
}

static void counted_copy(char *to, const char *from, size_t bytes, bool stream)
{
    count_if_shared(&bytes_read, from, bytes);
    count_if_shared(&bytes_written, to, bytes);
    real->copy(to, from, bytes, stream);
}

static void counted_relay(char *output, char *slot, const char *input, char *input_copy,
                          size_t bytes, bool stream)
{
    if (output)
        count_if_shared(&bytes_read, slot, bytes);
    count_if_shared(&bytes_written, slot, bytes);
    real->relay(output, slot, input, input_copy, bytes, stream);
}

static void counted_sum(const oh_fold *fold)
{
    for (int source = 0; source < fold->count; source++) {
        count_if_shared(&bytes_read, fold->sources[source], fold->bytes);
        if (fold->leave != OH_LEAVE_UNCHANGED)
            count_if_shared(&bytes_written, fold->sources[source], fold->bytes);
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

static void connect_and_count(rank *self)
{
    rank_connect(self);
    counted = shm_of(self);
    real = counted->kernels;
    shm_of(self)->kernels = &counting;
}

/* The most that any rank reads or writes, in messages. */
static double count_traffic(rank *self, collective kind)
{
    const size_t part = MESSAGE_BYTES / sizeof(uint32_t) / self->world_size;
    const uint32_t epoch = counted->epoch;

    bytes_read = bytes_written = 0;
    calls_run(self, &(call){kind, kind == ALL_REDUCE ? part * self->world_size : part, ONEHOP_U32},
              1);
    const size_t headers =
        (size_t)(counted->epoch - epoch) * (self->world_size - 1) * OH_SHM_LINE_BYTES;
    return (double)rank_most(self, MAX(bytes_read, bytes_written) + headers) / MESSAGE_BYTES;
}

/* No algorithm can bring a rank less than the lower bound: all of the message but its own part. */
static void count_each_collective(rank *self, const void *unused)
{
    const collective order[] = {ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL};
    double messages[LENGTH(order)];

    (void)unused;
    connect_and_count(self);
    for (int i = 0; i < LENGTH(order); i++) {
        const double least = (order[i] == ALL_REDUCE ? 2 : 1) * (1 - 1.0 / self->world_size);
        messages[i] = count_traffic(self, order[i]);
        if (messages[i] < least || messages[i] > 1.01 * least)
            rank_fail(self, "%s on %d ranks moves %g messages, not %g", call_kinds[order[i]].name,
                      self->world_size, messages[i], least);
    }
    if (self->number == 0)
        printf("%5d %10.3f %14.3f %10.3f %10.3f\n", self->world_size, messages[0], messages[1],
               messages[2], messages[3]);
}

static void traffic_stays_within_1_percent_of_the_least_possible(void **state)
{
    const int sizes[] = {2, 3, 4, 8, 16, 32, 64};

    (void)state;
    print_message("ranks all-reduce reduce-scatter all-gather all-to-all\n");
    for (int i = 0; i < LENGTH(sizes); i++)
        team_run_once((world_spec){.ranks = sizes[i]}, count_each_collective, NULL, 0);
}

ON_RANKS(the_count_shows_that_one_shot_would_grow_with_the_world, 8)
{
    rank_setenv(self, "ONEHOP_ALGORITHM", "one-shot");
    connect_and_count(self);
    CHECK(self, fabs(count_traffic(self, ALL_REDUCE) - 7) < 0.05);
}

/* Taking a line back from the peer costs twice what reading it does. */
ON_RANKS(a_rank_fills_the_lines_that_it_has_just_read, 2)
{
    const call longer[] = {{ALL_REDUCE, 3584, ONEHOP_U32},
                           {ALL_REDUCE, 153600, ONEHOP_U32},
                           {ALL_GATHER, 76800, ONEHOP_U32},
                           {REDUCE_SCATTER, 76800, ONEHOP_U32},
                           {ALL_TO_ALL, 76800, ONEHOP_U32}};
    const size_t short_counts[] = {0, 2, 24, 256};

    connect_and_count(self);
    for (int i = 0; i < LENGTH(longer) * LENGTH(short_counts); i++) {
        call pair[] = {longer[i / LENGTH(short_counts)],
                       {ALL_GATHER, short_counts[i % LENGTH(short_counts)], ONEHOP_U32}};

        for (int turn = 0; turn < 4; turn++) {
            lines_written_uncached = 0;
            calls_run(self, pair, LENGTH(pair));
        }
        if (lines_written_uncached)
            rank_fail(self, "%s of %zu and a gather of %zu write %zu lines that the peer has",
                      call_kinds[pair[0].kind].name, pair[0].count, pair[1].count,
                      lines_written_uncached);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(traffic_stays_within_1_percent_of_the_least_possible),
        cmocka_unit_test(the_count_shows_that_one_shot_would_grow_with_the_world),
        cmocka_unit_test(a_rank_fills_the_lines_that_it_has_just_read),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
