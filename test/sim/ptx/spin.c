/* Makes a spinning warp cheap.
 *
 * A warp keeps what it has polled since its last store. When a poll recurs with the same answer and
 * nothing new was read in between, the warp has gone round a loop for nothing, and its lanes are
 * parked until that memory changes. The loop may also count its turns or watch the clock, so parked
 * warps are nudged now and then. Parking is only ever a delay, which a GPU may impose too. */
#include "access.h"

enum {
    MAX_WATCHES = 256,
    REPEATS_TO_PARK = 2,
    GLANCE = 64,       /* parked warps */
    NUDGE_TURNS = 256, /* a nudge ends sooner if the warp reads the clock */
    NUDGE_INSTRUCTIONS = 200000,
    FIRST_INTERVAL = 500000, /* nanoseconds */
    LAST_INTERVAL = 20000000,
    NUDGE_SHARE = 200, /* of an interval, one part in this many goes to nudges */
};

struct ptx_watch {
    const ptx_instruction *in;
    uint64_t novelty; /* the warp's, when it last made this read */
    uint32_t repeats;
    ptx_access access; /* of no bytes, for the clock */
};

static void forget(ptx_warp *warp)
{
    ptx_spin *spin = &warp->spin;
    spin->watch_count = spin->repeats = spin->credit = 0;
    spin->was_parked = spin->hungry = spin->loops_over_barrier = false;
    spin->has_news = true;
    warp->parked = 0;
}

void ptx_spin_reset(ptx_warp *warp)
{
    forget(warp);
    warp->weak_loads_kept = 0;
    warp->grid->effects++;
}

static ptx_watch *find_watch(ptx_spin *spin, const ptx_instruction *in, const ptx_access *access)
{
    uint32_t first = __builtin_ctz(access->lanes);
    for (ptx_watch *watch = spin->watches; watch < spin->watches + spin->watch_count; watch++)
        if (watch->in == in && watch->access.lanes == access->lanes &&
            watch->access.address[first] == access->address[first])
            return watch;
    return NULL;
}

static bool same_answer(const ptx_access *then, const ptx_access *now)
{
    if (now->lanes == ALL_LANES)
        return memcmp(then->data, now->data, LANES * now->bytes) == 0;
    foreach (lane, now->lanes)
        if (memcmp(&then->data[lane * now->bytes], &now->data[lane * now->bytes], now->bytes))
            return false;
    return true;
}

static void note_news(ptx_warp *warp, ptx_watch *watch, const ptx_instruction *in,
                      const ptx_access *access)
{
    ptx_spin *spin = &warp->spin;
    if (!watch && spin->watch_count == MAX_WATCHES)
        forget(warp);
    if (!watch)
        watch = APPEND(spin->watches, spin->watch_count);
    watch->in = in;
    watch->novelty = ++spin->novelty;
    watch->repeats = 0;
    watch->access = *access;
    spin->repeats = spin->repeats > 0;
    spin->has_news = true;
}

void ptx_spin_on_read(ptx_warp *warp, const ptx_instruction *in, const ptx_access *access,
                      bool is_poll)
{
    ptx_spin *spin = &warp->spin;
    /* Plain loads matter only under suspicion: new ones show that the loop gets somewhere. */
    if (!is_poll && !spin->repeats)
        return;
    ptx_watch *watch = find_watch(spin, in, access);
    if (!watch || !same_answer(&watch->access, access)) {
        note_news(warp, watch, in, access);
        return;
    }
    watch->repeats = watch->novelty == spin->novelty ? watch->repeats + 1 : 0;
    watch->novelty = spin->novelty;
    if (!spin->repeats)
        spin->repeats = 1;
    if (watch->repeats < (spin->was_parked ? 1 : REPEATS_TO_PARK) || watch->repeats < spin->repeats)
        return;
    spin->repeats = watch->repeats + 1; /* so each turn of the loop gets here once */
    if (spin->credit) {
        spin->credit--;
        return;
    }
    warp->parked |= access->lanes;
    spin->was_parked = true;
    warp->interrupted = true;
}

void ptx_spin_on_clock(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    ptx_spin *spin = &warp->spin;
    if (spin->hungry) {
        spin->hungry = false;
        spin->credit = 1;
    }
    ptx_spin_on_read(warp, in, &(ptx_access){.lanes = lanes}, true);
}

/* When a loop holds a barrier, one warp's news needs the others to come round too. */
void ptx_spin_on_barrier(ptx_warp *warp)
{
    ptx_spin *spin = &warp->spin;
    for (uint32_t i = 0; spin->has_news && i < warp->grid->warps_per_block; i++) {
        ptx_warp *other = &warp->block->warps[i];
        if (other->parked && other->spin.loops_over_barrier) {
            other->parked = 0;
            other->spin.credit = REPEATS_TO_PARK;
        }
    }
    spin->has_news = false;
    spin->loops_over_barrier |= spin->repeats > 0;
}

static bool has_changed(ptx_warp *warp, const ptx_access *access)
{
    for (uint32_t rest = access->bytes ? access->lanes : 0, lanes; rest; rest &= ~lanes) {
        const ptx_range *range = ptx_find_again(warp->grid, warp->block, access, rest, &lanes);
        if (!range || !range->readable || !ptx_still_reads(access, range, lanes))
            return true;
    }
    return false;
}

/* The changed watch is dropped, since the loop may never read it again. If it does, that is news,
 * and until then no read counts as an idle turn. */
static bool wake_if_changed(ptx_warp *warp)
{
    ptx_spin *spin = &warp->spin;
    for (uint32_t i = 0; i < spin->watch_count; i++) {
        if (has_changed(warp, &spin->watches[i].access)) {
            spin->watches[i] = spin->watches[--spin->watch_count];
            spin->novelty++;
            spin->repeats = 1;
            spin->has_news = true;
            warp->parked = 0;
            return true;
        }
    }
    return false;
}

static ptx_warp *resident_warp(ptx_grid *grid, uint64_t index)
{
    index %= (uint64_t)grid->resident * grid->warps_per_block;
    return &grid->blocks[index / grid->warps_per_block]->warps[index % grid->warps_per_block];
}

/* Changes come in bursts, so the search goes on for as long as it keeps finding them. */
bool ptx_wake_changed(ptx_grid *grid, bool thorough)
{
    uint32_t warps = grid->resident * grid->warps_per_block, unchanged = 0;
    bool woke = false;
    for (uint32_t tried = 0; tried < warps && (thorough || unchanged < GLANCE); tried++) {
        ptx_warp *warp = resident_warp(grid, grid->search_turn++);
        if (!warp->parked)
            continue;
        unchanged++;
        if (wake_if_changed(warp)) {
            woke = true;
            unchanged = 0;
        }
    }
    return woke;
}

static void let_go(ptx_warp *warp)
{
    warp->parked = 0;
    warp->spin.credit = NUDGE_TURNS;
    warp->spin.hungry = warp->spin.has_news = true;
}

/* Returns whether the warp did anything but spin. */
static bool nudge_warp(ptx_warp *warp)
{
    uint64_t effects = warp->grid->effects;
    uint32_t parked = warp->parked;
    let_go(warp);
    ptx_warp_run(warp, NUDGE_INSTRUCTIONS);
    return warp->grid->effects != effects || warp->parked != parked;
}

/* The first parked warp always gets a turn, so that one deadline is noticed on time. The others
 * take turns while the share lasts. */
static bool nudge_some(ptx_grid *grid, uint64_t until)
{
    uint32_t warps = grid->resident * grid->warps_per_block, first = 0;
    while (first < warps && !resident_warp(grid, first)->parked)
        first++;
    if (first == warps)
        return false;
    if (nudge_warp(resident_warp(grid, first)))
        return true;
    for (uint32_t tried = 0; tried < warps; tried++) {
        ptx_warp *warp = resident_warp(grid, ++grid->nudge_turn);
        if (!warp->parked)
            continue;
        if (nudge_warp(warp))
            return true;
        if (ptx_nanoseconds() > until)
            break;
    }
    return false;
}

bool ptx_nudge(ptx_grid *grid)
{
    uint64_t now = ptx_nanoseconds();
    if (!grid->nudge_interval) {
        grid->nudge_interval = FIRST_INTERVAL;
        grid->nudge_at = now + FIRST_INTERVAL;
    }
    if (now < grid->nudge_at)
        return false;
    if (grid->nudge_interval < LAST_INTERVAL)
        grid->nudge_interval *= 2;
    if (grid->nudge_interval > LAST_INTERVAL)
        grid->nudge_interval = LAST_INTERVAL;
    grid->nudge_at = now + grid->nudge_interval;
    if (!nudge_some(grid, now + grid->nudge_interval / NUDGE_SHARE))
        return false;
    /* What freed one warp, such as a deadline, probably frees the rest. */
    for (uint32_t i = 0; i < grid->resident * grid->warps_per_block; i++)
        if (resident_warp(grid, i)->parked)
            let_go(resident_warp(grid, i));
    return true;
}
