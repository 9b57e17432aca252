/* One rank of a test: what a body given to team_run works with.
 *
 * A rank starts bare, so a body may set the environment before the driver reads it. Functions
 * marked "collective" are called by every rank, with no kernel still waiting for a launch. */
#ifndef TEST_SUPPORT_RANK_H
#define TEST_SUPPORT_RANK_H

#include <stdbool.h>
#include <sys/types.h>

#include "onehop.h"

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

typedef enum {
    LAYOUT_PROCESSES,
    LAYOUT_THREADS,
    /* Threads too, but one of them creates every communicator and makes every call, in groups. */
    LAYOUT_ONE_THREAD
} rank_layout;

typedef struct {
    int ranks;
    bool cuda;
    rank_layout layout;
    int hosts;               /* above 1: simulated hosts of equal size, which meet over loopback */
    size_t max_buffer_bytes; /* 0: the library's default */
    int timeout_ms;          /* the communicators'; 0: a minute */
    int deadline_s;          /* of one run; 0: five minutes */
    uint64_t seed;           /* of the inputs */
} world_spec;

typedef struct {
    int number, world_size;
    bool cuda;
    rank_layout layout;
    onehop_comm *comm;

    /* Set by device_open. */
    int device;
    void *stream;
    void *staging;
    char *arena;
    size_t arena_bytes;

    struct team_state *shared;
} rank;

/* End the run on all ranks. The message is printed after "rank 3: ". */
_Noreturn void rank_fail(const rank *self, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
_Noreturn void rank_skip(const rank *self, const char *reason);

#define CHECK(self, condition)                                                                     \
    ((condition) ? (void)0 : rank_fail(self, "%s:%d: not true: %s", __FILE__, __LINE__, #condition))

/* `expression` gives `status`, and the last error holds each of the strings that follow. */
#define CHECK_STATUS(self, expression, status, ...)                                                \
    rank_check_status(self, __FILE__, __LINE__, expression, status,                                \
                      (const char *const[]){"", ##__VA_ARGS__, NULL})
#define CHECK_OK(self, expression) CHECK_STATUS(self, expression, ONEHOP_OK)
void rank_check_status(const rank *self, const char *file, int line, onehop_status actual,
                       onehop_status expected, const char *const *words);

/* Collective: a barrier of the harness's own. */
void rank_meet(const rank *self);
/* Collective: rank `from`'s value. */
uint64_t rank_share(const rank *self, int from, uint64_t value);
/* Collective: the largest of the ranks' values. */
uint64_t rank_most(const rank *self, uint64_t value);
/* Collective: sets a variable, or unsets it with NULL. Ranks of one process get rank 0's value. */
void rank_setenv(const rank *self, const char *name, const char *value);
/* A new number on each call; ranks that call it in step get the same ones. */
uint64_t rank_next_seed(const rank *self);

/* Collective: opens the device, and gives the spec's config with a fresh address. */
onehop_config rank_config(rank *self);
/* Collective: destroys self->comm if there is one, and creates it from `config`. */
onehop_status rank_try_connect(rank *self, const onehop_config *config);
/* Collective: the same from rank_config, which must work. */
void rank_connect(rank *self);
/* Collective: aborts nothing, and destroys self->comm if there is one. */
void rank_disconnect(rank *self);
/* Destroys self->comm at once, whatever the peers are doing. */
void rank_leave(rank *self);
onehop_info rank_info(const rank *self);

/* Waits until the communicator has failed, as a rank that makes no call must, and gives the error.
 */
onehop_status rank_await_failure(const rank *self);
/* "rank 3", valid until this thread's next use. */
const char *rank_name(int number);

/* This rank again, with a communicator, stream and memory of its own once connected.
 * End it with rank_disconnect and device_close. */
rank rank_twin(const rank *self, bool cuda);

/* Runs `action` for this rank. With LAYOUT_ONE_THREAD it is collective: rank 0's thread runs it for
 * every rank within one group. */
typedef void rank_action(rank *self, void *argument);
void rank_drive(rank *self, rank_action *action, void *argument);

/* For LAYOUT_PROCESSES. After a kill, which the team then expects, nothing collective may follow.
 */
pid_t rank_process(const rank *self, int peer);
void rank_kill(const rank *self, int peer);
/* Ends this rank's process by exit(), with no clean-up. The others go on as after a kill. */
_Noreturn void rank_exit(const rank *self);

void sleep_ms(int ms);

#endif
