/* Starts ranks from a cmocka test, and runs one function on all of them.
 *
 * The ranks live in forked processes, so the test's own process must never open the CUDA driver.
 * They stay up between runs, with their contexts and communicators, until a run fails, a rank is
 * killed or the team is stopped. */
#ifndef TEST_SUPPORT_TEAM_H
#define TEST_SUPPORT_TEAM_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "test/support/rank.h"

#define TEAM_ARGUMENT_BYTES 1024

typedef struct {
    world_spec spec;           /* read when the ranks start */
    struct team_state *shared; /* NULL while they are down */
} team;

typedef void rank_body(rank *self, const void *argument);

/* Runs `body` on every rank with a copy of `argument`, whose pointers may lead only to constants.
 * Fails the cmocka test if a rank fails, crashes or outlasts the spec's deadline, and skips it if a
 * rank asks for that. Ranks inherit the environment as it is when they start. */
void team_run(team *ranks, rank_body *body, const void *argument, size_t bytes);

/* Has the ranks clean up and exit, and fails the test if one does not. */
void team_stop(team *ranks);

/* One run on a team of its own. */
void team_run_once(world_spec spec, rank_body *body, const void *argument, size_t bytes);

#endif
