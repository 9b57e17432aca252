#include "test/support/rank.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "base/clock.h"
#include "test/support/device.h"
#include "test/support/team_state.h"
#include "test/support/values.h"

#define DEFAULT_TIMEOUT_MS 60000

static rank_state *state_of(const rank *self)
{
    return &self->shared->ranks[self->number];
}

/* The parent ends the process, once it has read the message. */
static _Noreturn void end_run(const rank *self, rank_phase phase)
{
    fflush(NULL);
    state_of(self)->phase = phase;
    sem_post(&self->shared->changed);
    for (;;)
        pause();
}

void rank_fail(const rank *self, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(state_of(self)->message, sizeof state_of(self)->message, format, arguments);
    va_end(arguments);
    end_run(self, RANK_FAILED);
}

void rank_skip(const rank *self, const char *reason)
{
    snprintf(state_of(self)->message, sizeof state_of(self)->message, "%s", reason);
    end_run(self, RANK_SKIPPED);
}

void rank_check_status(const rank *self, const char *file, int line, onehop_status actual,
                       onehop_status expected, const char *const *words)
{
    if (actual != expected)
        rank_fail(self, "%s:%d: expected \"%s\", got \"%s\": %s", file, line,
                  onehop_status_string(expected), onehop_status_string(actual),
                  actual ? onehop_last_error() : "no error");
    for (; *words; words++)
        if (!strcasestr(onehop_last_error(), *words))
            rank_fail(self, "%s:%d: the error does not say \"%s\": %s", file, line, *words,
                      onehop_last_error());
}

void rank_meet(const rank *self)
{
    pthread_barrier_wait(&self->shared->barrier);
}

uint64_t rank_share(const rank *self, int from, uint64_t value)
{
    return rank_most(self, self->number == from ? value : 0);
}

uint64_t rank_most(const rank *self, uint64_t value)
{
    state_of(self)->value = value;
    rank_meet(self);
    for (int number = 0; number < self->world_size; number++)
        value = MAX(value, self->shared->ranks[number].value);
    rank_meet(self);
    return value;
}

void rank_setenv(const rank *self, const char *name, const char *value)
{
    rank_meet(self);
    if (self->layout == LAYOUT_PROCESSES || self->number == 0)
        CHECK(self, (value ? setenv(name, value, 1) : unsetenv(name)) == 0);
    rank_meet(self);
}

uint64_t rank_next_seed(const rank *self)
{
    return scramble(scramble(self->shared->spec.seed) + state_of(self)->seeds++);
}

static const char *fresh_address(const rank *self)
{
    static _Thread_local char name[ONEHOP_ADDRESS_BYTES];
    team_state *shared = self->shared;

    if (shared->spec.hosts <= 1) {
        snprintf(name, sizeof name, "test-%" PRIx64 "-%" PRIu64, shared->identity,
                 state_of(self)->addresses++);
        return name;
    }
    rank_meet(self);
    if (self->number == 0)
        CHECK_OK(self, onehop_make_address(shared->made_address));
    rank_meet(self);
    return shared->made_address;
}

onehop_config rank_config(rank *self)
{
    const world_spec *spec = &self->shared->spec;
    onehop_config config = ONEHOP_CONFIG_INIT;

    device_open(self, spec->hosts > 1 ? self->number % (spec->ranks / spec->hosts) : self->number);
    config.rank = self->number;
    config.world_size = self->world_size;
    config.address = fresh_address(self);
    config.device = self->device;
    config.timeout_ms = spec->timeout_ms ?: DEFAULT_TIMEOUT_MS;
    config.fallback = ONEHOP_FALLBACK_NEVER;
    config.max_buffer_bytes = spec->max_buffer_bytes;
    return config;
}

static onehop_status create_from_one_thread(rank *self, const onehop_config *config)
{
    int devices[ONEHOP_MAX_RANKS];
    onehop_status status = ONEHOP_OK;

    for (int number = 0; number < self->world_size; number++)
        devices[number] = (int)rank_share(self, number, config->device);
    if (self->number == 0)
        status = onehop_comm_create_all(config, self->world_size, devices, self->shared->comms);
    status = (onehop_status)rank_share(self, 0, status);
    self->comm = status ? NULL : self->shared->comms[self->number];
    return status;
}

onehop_status rank_try_connect(rank *self, const onehop_config *config)
{
    rank_disconnect(self);
    onehop_status status = self->layout == LAYOUT_ONE_THREAD
                               ? create_from_one_thread(self, config)
                               : onehop_comm_create(config, &self->comm);
    rank_meet(self);
    return status;
}

void rank_connect(rank *self)
{
    onehop_config config = rank_config(self);

    CHECK_OK(self, rank_try_connect(self, &config));
}

void rank_disconnect(rank *self)
{
    /* One after another where one thread would: no destroy may wait for a peer's. */
    int turns = self->layout == LAYOUT_ONE_THREAD ? self->world_size : 1;

    rank_meet(self);
    for (int turn = 0; turn < turns; turn++) {
        if (turn == self->number % turns)
            CHECK_OK(self, onehop_comm_destroy(self->comm));
        rank_meet(self);
    }
    self->comm = NULL;
}

void rank_leave(rank *self)
{
    CHECK_OK(self, onehop_comm_destroy(self->comm));
    self->comm = NULL;
}

onehop_info rank_info(const rank *self)
{
    onehop_info info = ONEHOP_INFO_INIT;

    CHECK_OK(self, onehop_comm_info(self->comm, &info));
    return info;
}

onehop_status rank_await_failure(const rank *self)
{
    while (onehop_comm_status(self->comm) == ONEHOP_OK)
        sleep_ms(1);
    return onehop_comm_status(self->comm);
}

const char *rank_name(int number)
{
    static _Thread_local char name[24];

    snprintf(name, sizeof name, "rank %d", number);
    return name;
}

rank rank_twin(const rank *self, bool cuda)
{
    bool needs_own_thread = !cuda && self->layout == LAYOUT_ONE_THREAD;

    return (rank){self->number, self->world_size, cuda,
                  needs_own_thread ? LAYOUT_THREADS : self->layout, .shared = self->shared};
}

void rank_drive(rank *self, rank_action *action, void *argument)
{
    if (self->layout != LAYOUT_ONE_THREAD) {
        action(self, argument);
        return;
    }
    state_of(self)->driven.self = self;
    state_of(self)->driven.argument = argument;
    rank_meet(self);
    if (self->number == 0) {
        CHECK_OK(self, onehop_group_start());
        for (rank_state *each = self->shared->ranks; each < self->shared->ranks + self->world_size;
             each++)
            action(each->driven.self, each->driven.argument);
        CHECK_OK(self, onehop_group_end());
    }
    rank_meet(self);
}

pid_t rank_process(const rank *self, int peer)
{
    pid_t process = self->shared->ranks[peer].process;

    CHECK(self, self->layout == LAYOUT_PROCESSES && process > 0);
    return process;
}

void rank_kill(const rank *self, int peer)
{
    self->shared->ranks[peer].was_killed = true;
    self->shared->killed_at_ns = oh_now_ns();
    CHECK(self, kill(rank_process(self, peer), SIGKILL) == 0);
}

void rank_exit(const rank *self)
{
    self->shared->ranks[self->number].was_killed = true;
    exit(0);
}

void sleep_ms(int ms)
{
    struct timespec left = {ms / 1000, ms % 1000 * 1000000L};

    while (nanosleep(&left, &left))
        continue;
}
