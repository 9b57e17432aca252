/* Fails each call that the library makes to the system, one at a time and on one rank, from the
 * start of creation to the end of teardown. Ranks that fail try again, as a user's would, so a rank
 * that is left waiting shows as a timeout. */
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "test/faults/system/hooks.h"
#include "test/faults/system/setting.h"

typedef struct {
    rank *self;
    const trial *given;
    onehop_config config;
    int victim;
    char point[80];
    bool has_failed;
} life;

/* Only a rank's first error says anything of the fault: later ones may be about other tries. */
static void check_status(life *one, onehop_status status)
{
    const char *error = onehop_last_error();
    char victim[16];

    snprintf(victim, sizeof victim, "rank %d", one->victim);
    bool is_own = one->self->number == one->victim && status < ONEHOP_ERR_TIMEOUT;
    if (status == ONEHOP_ERR_TIMEOUT ||
        (status && !one->has_failed && !is_own && !strstr(error, victim)))
        rank_fail(one->self, "after %s: %s: %s", one->point, onehop_status_string(status), error);
    if (status && !one->has_failed)
        one->given->score->failures++;
    one->has_failed |= status;
}

/* The last message of creation can fail for one rank alone, and the others' next call then fails.
 * So a rank keeps its communicator only if all have one. */
static bool have_all_created(life *one)
{
    atomic_int *created = &one->given->score->created;

    ++*created;
    check_status(one, onehop_barrier(one->self->comm));
    for (int seen = *created; seen < one->self->world_size;)
        if (atomic_compare_exchange_weak(created, &seen, seen - 1))
            return false;
    return true;
}

static void create_until_all_have(life *one)
{
    rank *self = one->self;
    char address[ONEHOP_ADDRESS_BYTES];
    onehop_config config = one->config;

    if (one->given->on.address == AT_A_MADE_ADDRESS) {
        for (onehop_status status; (status = onehop_make_address(address));)
            check_status(one, status);
        config.address = address;
    }
    /* So that rank 0 is always the one that listens at the address. */
    while (self->number && !one->given->score->listening)
        sleep_ms(0);
    for (int tries = 0; tries < 20; tries++) {
        check_status(one, onehop_comm_create(&config, &self->comm));
        if (self->comm && have_all_created(one))
            return;
        CHECK_OK(self, onehop_comm_destroy(self->comm));
    }
    rank_fail(self, "after %s, no new try works: %s", one->point, onehop_last_error());
}

static void live(life *one)
{
    rank *self = one->self;
    bool is_well = true;

    create_until_all_have(one);
    hooks_pause(true);
    rank_meet(self);
    onehop_status status = onehop_barrier(self->comm);
    check_status(one, status);
    for (int number = 0; number < self->world_size; number++)
        is_well &= !rank_share(self, number, status);
    if (is_well)
        check_communicator(self);
    rank_meet(self);
    hooks_pause(false);
    CHECK_OK(self, onehop_comm_destroy(self->comm));
    self->comm = NULL;
}

/* Collective: how many ranks saw an error, or -1 if a life has fewer such calls. */
static int live_with_failure(life *one, hook which, int nth)
{
    rank *self = one->self;
    scoreboard *score = one->given->score;

    snprintf(one->point, sizeof one->point, "failing call %d of %s on rank %d", nth,
             hook_names[which], one->victim);
    one->has_failed = false;
    if (self->number == 0)
        *score = (scoreboard){0};
    rank_meet(self);
    hooks_fail(which, self->number == one->victim ? nth : 0);
    live(one);
    bool reached = hooks_have_failed();
    hooks_fail(which, 0);
    rank_meet(self);
    int failures = score->failures;
    return rank_share(self, one->victim, reached) ? failures : -1;
}

typedef struct {
    int harmless, seen_by_all, seen_by_some;
} tally;

/* The quick sweep takes every call only on the CPU within a host; elsewhere calls 1, 6, 36 and so
 * on, as far as a life without a failure goes. */
static void sweep(life *one, hook which, long usual_calls, holdings *before, tally *counts)
{
    const trial *given = one->given;
    bool takes_all = given->is_long || (!given->on.cuda && given->on.address != AT_A_PORT);

    for (int nth = 1; given->is_long || nth <= usual_calls; nth = takes_all ? nth + 1 : 6 * nth) {
        int failures = live_with_failure(one, which, nth);
        if (failures < 0)
            return;
        counts->harmless += failures == 0;
        counts->seen_by_all += failures == given->on.ranks;
        counts->seen_by_some += failures > 0 && failures < given->on.ranks;
        if (has_abandoned_nccl(one->self))
            *before = holdings_after_a_while(one->self);
        check_holdings(one->self, before, one->point);
    }
}

void fail_each_system_call(rank *self, const void *argument)
{
    const trial *given = argument;
    life one = {self, given, setting_enter(self, &given->on)};
    long usual_calls[HOOK_COUNT];
    tally counts = {0};

    hooks_listening = &given->score->listening;
    live_with_failure(&one, 0, 0);
    for (hook which = 0; which < HOOK_COUNT; which++)
        usual_calls[which] = hooks_calls(which);
    holdings before = settled_holdings(self);

    /* Rank 0 listens at the address. Rank 1 dials it and, in a world of three, is dialled too. */
    for (one.victim = self->cuda && !given->is_long; one.victim < MIN(self->world_size, 2);
         one.victim++)
        for (hook which = 0; which < HOOK_COUNT; which++)
            sweep(&one, which, (long)rank_share(self, one.victim, usual_calls[which]), &before,
                  &counts);
    CHECK(self, counts.harmless && counts.seen_by_all);
    if (self->number == 0)
        printf("%d calls failed: %d did no harm, %d failed all ranks, %d only some\n",
               counts.harmless + counts.seen_by_all + counts.seen_by_some, counts.harmless,
               counts.seen_by_all, counts.seen_by_some);
}
