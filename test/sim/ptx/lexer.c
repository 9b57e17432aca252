#include "lexer.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_VARIABLE_BYTES = 1 << 24 };

/* Returns `at` itself if no comment or string starts there. */
static const char *skip_comment_or_string(const char *at)
{
    if (at[0] == '/' && at[1] == '/')
        return strchrnul(at, '\n');
    const char *end = at;
    if (at[0] == '/' && at[1] == '*')
        end = strstr(at + 2, "*/");
    else if (at[0] == '"')
        end = strchr(at + 1, '"');
    if (end == at)
        return at;
    return end ? end + (*end == '"' ? 1 : 2) : at + strlen(at);
}

static const char *skip_word(const char *at)
{
    for (;;) {
        if (isalnum((unsigned char)*at) || *at == '_' || *at == '$' || *at == '%' || *at == '.')
            at++;
        else if (at[0] == ':' && at[1] == ':')
            at += 2;
        else
            return at;
    }
}

void ptx_seek(ptx_lexer *lexer, const char *position)
{
    for (const char *before = NULL; before != position;) {
        before = position;
        while (isspace((unsigned char)*position))
            position++;
        position = skip_comment_or_string(position);
    }
    size_t length = skip_word(position) - position;
    lexer->token = (ptx_token){position, length || !*position ? length : 1};
}

ptx_token ptx_take(ptx_lexer *lexer)
{
    ptx_token token = lexer->token;
    if (!token.length)
        ptx_reject(lexer, "the text ends too early", token);
    ptx_seek(lexer, token.text + token.length);
    return token;
}

bool ptx_accept(ptx_lexer *lexer, const char *text)
{
    if (!token_is(lexer->token, text))
        return false;
    ptx_take(lexer);
    return true;
}

void ptx_expect(ptx_lexer *lexer, const char *text)
{
    if (!ptx_accept(lexer, text))
        ptx_reject(lexer, "unexpected", lexer->token);
}

uint64_t ptx_take_integer(ptx_lexer *lexer)
{
    bool negative = ptx_accept(lexer, "-");
    ptx_token token = ptx_take(lexer);
    char *end;
    bool binary = token.text[0] == '0' && token.text[1] == 'b';
    uint64_t value = binary ? strtoull(token.text + 2, &end, 2) : strtoull(token.text, &end, 0);
    if (end == token.text || end + (*end == 'U') != token.text + token.length)
        ptx_reject(lexer, "not an integer:", token);
    return negative ? -value : value;
}

void ptx_skip_line(ptx_lexer *lexer)
{
    ptx_seek(lexer, strchrnul(lexer->token.text, '\n'));
}

void ptx_skip_past(ptx_lexer *lexer, const char *text)
{
    while (!token_is(ptx_take(lexer), text))
        continue;
}

void ptx_skip_braces(ptx_lexer *lexer)
{
    const char *at = lexer->token.text + 1;
    for (int depth = 1; depth > 0;) {
        at = strpbrk(at, "{}/\"");
        if (!at)
            ptx_reject(lexer, "never closed:", lexer->token);
        depth += (*at == '{') - (*at == '}');
        const char *after = skip_comment_or_string(at);
        at = after == at ? at + 1 : after;
    }
    ptx_seek(lexer, at);
}

ptx_declaration ptx_take_declaration(ptx_lexer *lexer)
{
    ptx_declaration variable = {0};
    uint64_t elements = 1;
    bool is_pointer = false; /* then .align is about what it points to */
    while (lexer->token.text[0] == '.') {
        ptx_token word = ptx_take(lexer);
        ptx_type type = ptx_type_named(word.text + 1, word.length - 1);
        if (type) {
            variable.type = type;
        } else if (token_is(word, ".align")) {
            uint32_t alignment = ptx_take_integer(lexer);
            variable.alignment = is_pointer ? variable.alignment : alignment;
        } else if (token_is(word, ".ptr") || is_pointer) {
            is_pointer = true;
        } else {
            ptx_reject(lexer, "unknown attribute", word);
        }
    }
    variable.name = ptx_take(lexer);
    if (!variable.type)
        ptx_reject(lexer, "no type for", variable.name);
    while (ptx_accept(lexer, "[")) {
        uint64_t count = token_is(lexer->token, "]") ? 0 : ptx_take_integer(lexer);
        if (__builtin_mul_overflow(elements, count, &elements) || elements > MAX_VARIABLE_BYTES)
            ptx_reject(lexer, "too large:", variable.name);
        ptx_expect(lexer, "]");
    }
    uint32_t element_bytes = (ptx_types[variable.type].bits + 7) / 8;
    variable.bytes = elements * element_bytes;
    if (!variable.alignment)
        variable.alignment = element_bytes;
    return variable;
}

uint32_t ptx_place(uint32_t *bytes, const ptx_declaration *declaration)
{
    uint32_t alignment = declaration->alignment;
    uint32_t offset = (*bytes + alignment - 1) / alignment * alignment;
    *bytes = offset + declaration->bytes;
    return offset;
}

void ptx_reject(ptx_lexer *lexer, const char *problem, ptx_token culprit)
{
    int line = 1;
    for (const char *at = lexer->start; at < culprit.text; at++)
        line += *at == '\n';
    ptx_set_error(lexer->error, PTX_ERR_INVALID, "PTX line %d: %s '%.*s'", line, problem,
                  (int)culprit.length, culprit.text);
    longjmp(lexer->failure, 1);
}
