#include "test/support/survivors.h"

#include <stdio.h>

#include "base/clock.h"
#include "test/support/team_state.h"

#define PROMPT_MS 1000

void check_death_was_prompt(const rank *self)
{
    double ms = (double)(oh_now_ns() - self->shared->killed_at_ns) / 1e6;

    printf("rank %d heard of the death after %.1f ms\n", self->number, ms);
    fflush(stdout);
    if (ms >= PROMPT_MS)
        self->shared->was_late = true;
}

void go_on_without(rank *self, int victim, onehop_config config, call one)
{
    CHECK_OK(self, onehop_comm_destroy(self->comm));
    self->comm = NULL;

    rank renumbered = *self;
    config.rank = renumbered.number -= self->number > victim;
    config.world_size = --renumbered.world_size;
    CHECK_OK(self, onehop_comm_create(&config, &renumbered.comm));
    one.seed++;
    call_place(&renumbered, &one, one.memory);
    call_fill(&renumbered, &one);
    CHECK_OK(self, call_start(&renumbered, &one));
    calls_check(&renumbered, &one, 1);
    CHECK_OK(self, onehop_barrier(renumbered.comm));
    CHECK_OK(self, onehop_comm_destroy(renumbered.comm));
}
