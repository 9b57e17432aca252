/* What the lanes of one warp do together. The member mask is always the last source. */
#include "access.h"

static void synchronise(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes);

/* Returns the lanes that now run the instruction, or 0 if these must wait at it for others. */
static uint32_t gather(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    const ptx_instruction *code = warp->grid->program->code;
    uint32_t present = lanes, needed = 0;
    jump(warp, lanes, pc_of(warp, in));
    foreach (lane, warp->at_exchange) {
        const ptx_instruction *other = &code[warp->pc[lane]];
        if (other == in || (other->execute == synchronise && in->execute == synchronise))
            present |= 1U << lane;
    }
    foreach (lane, present) {
        const ptx_instruction *own = &code[warp->pc[lane]];
        uint32_t members = row_of(warp, own->sources[own->source_count - 1])[lane];
        if (!(members >> lane & 1)) {
            ptx_fault(warp, own, lane, PTX_ERR_ILLEGAL, "the thread is not in its member mask");
            return 0;
        }
        needed |= members;
    }
    if (needed & warp->live & ~present) {
        warp->at_exchange |= lanes;
        return 0;
    }
    warp->at_exchange &= ~present;
    foreach (lane, present)
        warp->pc[lane]++;
    return present;
}

static uint32_t partners(const ptx_warp *warp, const ptx_instruction *in, uint32_t lanes,
                         uint32_t lane)
{
    return lanes & row_of(warp, in->sources[in->source_count - 1])[lane];
}

static void synchronise(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    gather(warp, in, lanes);
}

enum { UP, DOWN, BUTTERFLY, INDEX };

/* Returns -1 when the source is out of range. */
static int source_lane(int mode, int lane, uint32_t b, uint32_t c)
{
    int offset = (int)(b & 31), segment = (int)(c >> 8 & 31);
    int first = lane & segment, limit = first | ((int)(c & 31) & ~segment);
    if (mode == UP)
        return lane - offset >= limit ? lane - offset : -1;
    int source = mode == DOWN        ? lane + offset
                 : mode == BUTTERFLY ? lane ^ offset
                                     : first | (offset & ~segment);
    return source <= limit ? source : -1;
}

static void shuffle(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    enum { UNDEFINED = 0x7FDEAD00 }; /* from a lane that takes no part */
    ptx_row values = {0}, in_range = {0};
    lanes = gather(warp, in, lanes);
    foreach (lane, lanes) {
        int source = source_lane(in->variant, (int)lane, row_of(warp, in->sources[1])[lane],
                                 row_of(warp, in->sources[2])[lane]);
        in_range[lane] = source >= 0;
        source = source < 0 ? (int)lane : source;
        bool defined = partners(warp, in, lanes, lane) >> source & 1;
        values[lane] = defined ? row_of(warp, in->sources[0])[source] : UNDEFINED;
    }
    write_row(warp, in->results[0], values, lanes);
    if (in->result_count == 2)
        write_row(warp, in->results[1], in_range, lanes);
}

enum { ALL, ANY, UNIFORM, BALLOT };

static void vote(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    lanes = gather(warp, in, lanes);
    uint32_t ayes = lanes_where(warp, in->sources[0], in->source_negated);
    foreach (lane, lanes) {
        uint32_t voters = partners(warp, in, lanes, lane), ballot = ayes & voters;
        const uint32_t outcomes[] = {[ALL] = ballot == voters,
                                     [ANY] = ballot != 0,
                                     [UNIFORM] = ballot == voters || !ballot,
                                     [BALLOT] = ballot};
        warp->registers[in->results[0]][lane] = outcomes[in->variant];
    }
}

static void match(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    const uint64_t *values = row_of(warp, in->sources[0]);
    ptx_row equal = {0}, all_equal = {0};
    lanes = gather(warp, in, lanes);
    foreach (lane, lanes) {
        foreach (other, partners(warp, in, lanes, lane))
            equal[lane] |= (uint64_t) !((values[lane] ^ values[other]) & in->mask) << other;
        all_equal[lane] = equal[lane] == partners(warp, in, lanes, lane);
        equal[lane] *= in->variant == ANY || all_equal[lane];
    }
    write_row(warp, in->results[0], equal, lanes);
    if (in->result_count == 2)
        write_row(warp, in->results[1], all_equal, lanes);
}

enum { SUM, MINIMUM, MAXIMUM, AND, OR, XOR };

static void reduce(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    const uint64_t *values = row_of(warp, in->sources[0]);
    ptx_row totals = {0};
    lanes = gather(warp, in, lanes);
    foreach (lane, lanes) {
        int64_t a = (int64_t)extend(in, values[lane]);
        foreach (other, partners(warp, in, lanes, lane) & ~(1U << lane)) {
            int64_t b = (int64_t)extend(in, values[other]);
            const int64_t folded[] = {a + b, a < b ? a : b, a > b ? a : b, a & b, a | b, a ^ b};
            a = folded[in->variant];
        }
        totals[lane] = a;
    }
    write_row(warp, in->results[0], totals, lanes);
}

LANEWISE(active_lanes, lanes)

#define FORM(name, handler, types, operands, variant)                                              \
    {                                                                                              \
        name, handler, types, operands, 0, variant, ROLE_WAIT, 0                                   \
    }

const ptx_form ptx_exchange_forms[] = {
    FORM("bar.warp.sync", synchronise, 0, "s", 0),
    FORM("shfl.sync.up", shuffle, ONLY(B32), "Rssss", UP),
    FORM("shfl.sync.down", shuffle, ONLY(B32), "Rssss", DOWN),
    FORM("shfl.sync.bfly", shuffle, ONLY(B32), "Rssss", BUTTERFLY),
    FORM("shfl.sync.idx", shuffle, ONLY(B32), "Rssss", INDEX),
    FORM("vote.sync.all", vote, ONLY(PRED), "rss", ALL),
    FORM("vote.sync.any", vote, ONLY(PRED), "rss", ANY),
    FORM("vote.sync.uni", vote, ONLY(PRED), "rss", UNIFORM),
    FORM("vote.sync.ballot", vote, ONLY(B32), "rss", BALLOT),
    FORM("match.any.sync", match, ONLY(B32) | ONLY(B64), "rss", ANY),
    FORM("match.all.sync", match, ONLY(B32) | ONLY(B64), "Rss", ALL),
    FORM("redux.sync.add", reduce, ONLY(U32) | ONLY(S32), "rss", SUM),
    FORM("redux.sync.min", reduce, ONLY(U32) | ONLY(S32), "rss", MINIMUM),
    FORM("redux.sync.max", reduce, ONLY(U32) | ONLY(S32), "rss", MAXIMUM),
    FORM("redux.sync.and", reduce, ONLY(B32), "rss", AND),
    FORM("redux.sync.or", reduce, ONLY(B32), "rss", OR),
    FORM("redux.sync.xor", reduce, ONLY(B32), "rss", XOR),
    {"activemask", active_lanes, ONLY(B32), .operands = "r"},
    {0},
};
