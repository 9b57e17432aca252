/* Large calls on the caller's pool of threads. The pool only shares out each pass over the data.
 * Every exchange, and so every wait and every error, stays on the calling thread. */
#include <string.h>
#include <sys/param.h>

#include "kernels/cpu/float_mode.h"
#include "transport/shm/exchange.h"

/* Less would take a thread about as long as starting and joining it. */
#define LEAST_TASK_BYTES (64 << 10)
/* Of a slot, for each thread: it stays in that core's own cache. */
#define TASK_SLOT_BYTES (256 << 10)

/* A fold, or else a relay of `slot`, which is a copy if it has no `input`. */
typedef struct {
    const oh_cpu_kernels *kernels;
    void (*fold_loop)(const oh_fold *);
    const oh_fold *fold;
    char *output, *slot;
    const char *input;
    char *input_copy;
    bool stream;
    size_t bytes, each;
} pass;

static void fold_stretch(const pass *whole, size_t start, size_t bytes)
{
    char *sources[ONEHOP_MAX_RANKS];
    oh_fold part = *whole->fold;

    for (int source = 0; source < part.count; source++)
        sources[source] = part.sources[source] + start;
    part.sources = sources;
    part.output += start;
    part.bytes = bytes;
    if (part.leave == OH_LEAVE_REFILL)
        part.refill += start;
    const oh_float_mode pools = oh_float_mode_enter();
    whole->fold_loop(&part);
    oh_float_mode_leave(pools);
}

static void run_task(void *argument, int index)
{
    const pass *whole = argument;
    const size_t start = index * whole->each;
    const size_t bytes = MIN(whole->each, whole->bytes - start);

    if (whole->fold)
        fold_stretch(whole, start, bytes);
    else if (whole->input)
        whole->kernels->relay(
            whole->output ? whole->output + start : NULL, whole->slot + start, whole->input + start,
            whole->input_copy ? whole->input_copy + start : NULL, bytes, whole->stream);
    else
        whole->kernels->copy(whole->output + start, whole->slot + start, bytes, whole->stream);
}

/* Elements are independent and a task has whole ones, so the bits are those of one thread. */
static void share_out(const oh_shm *shm, pass whole)
{
    const oh_pool *pool = &shm->world->pool;
    const size_t tasks = MAX(1, MIN((size_t)shm->threads, whole.bytes / LEAST_TASK_BYTES));

    whole.kernels = shm->kernels;
    whole.each = roundup(howmany(whole.bytes, tasks), 2 * OH_SHM_LINE_BYTES);
    if (tasks == 1)
        run_task(&whole, 0);
    else
        pool->run(pool->context, (int)howmany(whole.bytes, whole.each), run_task, &whole);
}

void oh_shm_relay_on_pool(const oh_shm *shm, char *output, char *slot, const char *input,
                          char *input_copy, size_t bytes, bool stream)
{
    share_out(shm, (pass){.output = output,
                          .slot = slot,
                          .input = input,
                          .input_copy = input_copy,
                          .stream = stream,
                          .bytes = bytes});
}

void oh_shm_fold_on_pool(const oh_shm *shm, void (*loop)(const oh_fold *), const oh_fold *fold)
{
    share_out(shm, (pass){.fold_loop = loop, .fold = fold, .bytes = fold->bytes});
}

/* A pool may change between calls, and ranks' pools may differ. But all must make the same rounds,
 * so they exchange their numbers of threads, and the largest counts. */
static onehop_status widen(oh_shm *shm)
{
    const oh_pool *pool = &shm->world->pool;
    const int offered = pool->run ? pool->threads(pool->context) : 1;
    const int own = MAX(1, MIN(offered, shm->placement.most_threads));
    int most = own;

    for (OH_EACH_PEER(peer, shm))
        memcpy(oh_shm_held(shm)->inlined[peer], &own, sizeof own);
    OH_TRY(oh_shm_exchange(shm));
    for (OH_EACH_PEER(peer, shm)) {
        int theirs;
        memcpy(&theirs, oh_shm_held(shm)->inlined[peer], sizeof theirs);
        most = MAX(most, theirs);
    }
    shm->threads = own;
    if (most > 1)
        shm->round_bytes = MIN((size_t)most * TASK_SLOT_BYTES, shm->wide_slot_bytes);
    return ONEHOP_OK;
}

onehop_status oh_shm_run_on_pool(oh_shm *shm, const oh_call *call, size_t bytes)
{
    const onehop_status status = widen(shm) ?: oh_shm_run_long(shm, call, bytes);

    shm->threads = 1;
    shm->round_bytes = shm->slot_bytes;
    return status;
}
