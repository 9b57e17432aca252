/* Reads an instruction's operands, as its form describes them. */
#include "formats.h"
#include "parser.h"

#include <ctype.h>
#include <stdlib.h>

ptx_symbol ptx_find_symbol(ptx_parser *parser, ptx_token name)
{
    ptx_token stem = name;
    while (stem.length && isdigit((unsigned char)stem.text[stem.length - 1]))
        stem.length--;
    unsigned long number = strtoul(stem.text + stem.length, NULL, 10);
    for (size_t i = parser->symbol_count; i-- > 0;) {
        ptx_symbol symbol = parser->symbols[i];
        if (!symbol.count && token_equals(symbol.name, name))
            return symbol;
        if (stem.length < name.length && number < symbol.count && token_equals(symbol.name, stem)) {
            symbol.value += number << symbol.is_pair;
            return symbol;
        }
    }
    ptx_reject(&parser->lexer, "undeclared, or a kind of name that is not simulated:", name);
}

void ptx_refer(ptx_parser *parser, ptx_instruction *in, ptx_token label)
{
    ptx_program *program = parser->program;
    if (!in->target_count++)
        in->first_target = program->target_count;
    *APPEND(parser->references, parser->reference_count) =
        (ptx_label){label, program->target_count};
    *APPEND(program->targets, program->target_count) = 0;
}

ptx_operand ptx_constant(ptx_program *program, uint64_t value)
{
    for (uint32_t i = 0; i < program->constant_count; i++)
        if (program->constants[i][0] == value)
            return ~(ptx_operand)i;
    uint64_t *row = *APPEND(program->constants, program->constant_count);
    for (int lane = 0; lane < LANES; lane++)
        row[lane] = value;
    return ~(ptx_operand)(program->constant_count - 1);
}

static void push(ptx_parser *parser, ptx_instruction *in, bool is_result, ptx_operand operand)
{
    if (is_result ? in->result_count == MAX_RESULTS : in->source_count == MAX_SOURCES)
        ptx_reject(&parser->lexer, "too many operands before", parser->lexer.token);
    if (is_result)
        in->results[in->result_count++] = operand;
    else
        in->sources[in->source_count++] = operand;
}

static bool at_number(const ptx_lexer *lexer)
{
    return isdigit((unsigned char)lexer->token.text[0]) || lexer->token.text[0] == '-';
}

static uint64_t take_number(ptx_lexer *lexer, const ptx_instruction *in)
{
    const char *text = lexer->token.text;
    ptx_type type = in->source_type ? in->source_type : in->type;
    int prefix = text[0] == '0' ? tolower((unsigned char)text[1]) : 0;
    if (prefix == 'f' || prefix == 'd') {
        uint64_t bits = strtoull(ptx_take(lexer).text + 2, NULL, 16);
        if (type == F32 && prefix == 'd')
            return bits_of_float((float)as_double(bits));
        return type == F64 && prefix == 'f' ? bits_of_double(as_float(bits)) : bits;
    }
    if (text[strspn(text, "-0123456789")] != '.')
        return ptx_take_integer(lexer);
    char *end;
    double value = strtod(text, &end);
    ptx_seek(lexer, end);
    return type == F64 ? bits_of_double(value) : bits_of_float((float)value);
}

static uint64_t take_offset(ptx_lexer *lexer)
{
    return ptx_accept(lexer, "+") || token_is(lexer->token, "-") ? ptx_take_integer(lexer) : 0;
}

static void read_value(ptx_parser *parser, ptx_instruction *in, bool is_result)
{
    ptx_lexer *lexer = &parser->lexer;
    ptx_program *program = parser->program;
    if (!is_result && at_number(lexer)) {
        push(parser, in, false, ptx_constant(program, take_number(lexer, in)));
        return;
    }
    in->source_negated |= ptx_accept(lexer, "!");
    ptx_token name = ptx_take(lexer);
    if (is_result && token_is(name, "_")) {
        push(parser, in, true, (ptx_operand)program->register_count++);
    } else if (!is_result && token_is(name, "WARP_SZ")) {
        push(parser, in, false, ptx_constant(program, LANES));
    } else if (!is_result && in->role == ROLE_MOVE &&
               ptx_decode_special(name.text, name.length, in)) {
        push(parser, in, false, CONSTANT_ZERO);
    } else {
        ptx_symbol symbol = ptx_find_symbol(parser, name);
        if (symbol.space && is_result)
            ptx_reject(lexer, "not a register:", name);
        if (symbol.space)
            push(parser, in, false, ptx_constant(program, symbol.value + take_offset(lexer)));
        for (uint32_t row = 0; !symbol.space && row <= symbol.is_pair; row++)
            push(parser, in, is_result, (ptx_operand)(symbol.value + row));
    }
}

static void read_list(ptx_parser *parser, ptx_instruction *in, bool is_result)
{
    ptx_lexer *lexer = &parser->lexer;
    bool is_vector = ptx_accept(lexer, "{");
    do
        read_value(parser, in, is_result);
    while (ptx_accept(lexer, is_vector ? "," : "|"));
    if (is_vector)
        ptx_expect(lexer, "}");
}

static void read_address(ptx_parser *parser, ptx_instruction *in)
{
    ptx_lexer *lexer = &parser->lexer;
    ptx_operand base = CONSTANT_ZERO;
    ptx_expect(lexer, "[");
    if (at_number(lexer)) {
        in->offset = (int64_t)ptx_take_integer(lexer);
    } else {
        ptx_symbol symbol = ptx_find_symbol(parser, ptx_take(lexer));
        if (symbol.space) { /* the arguments of a call are named .param, but kept in the frame */
            in->modifiers = (in->modifiers & ~MOD_SPACE) | symbol.space;
            in->offset = symbol.value;
        } else {
            base = (ptx_operand)symbol.value;
        }
    }
    in->offset += (int64_t)take_offset(lexer);
    push(parser, in, false, base);
    ptx_expect(lexer, "]");
}

/* The list of an indirect branch is read where it stands, which is before the branch. */
static void read_target_list(ptx_parser *parser, ptx_instruction *in)
{
    ptx_lexer *lexer = &parser->lexer;
    ptx_token name = ptx_take(lexer);
    const char *resume = lexer->token.text;
    size_t i = parser->label_count;
    while (i > 0 && !token_equals(parser->labels[i - 1].name, name))
        i--;
    if (i == 0)
        ptx_reject(lexer, "undeclared:", name);
    ptx_seek(lexer, parser->labels[i - 1].name.text + name.length);
    ptx_expect(lexer, ":");
    ptx_expect(lexer, ".branchtargets");
    do
        ptx_refer(parser, in, ptx_take(lexer));
    while (ptx_accept(lexer, ","));
    ptx_seek(lexer, resume);
}

static void read_operand(ptx_parser *parser, ptx_instruction *in, char kind)
{
    if (kind == 'a')
        read_address(parser, in);
    else if (kind == 'l' && in->source_count)
        read_target_list(parser, in);
    else if (kind == 'l')
        ptx_refer(parser, in, ptx_take(&parser->lexer));
    else if (kind == 'p') /* A cache policy is a hint, which changes no result. */
        ptx_find_symbol(parser, ptx_take(&parser->lexer));
    else if (kind == 'R' || kind == 'S')
        read_list(parser, in, kind == 'R');
    else
        read_value(parser, in, kind == 'r');
}

static void check_vector(ptx_parser *parser, const ptx_form *form, const ptx_instruction *in)
{
    if (in->role != ROLE_MEMORY || !strpbrk(form->operands, "RS"))
        return;
    unsigned elements = in->modifiers & MOD_V4 ? 4 : in->modifiers & MOD_V2 ? 2 : 1;
    unsigned rows = in->result_count + in->source_count - 1;
    if (rows != elements << (in->type == B128) || elements * ptx_types[in->type].bits > 128)
        ptx_reject(&parser->lexer, "the vector does not suit",
                   (ptx_token){in->text, strcspn(in->text, " \t")});
}

void ptx_read_operands(ptx_parser *parser, const ptx_form *form, ptx_instruction *in)
{
    ptx_lexer *lexer = &parser->lexer;
    for (const char *kind = form->operands; *kind; kind++) {
        if (*kind == '?' && token_is(lexer->token, ";"))
            break;
        if (*kind == '?')
            continue;
        if (kind != form->operands)
            ptx_expect(lexer, ",");
        read_operand(parser, in, *kind);
    }
    check_vector(parser, form, in);
    ptx_expect(lexer, ";");
}
