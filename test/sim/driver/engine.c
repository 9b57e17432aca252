#include "engine.h"

#include "base.h"
#include "entry.h"
#include "launch.h"
#include "wakeup.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/param.h>

#define HOST_ABSENCE (20 * MILLISECOND)
#define LAZINESS (100 * MILLISECOND)
#define SHORTEST_SLEEP (MILLISECOND / 20)
#define SLEEP_FOR_WAKEUP (4 * MILLISECOND)
#define LONGEST_SLEEP (16 * MILLISECOND)

enum { PASSES_PER_POLL = 8, STALLED_ODDS = 128, SMALLEST_BUDGET = 256, BUDGET_DOUBLINGS = 9 };

enum { LARGE_GRID_THREADS = 4096, LONGEST_BURST = 128 };

struct waiter {
    const struct operation *operation;
    struct wakeup wakeup;
    LIST_ENTRY(waiter) link;
};

static struct operation **ready; /* references */
static size_t ready_count, ready_capacity;
static LIST_HEAD(, waiter) waiters; /* those that do not run the scheduler */
static bool running;                /* some thread does */
static uint64_t attentions;         /* how often the host has waited */
static uint64_t random_state;
static uint32_t own_news; /* counts turns that may have changed memory */
static struct wakeup background_wakeup;
static bool background_parked;

struct work work_copy(struct work work)
{
    if (work.payload)
        work.payload = duplicate(work.payload, work.payload_bytes);
    if (work.count_copy)
        work.count_copy(work.payload, 1);
    return work;
}

void work_free(const struct work *work)
{
    if (work->count_copy)
        work->count_copy(work->payload, -1);
    free(work->payload);
}

struct operation *operation_create(struct work work)
{
    struct operation *operation = allocate(sizeof *operation);
    operation->references = 1;
    operation->work = work;
    operation->blockers = 1; /* until it is submitted */
    return operation;
}

void operation_release(struct operation *operation)
{
    if (operation && !--operation->references)
        free(operation);
}

void operation_assign(struct operation **slot, struct operation *operation)
{
    if (operation)
        operation->references++;
    operation_release(*slot);
    *slot = operation;
}

static void add_edge(struct operation *operation, struct operation *earlier, bool early)
{
    operation->before = grow(operation->before, operation->before_count, sizeof(void *));
    operation->before[operation->before_count++] = earlier;
    earlier->references++;
    if (early && earlier->triggered)
        return;
    earlier->after = grow(earlier->after, earlier->after_count, sizeof *earlier->after);
    earlier->after[earlier->after_count++] = (struct edge){operation, early};
    operation->blockers++;
}

void operation_follow(struct operation *operation, struct operation *earlier)
{
    if (is_pending(earlier))
        add_edge(operation, earlier, false);
}

void operation_follow_in_stream(struct operation *operation, struct operation *earlier)
{
    if (!is_pending(earlier))
        return;
    bool early = operation->work.launch.programmatic && earlier->work.kind == WORK_KERNEL;
    if (early)
        operation->prerequisite = earlier;
    add_edge(operation, earlier, early);
}

/* Marks all that `operation` depends on as no longer allowed to linger. */
static void want(struct operation *operation)
{
    struct operation **stack = NULL;
    size_t depth = 0;
    size_t pushed = 0;
    for (; operation; operation = depth ? stack[--depth] : NULL) {
        operation->wanted = true;
        for (size_t i = 0; i < operation->before_count; i++) {
            struct operation *earlier = operation->before[i];
            if (earlier->wanted || earlier->done)
                continue;
            earlier->wanted = true;
            stack = grow(stack, pushed++, sizeof(void *));
            stack[depth++] = earlier;
        }
    }
    free(stack);
    if (running)
        wakeup_send(wakeup_own());
}

static void unblock(struct operation *operation)
{
    if (--operation->blockers)
        return;
    if (ready_count == ready_capacity)
        ready = grow(ready, ready_capacity++, sizeof(void *));
    ready[ready_count++] = operation;
    if (operation->work.kind == WORK_LAZY)
        operation->time = now();
}

void operation_submit(struct operation *operation)
{
    operation->references++;
    unblock(operation);
    if (operation->work.kind == WORK_KERNEL)
        want(operation);
    else if (running)
        wakeup_send(wakeup_own());
    if (background_parked)
        wakeup_send(&background_wakeup);
    background_parked = false;
}

/* Returns whether that let an operation start. */
static bool fire_edges(struct operation *operation, bool only_early)
{
    bool fired = false;
    for (size_t i = 0; i < operation->after_count; i++) {
        struct edge *edge = &operation->after[i];
        if (!edge->to || (only_early && !edge->early))
            continue;
        unblock(edge->to);
        edge->to = NULL;
        fired = true;
    }
    return fired;
}

static void complete(struct operation *operation)
{
    operation->done = true;
    operation->time = now();
    fire_edges(operation, false);
    while (operation->before_count)
        operation_release(operation->before[--operation->before_count]);
    free(operation->before);
    free(operation->after);
    work_free(&operation->work);
    for (struct waiter *waiter = LIST_FIRST(&waiters); waiter; waiter = LIST_NEXT(waiter, link))
        if (waiter->operation == operation)
            wakeup_send(&waiter->wakeup);
}

/* Has a resting grid check all that it polls, if any of that may have changed. */
static void alert_on_news(struct operation *operation)
{
    uint32_t news = own_news + wakeup_own()->count;
    if (operation->stalled && (operation->news != news || object_first(HOST_REGISTRATION)))
        ptx_grid_alert(operation->grid);
    operation->news = news;
}

/* Short first turns interleave small kernels finely. Later ones are long, which is cheaper. */
static uint64_t budget_of(uint64_t turn, uint64_t seed)
{
    uint64_t doublings = seed ? (seed >> 8) % 4 + 2 * turn : BUDGET_DOUBLINGS;
    return (uint64_t)SMALLEST_BUDGET << MIN(doublings, BUDGET_DOUBLINGS);
}

/* Large grids that interleave wake each other for every few stores, so they run in bursts. */
static bool take_turn(struct operation *operation, uint64_t seed)
{
    if (operation->grid)
        alert_on_news(operation);
    const uint32_t *grid = operation->work.launch.grid;
    const uint32_t *block = operation->work.launch.block;
    bool large = (uint64_t)grid[0] * grid[1] * block[0] * block[1] > LARGE_GRID_THREADS;
    uint64_t budget = budget_of(operation->turns++, seed);
    uint64_t length = large ? 1 + (seed >> 16) % LONGEST_BURST : 1;
    uint64_t runs = 0;
    while (runs < length && !operation->exited && launch_advance(operation, budget, seed)) {
        runs++;
        driver_yield();
    }
    return runs;
}

static bool advance_kernel(struct operation *operation)
{
    uint64_t dice = machine.seed ? next_random(&random_state) : UINT64_MAX;
    if (!operation->stalled && dice % 4 == 0)
        return true; /* falls behind the others */
    bool progressed = false;
    if (!operation->exited)
        progressed = take_turn(operation, machine.seed ? dice | 1 : 0);
    /* A dependent gets its chance to start early even when the trigger is the exit. */
    if (operation->triggered && fire_edges(operation, true))
        return true;
    if (!operation->exited || is_pending(operation->prerequisite))
        return progressed;
    complete(operation);
    return true;
}

static bool advance(struct operation *operation)
{
    const struct work *work = &operation->work;
    if (work->kind == WORK_KERNEL)
        return advance_kernel(operation);
    if (work->kind == WORK_LAZY && !operation->wanted && now() - operation->time < LAZINESS)
        return false;
    if (work->run && !work->context->fault)
        work->run(work);
    complete(operation);
    return true;
}

/* Gives each ready operation a turn, and returns whether any made progress. */
static bool pass(void)
{
    static bool progressed;
    bool selective = progressed;
    bool skipped = progressed = false;
    size_t count = ready_count;
    for (size_t i = 0; i < count; i++) {
        size_t pick =
            machine.seed && i + 1 < count ? i + next_random(&random_state) % (count - i) : i;
        struct operation *operation = ready[pick];
        ready[pick] = ready[i];
        ready[i] = operation;
        /* While others have work, a stalled grid would mostly find that a little more has come. */
        if (selective && operation->stalled && operation->grid &&
            next_random(&random_state) % STALLED_ODDS) {
            skipped = true;
            continue;
        }
        operation->stalled = !advance(operation);
        progressed |= !operation->stalled;
        own_news += !operation->stalled;
        driver_yield();
    }
    size_t kept = 0;
    for (size_t i = 0; i < ready_count; i++)
        if (ready[i]->done)
            operation_release(ready[i]);
        else
            ready[kept++] = ready[i];
    ready_count = kept;
    return progressed || skipped;
}

static void sleep_unlocked(struct wakeup *wakeup, uint32_t count, int64_t nanoseconds)
{
    driver_unlock();
    wakeup_wait(wakeup, count, nanoseconds);
    driver_lock();
}

static void yield_unlocked(void)
{
    driver_unlock();
    sched_yield();
    driver_lock();
}

/* Whether progress may depend on what sends no wake-up: stores that a grid has delayed, or host
 * memory that other processes may share. */
static bool must_look_soon(void)
{
    for (size_t i = 0; i < ready_count; i++)
        if (ready[i]->grid && ptx_grid_holds_stores(ready[i]->grid))
            return true;
    return object_first(HOST_REGISTRATION);
}

static void hand_over(void)
{
    running = false;
    struct waiter *waiter = LIST_FIRST(&waiters);
    while (waiter && waiter->operation->done)
        waiter = LIST_NEXT(waiter, link);
    if (waiter)
        wakeup_send(&waiter->wakeup);
}

/* Runs until `goal` is done or, without one, until no work is left or a host thread waits. */
static void run(const struct operation *goal)
{
    running = true;
    int64_t sleep = SHORTEST_SLEEP;
    while (goal ? !goal->done : ready_count && LIST_EMPTY(&waiters)) {
        uint32_t count = wakeup_own()->count;
        if (pass()) {
            sleep = SHORTEST_SLEEP;
            continue;
        }
        if (!must_look_soon())
            sleep = MAX(sleep, SLEEP_FOR_WAKEUP);
        /* A deadline and the host's own stores send no wake-up, hence the limit. */
        sleep_unlocked(wakeup_own(), count, sleep);
        if (wakeup_own()->count != count)
            yield_unlocked(); /* with more ranks than cores, let the others deliver too */
        sleep = MIN(2 * sleep, LONGEST_SLEEP);
    }
    hand_over();
}

void engine_wait(struct operation *operation)
{
    if (!is_pending(operation))
        return;
    operation->references++;
    want(operation);
    struct waiter waiter = {.operation = operation};
    LIST_INSERT_HEAD(&waiters, &waiter, link);
    while (running && !operation->done)
        sleep_unlocked(&waiter.wakeup, waiter.wakeup.count, -1);
    LIST_REMOVE(&waiter, link);
    if (!running)
        run(operation);
    attentions++;
    operation_release(operation);
}

bool engine_poll(struct operation *operation)
{
    if (!is_pending(operation))
        return true;
    want(operation);
    bool progressed = false;
    if (!running) {
        running = progressed = true;
        for (int i = 0; i < PASSES_PER_POLL && progressed; i++)
            progressed = pass();
        hand_over();
    }
    if (!progressed)
        yield_unlocked();
    return false;
}

static void *run_in_background(void *unused)
{
    driver_lock();
    for (;;) {
        background_parked = !ready_count;
        while (background_parked)
            sleep_unlocked(&background_wakeup, background_wakeup.count, -1);
        uint64_t seen = attentions;
        sleep_unlocked(&background_wakeup, background_wakeup.count, HOST_ABSENCE);
        if (!running && seen == attentions)
            run(NULL);
    }
    return unused;
}

bool engine_set_up(void)
{
    random_state = machine.seed + ((uint64_t)machine.gpu_of[0] << 32);
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_in_background, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !error && !pthread_detach(thread);
}
