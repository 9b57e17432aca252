/* Integer arithmetic, logic and bit fields. */
#include "machine.h"

__extension__ typedef unsigned __int128 wide;
__extension__ typedef __int128 signed_wide;

static unsigned width(const ptx_instruction *in)
{
    return ptx_types[in->type].bits;
}

/* A key whose unsigned order is the type's order. */
static uint64_t rank_of(const ptx_instruction *in, uint64_t value)
{
    return (value & in->mask) ^ in->sign;
}

static uint64_t low_bits(uint64_t count)
{
    return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

static uint64_t high_half(const ptx_instruction *in, uint64_t a, uint64_t b)
{
    if (width(in) < 64)
        return extend(in, a) * extend(in, b) >> width(in);
    return (in->sign ? (wide)((signed_wide)(int64_t)a * (int64_t)b) : (wide)a * b) >> 64;
}

/* The manual leaves division by zero open. GPUs give all ones. */
static uint64_t quotient(const ptx_instruction *in, uint64_t a, uint64_t b)
{
    a = extend(in, a), b = extend(in, b);
    if (!b)
        return UINT64_MAX;
    if (!in->sign)
        return a / b;
    return b == UINT64_MAX ? -a : (uint64_t)((int64_t)a / (int64_t)b);
}

static uint64_t saturate(int64_t value)
{
    return value > INT32_MAX ? INT32_MAX : value < INT32_MIN ? INT32_MIN : value;
}

static uint64_t shifted_right(const ptx_instruction *in, uint64_t a, uint64_t count)
{
    uint64_t fill = -(uint64_t)((a & in->sign) != 0);
    return (count > 63 ? 0 : ((a ^ fill) & in->mask) >> count) ^ fill;
}

enum { FUNNEL_LEFT = 1, FUNNEL_CLAMP = 2 };

static uint64_t funnelled(int variant, uint32_t a, uint32_t b, uint32_t count)
{
    uint64_t both = (uint64_t)b << 32 | a;
    count = !(variant & FUNNEL_CLAMP) ? count & 31 : count > 32 ? 32 : count;
    return both >> (variant & FUNNEL_LEFT ? 32 - count : count);
}

static uint64_t permuted(uint64_t a, uint64_t b, uint64_t selectors)
{
    uint64_t bytes = b << 32 | (uint32_t)a, result = 0;
    for (uint64_t i = 0; i < 4; i++) {
        uint64_t selector = selectors >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xFF;
        result |= (selector & 8 ? -(byte >> 7) & 0xFF : byte) << 8 * i;
    }
    return result;
}

static uint64_t looked_up(uint64_t a, uint64_t b, uint64_t c, uint64_t table)
{
    uint64_t result = 0;
    for (int i = 0; i < 8; i++)
        result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
    return result;
}

static uint64_t extracted(const ptx_instruction *in, uint64_t a, uint8_t position, uint8_t length)
{
    uint64_t field = shifted_right(in, a, position) & low_bits(length);
    bool negative = in->sign && length && shifted_right(in, a, position + length - 1) & 1;
    return negative ? field | ~low_bits(length) : field;
}

static uint64_t inserted(uint64_t a, uint64_t b, uint8_t position, uint8_t length)
{
    if (position > 63)
        return b;
    uint64_t field = low_bits(length) << position;
    return (b & ~field) | (a << position & field);
}

static unsigned significant_bits(uint64_t value)
{
    return value ? 64 - __builtin_clzll(value) : 0;
}

static uint64_t highest_bit(const ptx_instruction *in, uint64_t a)
{
    unsigned bits = significant_bits((a & in->sign ? ~a : a) & in->mask);
    return !bits ? UINT32_MAX : in->variant ? width(in) - bits : bits - 1;
}

static uint64_t reversed(const ptx_instruction *in, uint64_t a)
{
    uint64_t result = 0;
    for (unsigned bit = 0; bit < width(in); bit++)
        result = result << 1 | (a >> bit & 1);
    return result;
}

static uint64_t low_24(const ptx_instruction *in, uint64_t a)
{
    uint64_t sign = in->sign >> 8;
    return ((a & 0xFFFFFF) ^ sign) - sign;
}

enum { PAIR_ADD, PAIR_MINIMUM, PAIR_MAXIMUM };

static uint64_t half_result(const ptx_instruction *in, uint16_t a, uint16_t b)
{
    uint16_t sign = in->sign >> 16;
    if (in->variant == PAIR_ADD)
        return (uint16_t)(a + b);
    return ((a ^ sign) < (b ^ sign)) == (in->variant == PAIR_MINIMUM) ? a : b;
}

// clang-format off
LANEWISE(on_pairs, half_result(in, a >> 16, b >> 16) << 16 | half_result(in, a, b))
LANEWISE(add, a + b)
LANEWISE(subtract, a - b)
LANEWISE(add_saturating, saturate((int64_t)(int32_t)a + in->variant * (int64_t)(int32_t)b))
LANEWISE(multiply_low, a * b + c)
LANEWISE(multiply_high, high_half(in, a, b) + c)
LANEWISE(multiply_wide, extend(in, a) * extend(in, b) + c)
LANEWISE(multiply_24, (low_24(in, a) * low_24(in, b) >> in->variant) + c)
LANEWISE(divide, quotient(in, a, b))
LANEWISE(modulo, a - quotient(in, a, b) * b)
LANEWISE(negate, -a)
LANEWISE(absolute, a & in->sign ? -a : a)
LANEWISE(distance, c + (rank_of(in, a) < rank_of(in, b) ? b - a : a - b))
LANEWISE(minimum, rank_of(in, a) < rank_of(in, b) ? a : b)
LANEWISE(maximum, rank_of(in, a) > rank_of(in, b) ? a : b)
LANEWISE(bit_and, a & b)
LANEWISE(bit_or, a | b)
LANEWISE(bit_xor, a ^ b)
LANEWISE(bit_not, ~a)
LANEWISE(logical_not, !(a & in->mask))
LANEWISE(shift_left, (b & UINT32_MAX) > 63 ? 0 : a << (b & 63))
LANEWISE(shift_right, shifted_right(in, a, b & UINT32_MAX))
LANEWISE(funnel, funnelled(in->variant, a, b, c))
LANEWISE(permute, permuted(a, b, c))
LANEWISE(look_up, looked_up(a, b, c, d))
LANEWISE(extract, extracted(in, a, b, c))
LANEWISE(insert, inserted(a, b, c, d))
LANEWISE(count_ones, __builtin_popcountll(a & in->mask))
LANEWISE(count_zeros, width(in) - significant_bits(a & in->mask))
LANEWISE(find_bit, highest_bit(in, a))
LANEWISE(reverse, reversed(in, a))
// clang-format on

enum { CARRY_IN = 1, CARRY_OUT = 2, BORROW = 4 };

static void with_carry(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    foreach (lane, lanes) {
        wide a = row_of(warp, in->sources[0])[lane] & in->mask;
        wide b = row_of(warp, in->sources[1])[lane] & in->mask;
        b += in->variant & CARRY_IN && warp->carry >> lane & 1;
        wide result = in->variant & BORROW ? a - b : a + b;
        warp->registers[in->results[0]][lane] = (uint64_t)result;
        if (in->variant & CARRY_OUT)
            warp->carry = (warp->carry & ~(1U << lane)) | (uint32_t)(result > in->mask) << lane;
    }
}

static void compare(ptx_warp *warp, const ptx_instruction *in, uint32_t lanes)
{
    const uint64_t *as = row_of(warp, in->sources[0]), *bs = row_of(warp, in->sources[1]);
    const ptx_type_info *type = &ptx_types[in->source_type ? in->source_type : in->type];
    uint64_t unused = 64 - type->bits, flip = (uint64_t)!type->is_signed << 63;
    uint64_t less = !!(in->compare & LESS), equal = !!(in->compare & EQUAL);
    uint64_t greater = !!(in->compare & GREATER);
    ptx_row holds;
    for (int lane = 0; lane < LANES; lane++) {
        int64_t a = (int64_t)(as[lane] << unused ^ flip), b = (int64_t)(bs[lane] << unused ^ flip);
        holds[lane] = a < b ? less : a == b ? equal : greater;
    }
    ptx_write_comparison(warp, in, holds, lanes);
}

#define WORDS (ONLY(B32) | ONLY(B64))
#define INTEGERS_32 (ONLY(U32) | ONLY(S32))
#define LONG_INTEGERS (INTEGERS_32 | ONLY(U64) | ONLY(S64))
#define PAIRS (ONLY(U16X2) | ONLY(S16X2))
#define SHORT_INTEGERS (INTEGERS_32 | ONLY(U16) | ONLY(S16))

const ptx_form ptx_integer_forms[] = {
    {"add", add, INTEGERS, .operands = "rss"},
    {"sub", subtract, INTEGERS, .operands = "rss"},
    {"add", add_saturating, ONLY(S32), "rss", MOD_SAT, .variant = 1},
    {"sub", add_saturating, ONLY(S32), "rss", MOD_SAT, .variant = -1},
    {"and", bit_and, BITS | ONLY(PRED), .operands = "rss"},
    {"or", bit_or, BITS | ONLY(PRED), .operands = "rss"},
    {"xor", bit_xor, BITS | ONLY(PRED), .operands = "rss"},
    {"not", bit_not, BITS | ONLY(PRED), .operands = "rs"},
    {"cnot", logical_not, BITS, .operands = "rs"},
    {"setp", compare, BITS | INTEGERS, .operands = "Rss"},
    {"setp.and", compare, BITS | INTEGERS, "Rsss", .variant = COMBINE_AND},
    {"setp.or", compare, BITS | INTEGERS, "Rsss", .variant = COMBINE_OR},
    {"setp.xor", compare, BITS | INTEGERS, "Rsss", .variant = COMBINE_XOR},
    {"set", compare, INTEGERS_32 | ONLY(F32), "rss", .source_types = BITS | INTEGERS},
    {"shl", shift_left, BITS, .operands = "rss"},
    {"shr", shift_right, BITS | INTEGERS, .operands = "rss"},
    {"mul.lo", multiply_low, INTEGERS, .operands = "rss"},
    {"mad.lo", multiply_low, INTEGERS, .operands = "rsss"},
    {"mul.hi", multiply_high, INTEGERS, .operands = "rss"},
    {"mad.hi", multiply_high, INTEGERS, .operands = "rsss"},
    {"mul.wide", multiply_wide, SHORT_INTEGERS, .operands = "rss"},
    {"mad.wide", multiply_wide, SHORT_INTEGERS, .operands = "rsss"},
    {"mul24.lo", multiply_24, INTEGERS_32, .operands = "rss"},
    {"mad24.lo", multiply_24, INTEGERS_32, .operands = "rsss"},
    {"mul24.hi", multiply_24, INTEGERS_32, "rss", .variant = 16},
    {"mad24.hi", multiply_24, INTEGERS_32, "rsss", .variant = 16},
    {"div", divide, INTEGERS, .operands = "rss"},
    {"rem", modulo, INTEGERS, .operands = "rss"},
    {"neg", negate, SIGNED, .operands = "rs"},
    {"abs", absolute, SIGNED, .operands = "rs"},
    {"sad", distance, INTEGERS, .operands = "rsss"},
    {"min", minimum, INTEGERS, .operands = "rss"},
    {"max", maximum, INTEGERS, .operands = "rss"},
    {"add", on_pairs, PAIRS, "rss", .variant = PAIR_ADD},
    {"min", on_pairs, PAIRS, "rss", .variant = PAIR_MINIMUM},
    {"max", on_pairs, PAIRS, "rss", .variant = PAIR_MAXIMUM},
    {"shf.l.wrap", funnel, ONLY(B32), "rsss", .variant = FUNNEL_LEFT},
    {"shf.l.clamp", funnel, ONLY(B32), "rsss", .variant = FUNNEL_LEFT | FUNNEL_CLAMP},
    {"shf.r.wrap", funnel, ONLY(B32), .operands = "rsss"},
    {"shf.r.clamp", funnel, ONLY(B32), "rsss", .variant = FUNNEL_CLAMP},
    {"prmt", permute, ONLY(B32), .operands = "rsss"},
    {"lop3", look_up, ONLY(B32), .operands = "rssss"},
    {"bfe", extract, LONG_INTEGERS, .operands = "rsss"},
    {"bfi", insert, WORDS, .operands = "rssss"},
    {"popc", count_ones, WORDS, .operands = "rs"},
    {"clz", count_zeros, WORDS, .operands = "rs"},
    {"bfind", find_bit, LONG_INTEGERS, .operands = "rs"},
    {"bfind.shiftamt", find_bit, LONG_INTEGERS, "rs", .variant = 1},
    {"brev", reverse, WORDS, .operands = "rs"},
    {"add.cc", with_carry, LONG_INTEGERS, "rss", .variant = CARRY_OUT},
    {"addc", with_carry, LONG_INTEGERS, "rss", .variant = CARRY_IN},
    {"addc.cc", with_carry, LONG_INTEGERS, "rss", .variant = CARRY_IN | CARRY_OUT},
    {"sub.cc", with_carry, LONG_INTEGERS, "rss", .variant = BORROW | CARRY_OUT},
    {"subc", with_carry, LONG_INTEGERS, "rss", .variant = BORROW | CARRY_IN},
    {"subc.cc", with_carry, LONG_INTEGERS, "rss", .variant = BORROW | CARRY_IN | CARRY_OUT},
    {0},
};
