/* What must hold for the ranks that outlive another. Nothing here is collective. */
#ifndef TEST_SUPPORT_SURVIVORS_H
#define TEST_SUPPORT_SURVIVORS_H

#include "test/support/call.h"

/* For a rank that has just heard of the latest rank_kill: prints how long that took, which must be
 * under a second. A busy machine can hold up any one try, so the team makes a few. */
void check_death_was_prompt(const rank *self);

/* Destroys self->comm. The survivors then join again at the address of `config`, which was made
 * before the death, and make the call, which was placed before it. They end with no communicator.
 */
void go_on_without(rank *self, int victim, onehop_config config, call one);

#endif
