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
CUcontext context_of(int device);
CUstream new_stream(const rank *self);

/* calls.c. Buffers are pinned, so the host fills and checks them with no CUDA call. The values are
 * small whole numbers that differ by rank and by call, so every order of summing is exact. */
typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER } collective;
typedef struct {
    collective kind;
    size_t count;
    bool in_place;
    int salt;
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
/* One of each collective. */
void team_exercise(const team *all);
void team_wait(const team *all);

/* streams.c */
CUgraphExec end_capture(CUstream stream);

/* Scenarios. Each is given the world, which is ended afterwards unless it has no ranks left. */
typedef void scenario(team *world);
scenario answers, sizes, splits, shrinks, dozens, nested_groups, mixed_groups, crossed_groups,
    spoiled_groups, many_groups, streams, graphs, one_graph, peer_never_calls, end_in_capture,
    peer_dies, ranks_disagree, peer_is_late, abort_spinning, abort_when_done, shrink_after_death,
    abort_creation, revoke_two, replay_after_revoke, abort_in_group, abort_in_finalize,
    uneven_shrinks, watched_streams, configured, grows;

#endif
