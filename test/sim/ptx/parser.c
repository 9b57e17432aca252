/* Reads a kernel's body into a program. A call is replaced by the body of its function. */
#include "parser.h"

#include <stdlib.h>

enum { MAX_DEPTH = 64, MAX_ARGUMENTS = 32, MAX_REGISTERS = 1 << 22 };

static const ptx_token return_label = {"(return)", 8};

typedef struct {
    size_t symbols, labels, references;
} scope;

static scope open_scope(ptx_parser *parser)
{
    if (++parser->depth > MAX_DEPTH)
        ptx_reject(&parser->lexer, "recursive, or nested too deeply, at", parser->lexer.token);
    return (scope){parser->symbol_count, parser->label_count, parser->reference_count};
}

/* References to labels of outer scopes stay on the stack. */
static void close_scope(ptx_parser *parser, scope opened)
{
    size_t kept = opened.references;
    for (size_t i = opened.references; i < parser->reference_count; i++) {
        ptx_label reference = parser->references[i];
        size_t at = opened.labels;
        while (at < parser->label_count && !token_equals(parser->labels[at].name, reference.name))
            at++;
        if (at < parser->label_count)
            parser->program->targets[reference.value] = parser->labels[at].value;
        else
            parser->references[kept++] = reference;
    }
    parser->reference_count = kept;
    parser->symbol_count = opened.symbols;
    parser->label_count = opened.labels;
    parser->depth--;
}

static void define_label(ptx_parser *parser, ptx_token name)
{
    *APPEND(parser->labels, parser->label_count) = (ptx_label){name, parser->program->length};
}

static void declare_registers(ptx_parser *parser, ptx_token type_name)
{
    ptx_lexer *lexer = &parser->lexer;
    ptx_program *program = parser->program;
    ptx_type type = ptx_type_named(type_name.text + 1, type_name.length - 1);
    if (!type)
        ptx_reject(lexer, "unknown type", type_name);
    do {
        ptx_symbol symbol = {
            .name = ptx_take(lexer), .value = program->register_count, .is_pair = type == B128};
        if (ptx_accept(lexer, "<")) {
            symbol.count = ptx_take_integer(lexer);
            ptx_expect(lexer, ">");
        }
        if (symbol.count > MAX_REGISTERS || program->register_count > MAX_REGISTERS)
            ptx_reject(lexer, "too many registers at", symbol.name);
        program->register_count += (symbol.count ? symbol.count : 1) << symbol.is_pair;
        *APPEND(parser->symbols, parser->symbol_count) = symbol;
    } while (ptx_accept(lexer, ","));
    ptx_expect(lexer, ";");
}

static void declare_in_frame(ptx_parser *parser)
{
    ptx_declaration variable = ptx_take_declaration(&parser->lexer);
    *APPEND(parser->symbols, parser->symbol_count) =
        (ptx_symbol){.name = variable.name,
                     .space = MOD_LOCAL,
                     .value = ptx_place(&parser->program->frame_bytes, &variable)};
    ptx_expect(&parser->lexer, ";");
}

static void read_directive(ptx_parser *parser)
{
    ptx_lexer *lexer = &parser->lexer;
    ptx_token word = lexer->token;
    if (token_is(word, ".loc")) {
        ptx_skip_line(lexer);
    } else if (ptx_accept(lexer, ".reg")) {
        declare_registers(parser, ptx_take(lexer));
    } else if (strncmp(word.text, ".reg.", 5) == 0) {
        ptx_take(lexer);
        declare_registers(parser, (ptx_token){word.text + 4, word.length - 4});
    } else if (ptx_accept(lexer, ".local") || ptx_accept(lexer, ".param")) {
        declare_in_frame(parser);
    } else if (token_is(word, ".shared") || token_is(word, ".pragma") ||
               token_is(word, ".branchtargets")) {
        ptx_skip_past(lexer, ";"); /* read elsewhere, or of no consequence */
    } else {
        ptx_reject(lexer, "unknown directive", word);
    }
}

static ptx_instruction blank_instruction(const char *text)
{
    ptx_instruction in = {.guard = CONSTANT_ZERO, .text = text};
    for (int i = 0; i < MAX_SOURCES; i++)
        in.sources[i] = CONSTANT_ZERO;
    return in;
}

static void emit(ptx_parser *parser, const ptx_instruction *in)
{
    *APPEND(parser->program->code, parser->program->length) = *in;
}

static void emit_return(ptx_parser *parser, ptx_instruction in)
{
    ptx_decode_opcode("bra", 3, &in);
    ptx_refer(parser, &in, return_label);
    emit(parser, &in);
}

typedef struct {
    ptx_symbol symbols[MAX_ARGUMENTS];
    size_t count, bound;
} argument_list;

static void read_arguments(ptx_parser *parser, argument_list *arguments)
{
    ptx_lexer *lexer = &parser->lexer;
    if (!ptx_accept(lexer, "("))
        return;
    while (!ptx_accept(lexer, ")")) {
        if (arguments->count == MAX_ARGUMENTS)
            ptx_reject(lexer, "too many arguments at", lexer->token);
        arguments->symbols[arguments->count++] = ptx_find_symbol(parser, ptx_take(lexer));
        ptx_accept(lexer, ",");
    }
}

/* Gives the caller's variables the names that the function knows them by. */
static void bind_arguments(ptx_parser *parser, argument_list *arguments)
{
    ptx_lexer *lexer = &parser->lexer;
    if (!ptx_accept(lexer, "("))
        return;
    while (ptx_accept(lexer, ".param")) {
        if (arguments->bound == arguments->count)
            ptx_reject(lexer, "no argument for", lexer->token);
        ptx_symbol symbol = arguments->symbols[arguments->bound++];
        symbol.name = ptx_take_declaration(lexer).name;
        *APPEND(parser->symbols, parser->symbol_count) = symbol;
        ptx_accept(lexer, ",");
    }
    ptx_expect(lexer, ")");
}

static const ptx_function *find_function(ptx_parser *parser, ptx_token name)
{
    const ptx_module *module = parser->kernel->module;
    for (size_t i = 0; i < module->function_count; i++)
        if (token_equals(module->functions[i].name, name))
            return &module->functions[i];
    ptx_reject(&parser->lexer, "the module does not define the function", name);
}

// NOLINTBEGIN(misc-no-recursion): scopes and calls nest, to MAX_DEPTH.
static void read_block(ptx_parser *parser);

static void inline_call(ptx_parser *parser, ptx_instruction call)
{
    ptx_lexer *lexer = &parser->lexer;
    argument_list arguments = {0};
    read_arguments(parser, &arguments);
    ptx_accept(lexer, ",");
    const ptx_function *function = find_function(parser, ptx_take(lexer));
    ptx_accept(lexer, ",");
    read_arguments(parser, &arguments);
    ptx_expect(lexer, ";");
    const char *resume = lexer->token.text;

    scope opened = open_scope(parser);
    call.guard_negated = !call.guard_negated;
    if (call.guard != CONSTANT_ZERO)
        emit_return(parser, call);
    ptx_seek(lexer, function->signature);
    bind_arguments(parser, &arguments);
    ptx_take(lexer);
    bind_arguments(parser, &arguments);
    ptx_accept(lexer, ".noreturn");
    parser->call_depth++;
    read_block(parser);
    parser->call_depth--;
    define_label(parser, return_label);
    close_scope(parser, opened);
    ptx_seek(lexer, resume);
}

static void read_instruction(ptx_parser *parser)
{
    ptx_lexer *lexer = &parser->lexer;
    ptx_instruction in = blank_instruction(NULL);
    if (ptx_accept(lexer, "@")) {
        in.guard_negated = ptx_accept(lexer, "!");
        ptx_symbol guard = ptx_find_symbol(parser, ptx_take(lexer));
        if (guard.space)
            ptx_reject(lexer, "not a register:", guard.name);
        in.guard = (ptx_operand)guard.value;
    }
    ptx_token word = ptx_take(lexer);
    in.text = word.text;
    if (ptx_accept(lexer, ":")) {
        define_label(parser, word);
    } else if (token_is(word, "call") || token_is(word, "call.uni")) {
        inline_call(parser, in);
    } else if (parser->call_depth && token_is(word, "ret")) {
        emit_return(parser, in);
        ptx_expect(lexer, ";");
    } else {
        const ptx_form *form = ptx_decode_opcode(word.text, word.length, &in);
        if (!form)
            ptx_reject(lexer, "unknown instruction", word);
        ptx_read_operands(parser, form, &in);
        emit(parser, &in);
    }
}

static void read_block(ptx_parser *parser)
{
    ptx_lexer *lexer = &parser->lexer;
    ptx_expect(lexer, "{");
    scope opened = open_scope(parser);
    while (!ptx_accept(lexer, "}")) {
        if (token_is(lexer->token, "{"))
            read_block(parser);
        else if (lexer->token.text[0] == '.')
            read_directive(parser);
        else if (!ptx_accept(lexer, ";"))
            read_instruction(parser);
    }
    close_scope(parser, opened);
}
// NOLINTEND(misc-no-recursion)

static bool read_kernel(ptx_parser *parser)
{
    const ptx_kernel *kernel = parser->kernel;
    if (setjmp(parser->lexer.failure))
        return false;
    ptx_constant(parser->program, 0);
    for (size_t i = 0; i < kernel->symbol_count; i++)
        *APPEND(parser->symbols, parser->symbol_count) = kernel->symbols[i];
    ptx_seek(&parser->lexer, kernel->body);
    read_block(parser);
    if (parser->reference_count)
        ptx_reject(&parser->lexer, "no such label:", parser->references[0].name);
    ptx_instruction last = blank_instruction("exit;");
    ptx_decode_opcode("exit", 4, &last);
    emit(parser, &last);
    return true;
}

const ptx_program *ptx_kernel_program(ptx_kernel *kernel, ptx_error *error)
{
    if (kernel->program)
        return kernel->program;
    ptx_parser parser = {.lexer = {.start = kernel->module->text, .error = error},
                         .kernel = kernel,
                         .program = ptx_allocate(1, sizeof(ptx_program))};
    if (read_kernel(&parser)) {
        kernel->program = parser.program;
        ptx_allocate_registers(kernel->program);
    } else {
        ptx_program_free(parser.program);
    }
    free(parser.symbols);
    free(parser.labels);
    free(parser.references);
    return kernel->program;
}

void ptx_program_free(ptx_program *program)
{
    if (!program)
        return;
    free(program->code);
    free(program->targets);
    free(program->constants);
    free(program);
}
