/* Ranks of the stand-in NCCL, all in this process unless a test says otherwise. */
#ifndef SIM_TESTS_NCCL_SUPPORT_H
#define SIM_TESTS_NCCL_SUPPORT_H

#include "support.h"

#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>

#define GIVES(result, call) assert_int_equal(call, nccl##result)
#define WORKS(call) GIVES(Success, call)

enum { MOST_RANKS = 8 };

struct rank {
    ncclComm_t comm;
    CUcontext context;
    CUstream stream;
    void *in, *out;
};

extern struct rank ranks[MOST_RANKS];
extern int rank_count;

/* Runs its statement for each rank `r`, inside one group. */
#define IN_GROUP(statement)                                                                        \
    do {                                                                                           \
        WORKS(ncclGroupStart());                                                                   \
        for (struct rank *r = ranks; r < ranks + rank_count; r++)                                  \
            WORKS(statement);                                                                      \
        WORKS(ncclGroupEnd());                                                                     \
    } while (0)

/* Gives a rank its device, a stream and two buffers, and leaves the device current. */
void equip(struct rank *rank, int device, size_t bytes);
void open_ranks(int count, size_t bytes);

/* Two or more ranks whose ring is connected, and whose input is the int32 `1 + rank`. */
void open_connected_ranks(int count);

void put(const struct rank *rank, const void *data, size_t bytes); /* into `in` */
void get(const struct rank *rank, void *data, size_t bytes); /* from `out`, once it is there */
int32_t first_word(const struct rank *rank);

ncclResult_t sum_one(const struct rank *rank); /* an all-reduce of one int32 */
ncclResult_t settled(ncclComm_t comm);         /* its state, once that is not ncclInProgress */

/* A call in another thread, to see that it blocks and what releases it. */
struct errand {
    ncclResult_t (*call)(void);
    pthread_t thread;
    atomic_bool returned;
    ncclResult_t result;
};

void start_blocked(struct errand *errand, ncclResult_t (*call)(void));
ncclResult_t result_of(struct errand *errand);

#endif
