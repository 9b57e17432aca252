/* The state shared by the reader of statements (parser.c) and of operands (operand.c). */
#ifndef SIM_PTX_PARSER_H
#define SIM_PTX_PARSER_H

#include "module.h"

typedef struct {
    ptx_token name;
    uint32_t value; /* a label's instruction, or a reference's index among the targets */
} ptx_label;

typedef struct {
    ptx_lexer lexer;
    const ptx_kernel *kernel;
    ptx_program *program;
    /* Stacks: a scope pops what it pushed. */
    ptx_symbol *symbols;
    ptx_label *labels, *references;
    size_t symbol_count, label_count, reference_count;
    int depth, call_depth;
} ptx_parser;

/* Rejects an unknown name. For one of name<count>, the value is that of the very register. */
ptx_symbol ptx_find_symbol(ptx_parser *parser, ptx_token name);

/* Adds a target to the branch, to be filled in when the label's scope closes. */
void ptx_refer(ptx_parser *parser, ptx_instruction *in, ptx_token label);

ptx_operand ptx_constant(ptx_program *program, uint64_t value);

/* Reads up to and including the semicolon. */
void ptx_read_operands(ptx_parser *parser, const ptx_form *form, ptx_instruction *in);

#endif
