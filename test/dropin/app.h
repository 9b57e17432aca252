/* An NCCL program that knows nothing of onehop. A scenario checks its own results, and prints what
 * NCCL answers, so that runs with and without the drop-in can be compared. */
#ifndef TEST_DROPIN_APP_H
#define TEST_DROPIN_APP_H

#include <cuda.h>
#include <nccl.h>
#include <stdbool.h>
#include <stdio.h>

#define MOST_RANKS 8
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

void fail(const char *file, int line, const char *what, long value) __attribute__((noreturn));
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, 0))
#define ZERO(call)                                                                                 \
    do {                                                                                           \
        long code = (call);                                                                        \
        if (code)                                                                                  \
            fail(__FILE__, __LINE__, #call, code);                                                 \
    } while (0)
#define SHOW(call) printf("%s: %d\n", #call, (int)(call))

typedef struct {
    ncclComm_t comm;
    int rank, size, device;
    CUcontext context;
    CUstream stream;
} rank;

/* The ranks of one communicator that are in this process. */
typedef struct {
    int count;
    rank ranks[MOST_RANKS];
} team;
/* Over the ranks of a team, as `self`. */
#define foreach(all) for (rank *self = (all)->ranks; self < (all)->ranks + (all)->count; self++)

/* From the command line: how communicators are made and ended. */
extern const char *making, *ending;
bool is_blocking(void);

/* life.c */
void team_make(team *all);
void team_end(team *all);
/* After a split or the like, with its result. A non-blocking parent gives the handles only when it
 * has itself settled. */
void team_adopt(const team *parent, team *children, ncclResult_t result);
/* Fills in a rank from its communicator, once that is ready. */
void rank_describe(rank *self);
/* Unless `result` is an error, polls the communicators until none is in progress. */
ncclResult_t settle(const team *all, ncclResult_t result);

/* main.c. Between processes, by files: the first rank's `bytes`, and a barrier. */
extern int first_rank, world_size, ranks_here;
void share(void *data, size_t bytes);
void meet(void);
/* Waits until another process has written `text` to its log. */
void await_log(int process, const char *text);
CUcontext context_of(int device);
CUstream new_stream(const rank *self);

/* calls.c. Buffers are pinned, so the host fills and checks them with no CUDA call. The values are
 * small whole numbers that differ by rank and by call, so every order of summing is exact. */
typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL } collective;
typedef struct {
    collective kind;
    size_t count;
    bool in_place;
    int root, salt;
    float *send, *recv;
} call;

void buffers_open(void);
float *floats(size_t count);
void *on_device(const void *host);
float value(int owner, int salt, size_t index);
float sum_of_values(int size, int salt, size_t index);

void call_fill(call *one, const rank *self, int salt);
ncclResult_t call_issue(const call *one, const rank *self, CUstream stream);
void call_check(const call *one, const rank *self);

call start_sum(const rank *self, size_t count);

/* Makes and checks one call on every rank, in a group if the process has several. */
void team_call(const team *all, call one);
/* An all-reduce, an all-gather and a reduce-scatter. */
void team_exercise(const team *all);
void team_wait(const team *all);

/* streams.c */
CUgraphExec end_capture(CUstream stream);

/* failures.c. Enqueues what a program does with a result, and gives a flag that this clears. */
const volatile float *use_result(const rank *self);
/* Polls, as a framework's watchdog does, and prints the error. */
void await_error(const rank *self);

/* Scenarios. Each is given the world, which is ended afterwards unless it has no ranks left. */
/* clang-format off */
#define SCENARIOS(X) \
    X(exercise) X(nothing) X(tour) \
    X(answers) X(sizes) X(moves) X(same_bits_at_any_size) X(nans) X(configured) \
    X(splits) X(shrinks) X(uneven_shrinks) X(grows) X(dozens) X(reset_device) X(forks) \
    X(sleeps) X(uses_while_suspended) X(resumes_twice) X(suspends_twice_in_a_group) \
    X(sleeps_and_wakes_in_a_group) X(all_to_all_meets_sends) \
    X(nested_groups) X(mixed_groups) X(crossed_groups) X(spoiled_groups) X(many_groups) \
    X(streams) X(watched_streams) X(graphs) X(one_graph) X(end_in_capture) \
    X(peer_dies) X(peer_exits) X(unread_failure) X(ranks_disagree) X(peer_is_late) \
    X(peer_is_late_for_nccl) X(sizes_disagree) X(peer_never_calls) X(shrink_after_death) \
    X(null_on_one_rank) X(bad_type_on_one_rank) X(null_in_a_group) X(null_in_a_graph) \
    X(refused_on_all_ranks) \
    X(abort_waiting) X(abort_when_done) X(abort_creation) X(abort_in_group) X(abort_in_finalize) \
    X(revoke_two) X(replay_after_revoke) X(replay_after_abort)
/* clang-format on */
#define DECLARE(name) void name(team *world);
SCENARIOS(DECLARE)

#endif
