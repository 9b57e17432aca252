/* Ranks as threads of the test. cmocka's assertions are for the main thread, so a rank notes its
 * first broken expectation, and run_ranks reports it. */
#ifndef OH_TEST_BOOTSTRAP_RANKS_H
#define OH_TEST_BOOTSTRAP_RANKS_H

#include <dirent.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/error.h"
#include "team/team.h"

typedef struct test_rank {
    int rank, world_size;
    char address[ONEHOP_ADDRESS_BYTES];
    oh_settings settings;
    int64_t join_timeout_ms;
    const char *terms;

    oh_team *team;
    onehop_status status; /* of joining */
    char error[OH_MESSAGE_BYTES];

    pthread_t thread;
    void (*body)(struct test_rank *);
    char broken[2 * OH_MESSAGE_BYTES];
} test_rank;

static test_rank ranks[ONEHOP_MAX_RANKS];

#define EXPECT(self, condition) expect(self, condition, #condition, __LINE__)

static inline void expect(test_rank *self, bool holds, const char *condition, int line)
{
    if (!holds && !self->broken[0])
        snprintf(self->broken, sizeof self->broken, "line %d: %s (last error: %s)", line, condition,
                 onehop_last_error());
}

/* With several hosts, rank r is on host r % hosts, and they meet over TCP. */
static inline void plan_ranks(int count, int hosts)
{
    char address[ONEHOP_ADDRESS_BYTES];

    assert_int_equal(hosts > 1 ? onehop_make_address(address) : onehop_make_local_address(address),
                     ONEHOP_OK);
    for (int rank = 0; rank < count; rank++) {
        test_rank *one = &ranks[rank];

        *one = (test_rank){.rank = rank, .world_size = count, .terms = "the test back end"};
        memcpy(one->address, address, sizeof address);
        assert_int_equal(oh_settings_read(&one->settings), ONEHOP_OK);
        if (hosts > 1)
            snprintf(one->settings.host_id, sizeof one->settings.host_id, "%d", rank % hosts);
    }
}

static inline void join_rank(test_rank *self)
{
    const oh_join join = {self->rank,      self->world_size, self->address,
                          &self->settings, self->terms,      .timeout_ms = self->join_timeout_ms};

    self->status = oh_team_join(&join, &self->team);
    snprintf(self->error, sizeof self->error, "%s", onehop_last_error());
}

static inline void leave_rank(test_rank *self)
{
    oh_team_close(self->team);
    self->team = NULL;
}

static inline void *rank_thread(void *argument)
{
    test_rank *self = argument;

    self->body(self);
    return NULL;
}

static inline void start_rank(test_rank *one, void (*body)(test_rank *))
{
    one->body = body;
    assert_int_equal(pthread_create(&one->thread, NULL, rank_thread, one), 0);
}

static inline void finish_ranks(int count)
{
    for (int i = 0; i < count; i++)
        pthread_join(ranks[i].thread, NULL);
    for (int i = 0; i < count; i++)
        if (ranks[i].broken[0])
            fail_msg("rank %d, %s", ranks[i].rank, ranks[i].broken);
}

static inline void run_ranks(int count, void (*body)(test_rank *))
{
    for (int i = 0; i < count; i++)
        start_rank(&ranks[i], body);
    finish_ranks(count);
}

static inline void join_ranks(int count)
{
    run_ranks(count, join_rank);
    for (int i = 0; i < count; i++)
        if (ranks[i].status)
            fail_msg("rank %d: %s", ranks[i].rank, ranks[i].error);
}

static inline void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("\"%s\" does not contain \"%s\"", text, part);
}

static inline int count_descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    int count = 0;

    while (directory && readdir(directory))
        count++;
    if (directory)
        closedir(directory);
    return count;
}

static int descriptors_before;

static inline int set_up_ranks(void **state)
{
    (void)state;
    clearenv();
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    setenv("ONEHOP_TIMEOUT", "30s", 1);
    setenv("ONEHOP_LOG", "off", 1);
    descriptors_before = count_descriptors();
    return 0;
}

/* So every test also shows that nothing is left open. */
static inline int tear_down_ranks(void **state)
{
    (void)state;
    for (int i = 0; i < ONEHOP_MAX_RANKS; i++)
        leave_rank(&ranks[i]);
    assert_int_equal(count_descriptors(), descriptors_before);
    return 0;
}

#define RANKS_TEST(test) cmocka_unit_test_setup_teardown(test, set_up_ranks, tear_down_ranks)

#endif
