#include "bench/compare/rounds.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/clock.h"

#define BATCH_NS 4e5
/* Work of this size, or with a batch this long, gets few rounds. */
#define LARGE_BYTES (32 << 20)
#define SLOW_BATCH_NS 2e7
#define FEW_ROUNDS 5
/* In a round. */
#define FEWEST_SINGLE_CALLS 5
#define MOST_SINGLE_CALLS 200

typedef struct {
    double ns[MOST_ROUNDS * MOST_SINGLE_CALLS];
    int count;
} samples;

typedef struct {
    const work *job;
    void (*call)(const work *); /* NULL: only rewrite */
    bool rewrite;
    int calls;
    bool slow;
} batch;

static void make_calls(const batch *one, int calls)
{
    for (int call = 0; call < calls; call++) {
        if (one->rewrite)
            rewrite_input(one->job);
        if (one->call)
            one->call(one->job);
    }
}

/* Nanoseconds a call, from the first rank's start to the last one's end. Untimed calls come first,
 * to warm the caches. */
static double time_batch(const batch *one)
{
    int64_t span[2];

    if (!one->rewrite)
        rewrite_input(one->job);
    make_calls(one, (one->calls + 3) / 4);
    keep_greatest(NULL, 0);
    span[0] = -oh_now_ns();
    make_calls(one, one->calls);
    span[1] = oh_now_ns();
    keep_greatest(span, 2);
    return (double)(span[1] + span[0]) / one->calls;
}

/* Ranks that share a core start and end in turn, so their batches must be longer. */
static batch size_batch(const work *job, void (*call)(const work *), bool rewrite)
{
    const double least_ns = BATCH_NS * (world_size > cores ? 10 : 1);
    batch one = {job, call, rewrite, 1, true};

    /* Two long batches in a row, since one may only have been interrupted. */
    for (int long_batches = 0; long_batches < 2 && job->bytes < LARGE_BYTES;) {
        const double time = time_batch(&one) * one.calls;
        one.slow = time >= SLOW_BATCH_NS;
        if (time >= least_ns) {
            long_batches++;
        } else {
            long_batches = 0;
            one.calls *= 2;
        }
    }
    return one;
}

static int by_value(const void *left, const void *right)
{
    const double *a = left;
    const double *b = right;

    return (*a > *b) - (*a < *b);
}

static double median(const double *values, int count)
{
    double sorted[MOST_ROUNDS];

    memcpy(sorted, values, count * sizeof *values);
    qsort(sorted, count, sizeof *sorted, by_value);
    return sorted[count / 2];
}

/* Adds the times of single calls to `times`, each with one reading of the clock. */
static void time_singly(const batch *one, samples *times)
{
    keep_greatest(NULL, 0);
    for (int call = 0; call < MIN(MAX(one->calls, FEWEST_SINGLE_CALLS), MOST_SINGLE_CALLS);
         call++) {
        if (one->rewrite)
            rewrite_input(one->job);
        const int64_t start = oh_now_ns();
        one->call(one->job);
        times->ns[times->count++] = (double)(oh_now_ns() - start);
    }
}

/* Of fewer than 100 calls, it is the slowest. */
static int64_t percentile_99(samples *times)
{
    qsort(times->ns, times->count, sizeof *times->ns, by_value);
    int64_t highest = (int64_t)times->ns[(times->count * 99 + 99) / 100 - 1];
    keep_greatest(&highest, 1);
    return highest;
}

void run_rounds(contender *contenders, int count, bool rewrite)
{
    static samples singles[MOST_CONTENDERS];
    int rounds = MOST_ROUNDS;
    batch calls[MOST_CONTENDERS] = {0};
    batch rewrites[MOST_CONTENDERS] = {0};
    double rewrite_times[MOST_CONTENDERS][MOST_ROUNDS] = {0};

    for (int i = 0; i < count; i++) {
        singles[i].count = 0;
        calls[i] = size_batch(&contenders[i].job, contenders[i].call, rewrite);
        if (rewrite)
            rewrites[i] = size_batch(&contenders[i].job, NULL, true);
        if (calls[i].slow)
            rounds = FEW_ROUNDS;
    }
    for (int round = 0; round < rounds; round++) {
        for (int turn = 0; turn < count; turn++) {
            const int i = round % 2 ? turn : count - 1 - turn;
            contender *one = &contenders[i];

            one->times[round] = time_batch(&calls[i]);
            if (one->name)
                check_output(&one->job, one->name);
            time_singly(&calls[i], &singles[i]);
            if (rewrites[i].calls)
                rewrite_times[i][round] = time_batch(&rewrites[i]);
        }
    }
    for (int i = 0; i < count; i++) {
        contenders[i].rounds = rounds;
        contenders[i].p99_ns = percentile_99(&singles[i]);
        for (int round = 0; round < rounds; round++)
            contenders[i].times[round] -= median(rewrite_times[i], rounds);
    }
}

double median_us(const contender *one)
{
    return median(one->times, one->rounds) / 1e3;
}

double median_ratio(const contender *over, const contender *under)
{
    double ratios[MOST_ROUNDS];

    for (int round = 0; round < over->rounds; round++)
        ratios[round] = over->times[round] / under->times[round];
    return median(ratios, over->rounds);
}
