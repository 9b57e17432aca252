/* The memory that a team's parent and ranks share. Private to the harness. */
#ifndef TEST_SUPPORT_TEAM_STATE_H
#define TEST_SUPPORT_TEAM_STATE_H

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "test/support/team.h"

typedef enum { RANK_IDLE, RANK_RUNNING, RANK_FAILED, RANK_SKIPPED } rank_phase;

typedef struct {
    sem_t start;
    _Atomic rank_phase phase;
    atomic_bool was_killed;
    pid_t process; /* 0 once reaped, and for all but the first thread of a process */
    uint64_t seeds, addresses, value;
    char message[1024];
    struct {
        rank *self;
        void *argument;
    } driven;
} rank_state;

typedef struct team_state {
    world_spec spec;
    sem_t changed;
    pthread_barrier_t barrier;
    rank_body *body; /* NULL: exit */
    _Alignas(max_align_t) char argument[TEAM_ARGUMENT_BYTES];
    uint64_t identity;
    _Atomic int64_t killed_at_ns;
    atomic_bool was_late; /* the run is to be made again */
    char made_address[ONEHOP_ADDRESS_BYTES];
    onehop_comm *comms[ONEHOP_MAX_RANKS];
    rank_state ranks[ONEHOP_MAX_RANKS];
} team_state;

#endif
