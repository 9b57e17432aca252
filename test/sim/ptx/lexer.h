/* PTX's tokens and variable declarations. A mistake in the text ends in a longjmp to `failure`. */
#ifndef SIM_PTX_LEXER_H
#define SIM_PTX_LEXER_H

#include "program.h"

#include <setjmp.h>
#include <string.h>

typedef struct {
    const char *text;
    size_t length; /* 0 at the end of the text */
} ptx_token;

typedef struct {
    const char *start;
    ptx_token token; /* the next one */
    ptx_error *error;
    jmp_buf failure;
} ptx_lexer;

typedef struct {
    ptx_token name;
    ptx_type type;
    uint32_t bytes, alignment; /* an array without a size has no bytes */
} ptx_declaration;

static inline bool token_equals(ptx_token a, ptx_token b)
{
    return a.length == b.length && memcmp(a.text, b.text, a.length) == 0;
}

static inline bool token_is(ptx_token token, const char *text)
{
    return token_equals(token, (ptx_token){text, strlen(text)});
}

void ptx_seek(ptx_lexer *lexer, const char *position);
ptx_token ptx_take(ptx_lexer *lexer);
bool ptx_accept(ptx_lexer *lexer, const char *text);
void ptx_expect(ptx_lexer *lexer, const char *text);
uint64_t ptx_take_integer(ptx_lexer *lexer);
void ptx_skip_line(ptx_lexer *lexer);
void ptx_skip_past(ptx_lexer *lexer, const char *text);
void ptx_skip_braces(ptx_lexer *lexer); /* from an opening brace to past its partner */

/* Reads what follows a state space, as in ".align 16 .b8 name[32]". */
ptx_declaration ptx_take_declaration(ptx_lexer *lexer);

/* Places a variable at the end of a space of `*bytes`, and returns its offset. */
uint32_t ptx_place(uint32_t *bytes, const ptx_declaration *declaration);

_Noreturn void ptx_reject(ptx_lexer *lexer, const char *problem, ptx_token culprit);

#endif
