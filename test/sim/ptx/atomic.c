/* atom, red and multimem.red. They take effect at once, and are atomic between processes. */
#include "access.h"
#include "formats.h"

typedef enum { ADD, AND, OR, XOR, MINIMUM, MAXIMUM, INCREMENT, DECREMENT, SWAP, CAS } operation;
enum { OPERATION = 0xF, TO_MULTICAST = 0x10 };

static uint64_t real_sum(const ptx_instruction *in, uint64_t a, uint64_t b, bool in_global)
{
    uint32_t flush = in->type == F32 && in_global ? MOD_FTZ : 0;
    uint64_t result = 0;
    for (unsigned at = 0; at < ptx_types[in->type].bits; at += element_bits(in->type)) {
        double sum = ptx_widen(in->type, a >> at, flush) + ptx_widen(in->type, b >> at, flush);
        result |= ptx_narrow(in->type, sum, flush) << at;
    }
    return result;
}

static uint64_t updated(const ptx_instruction *in, uint64_t old, uint64_t b, uint64_t c,
                        bool in_global)
{
    switch ((operation)(in->variant & OPERATION)) {
    case ADD:
        return ptx_types[in->type].exponent_bits ? real_sum(in, old, b, in_global) : old + b;
    case AND:
        return old & b;
    case OR:
        return old | b;
    case XOR:
        return old ^ b;
    case MINIMUM:
        return (old ^ in->sign) < (b ^ in->sign) ? old : b;
    case MAXIMUM:
        return (old ^ in->sign) > (b ^ in->sign) ? old : b;
    case INCREMENT:
        return old >= b ? 0 : old + 1;
    case DECREMENT:
        return old == 0 || old > b ? b : old - 1;
    case SWAP:
        return b;
    default:
        return old == b ? c : old;
    }
}

/* Returns what memory held. */
static uint64_t compare_and_swap(void *memory, uint32_t bytes, uint64_t expected, uint64_t desired)
{
    if (bytes == 8)
        return __sync_val_compare_and_swap((uint64_t *)memory, expected, desired);
    if (bytes == 4)
        return __sync_val_compare_and_swap((uint32_t *)memory, expected, desired);
    return __sync_val_compare_and_swap((uint16_t *)memory, expected, desired);
}

static void update_range(ptx_warp *warp, const ptx_instruction *in, ptx_access *access,
                         const ptx_range *range)
{
    bool changed = false;
    foreach (lane, access->lanes) {
        uint64_t b = row_of(warp, in->sources[1])[lane] & in->mask;
        uint64_t c = row_of(warp, in->sources[2])[lane], old = 0;
        for (int target = 0; target < destination_count(range); target++) {
            void *memory = host_address(range, target, access->address[lane]);
            bool lost = range->swallows_stores || destination(range, target)->swallows_stores;
            uint64_t expected, desired;
            do {
                expected = old;
                desired = lost ? old : updated(in, old, b, c, is_global(access)) & in->mask;
                old = compare_and_swap(memory, access->bytes, expected, desired);
            } while (old != expected);
            changed |= desired != old;
            if (ptx_noncoherent_waiters)
                ptx_note_store(memory, access->bytes);
        }
        memcpy(&access->data[lane * access->bytes], &old, access->bytes);
        if (in->result_count)
            warp->registers[in->results[0]][lane] = old;
    }
    if (changed || !in->result_count)
        ptx_spin_reset(warp);
    else
        ptx_spin_on_read(warp, in, access, true);
}

static void update(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    ptx_access access;
    access.lanes = lanes;
    access.bytes = ptx_types[in->type].bits / 8;
    if (in->modifiers & MOD_RELEASE)
        ptx_release(warp, in, lanes);
    int intent = in->variant & TO_MULTICAST ? MULTICASTS : in->result_count ? READS : 0;
    ptx_visit(warp, in, &access, intent | WRITES, update_range);
}

#define WORDS (ONLY(B32) | ONLY(B64))
#define NUMBERS (ONLY(U32) | ONLY(S32) | ONLY(U64) | ONLY(S64))
#define FORM(name, types, operands, variant)                                                       \
    {                                                                                              \
        name, update, types, operands, MOD_SEMANTICS | MOD_GLOBAL | MOD_SHARED, variant,           \
            ROLE_MEMORY, 0                                                                         \
    }
#define FORMS(name, types, variant)                                                                \
    FORM("atom." name, types, "ras", variant), FORM("red." name, types, "as", variant),            \
        FORM("multimem.red." name, types, "as", (variant) | TO_MULTICAST)

const ptx_form ptx_atomic_forms[] = {
    FORMS("add", NUMBERS | REALS, ADD),
    FORMS("add.noftz", HALVES, ADD),
    FORMS("and", WORDS, AND),
    FORMS("or", WORDS, OR),
    FORMS("xor", WORDS, XOR),
    FORMS("min", NUMBERS, MINIMUM),
    FORMS("max", NUMBERS, MAXIMUM),
    FORMS("inc", ONLY(U32), INCREMENT),
    FORMS("dec", ONLY(U32), DECREMENT),
    FORM("atom.exch", WORDS, "ras", SWAP),
    FORM("atom.cas", BITS, "rass", CAS),
    {0},
};
