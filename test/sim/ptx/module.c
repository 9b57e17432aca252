/* Indexes a module's text, and reads a kernel's signature and declarations. */
#include "module.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_THREADS = 1024 };

/* Returns where the body starts, or NULL if there is only a prototype. */
static const char *skip_definition(ptx_lexer *lexer)
{
    while (!token_is(lexer->token, "{")) {
        if (ptx_accept(lexer, ".pragma"))
            ptx_skip_past(lexer, ";");
        else if (token_is(ptx_take(lexer), ";"))
            return NULL;
    }
    const char *body = lexer->token.text;
    ptx_skip_braces(lexer);
    return body;
}

static void index_kernel(ptx_module *module, ptx_lexer *lexer)
{
    ptx_token name = ptx_take(lexer);
    ptx_kernel kernel = {.module = module, .signature = lexer->token.text};
    kernel.body = skip_definition(lexer);
    if (!kernel.body)
        return;
    kernel.end = lexer->token.text;
    kernel.name = memcpy(ptx_allocate(name.length + 1, 1), name.text, name.length);
    *APPEND(module->kernels, module->kernel_count) = kernel;
}

static void index_function(ptx_module *module, ptx_lexer *lexer)
{
    ptx_function function = {.signature = lexer->token.text};
    if (ptx_accept(lexer, "("))
        ptx_skip_past(lexer, ")");
    function.name = ptx_take(lexer);
    if (skip_definition(lexer))
        *APPEND(module->functions, module->function_count) = function;
}

static void index_statement(ptx_module *module, ptx_lexer *lexer)
{
    if (ptx_accept(lexer, ".version")) {
        module->major_version = (int)strtol(lexer->token.text, NULL, 10);
        ptx_skip_line(lexer);
    } else if (token_is(lexer->token, ".address_size") || token_is(lexer->token, ".file")) {
        ptx_skip_line(lexer);
    } else if (ptx_accept(lexer, ".target")) {
        if (strncmp(lexer->token.text, "sm_", 3) != 0)
            ptx_reject(lexer, "unknown target", lexer->token);
        module->architecture = (int)strtol(lexer->token.text + 3, NULL, 10);
        ptx_skip_line(lexer);
    } else if (ptx_accept(lexer, ".entry")) {
        index_kernel(module, lexer);
    } else if (ptx_accept(lexer, ".func")) {
        index_function(module, lexer);
    } else if (ptx_accept(lexer, ".shared")) {
        ptx_declaration variable = ptx_take_declaration(lexer);
        *APPEND(module->shared, module->shared_count) = variable;
        ptx_expect(lexer, ";");
    } else if (ptx_accept(lexer, ".section")) {
        skip_definition(lexer);
    } else if (ptx_accept(lexer, ".global") || ptx_accept(lexer, ".const") ||
               ptx_accept(lexer, ".pragma")) {
        ptx_skip_past(lexer, ";"); /* a kernel that uses such a variable is refused */
    } else if (!ptx_accept(lexer, ".visible") && !ptx_accept(lexer, ".weak") &&
               !ptx_accept(lexer, ".extern")) {
        ptx_reject(lexer, "unknown directive", lexer->token);
    }
}

static bool index_module(ptx_module *module, ptx_error *error)
{
    ptx_lexer lexer = {.start = module->text, .error = error};
    if (setjmp(lexer.failure))
        return false;
    for (ptx_seek(&lexer, module->text); lexer.token.length;)
        index_statement(module, &lexer);
    return true;
}

ptx_module *ptx_module_load(const void *image, int architecture, ptx_error *error)
{
    ptx_module *module = ptx_allocate(1, sizeof *module);
    module->text = ptx_extract_text(image, architecture, error);
    if (module->text && index_module(module, error)) {
        if (module->architecture <= architecture)
            return module;
        ptx_set_error(error, PTX_ERR_NO_BINARY, "PTX for sm_%d cannot run on sm_%d",
                      module->architecture, architecture);
    }
    ptx_module_free(module);
    return NULL;
}

int ptx_module_major_version(const ptx_module *module)
{
    return module->major_version;
}

void ptx_module_free(ptx_module *module)
{
    if (!module)
        return;
    for (size_t i = 0; i < module->kernel_count; i++) {
        ptx_kernel *kernel = &module->kernels[i];
        ptx_program_free(kernel->program);
        free(kernel->symbols);
        free(kernel->parameters);
        free(kernel->name);
    }
    free(module->kernels);
    free(module->functions);
    free(module->shared);
    free(module->text);
    free(module);
}

int ptx_module_kernel_count(const ptx_module *module)
{
    return (int)module->kernel_count;
}

const char *ptx_module_kernel_name(const ptx_module *module, int index)
{
    return module->kernels[index].name;
}

static uint32_t declare(ptx_kernel *kernel, uint32_t space, uint32_t *bytes,
                        const ptx_declaration *variable)
{
    uint32_t offset = ptx_place(bytes, variable);
    *APPEND(kernel->symbols, kernel->symbol_count) =
        (ptx_symbol){.name = variable->name, .space = space, .value = offset};
    return offset;
}

static void read_parameters(ptx_kernel *kernel, ptx_lexer *lexer)
{
    ptx_kernel_info *info = &kernel->info;
    if (!ptx_accept(lexer, "("))
        return;
    while (ptx_accept(lexer, ".param")) {
        ptx_declaration variable = ptx_take_declaration(lexer);
        uint32_t offset = declare(kernel, MOD_PARAM, &info->parameter_bytes, &variable);
        *APPEND(kernel->parameters, info->parameter_count) =
            (ptx_parameter){offset, variable.bytes};
        ptx_accept(lexer, ",");
    }
    info->parameters = kernel->parameters;
    ptx_expect(lexer, ")");
}

static uint32_t read_dimensions(ptx_lexer *lexer, uint32_t size[3])
{
    for (int axis = 0; axis < 3; axis++)
        size[axis] = axis == 0 || ptx_accept(lexer, ",") ? ptx_take_integer(lexer) : 1;
    return size[0] * size[1] * size[2];
}

static void read_bounds(ptx_kernel_info *info, ptx_lexer *lexer)
{
    while (!token_is(lexer->token, "{")) {
        if (ptx_accept(lexer, ".maxntid"))
            info->max_threads = read_dimensions(lexer, (uint32_t[3]){0});
        else if (ptx_accept(lexer, ".reqntid"))
            info->max_threads = read_dimensions(lexer, info->required_threads);
        else if (ptx_accept(lexer, ".minnctapersm"))
            info->min_blocks = ptx_take_integer(lexer);
        else if (ptx_accept(lexer, ".maxnreg"))
            ptx_take_integer(lexer);
        else if (ptx_accept(lexer, ".pragma"))
            ptx_skip_past(lexer, ";");
        else
            ptx_reject(lexer, "unknown directive", lexer->token);
    }
}

/* Searches instead of parsing, because a program describes many kernels that it never launches. */
static bool next_declaration(const ptx_kernel *kernel, ptx_lexer *lexer, const char *space,
                             ptx_declaration *variable)
{
    size_t length = strlen(space);
    for (const char *at = lexer->token.text;
         at < kernel->end && (at = memmem(at, kernel->end - at, space, length)); at += length) {
        if (!strchr(" \t\n;{", at[-1]) || !isspace((unsigned char)at[length]))
            continue;
        ptx_seek(lexer, at + length);
        *variable = ptx_take_declaration(lexer);
        return true;
    }
    return false;
}

static bool body_has(const ptx_kernel *kernel, ptx_token word)
{
    return memmem(kernel->body, kernel->end - kernel->body, word.text, word.length);
}

static void read_variables(ptx_kernel *kernel, ptx_lexer *lexer)
{
    const ptx_module *module = kernel->module;
    ptx_kernel_info *info = &kernel->info;
    ptx_declaration variable;
    for (ptx_seek(lexer, kernel->body); next_declaration(kernel, lexer, ".local", &variable);)
        ptx_place(&info->local_bytes, &variable);
    for (ptx_seek(lexer, kernel->body); next_declaration(kernel, lexer, ".shared", &variable);)
        declare(kernel, MOD_SHARED, &info->shared_bytes, &variable);
    /* Arrays without a size go last: dynamic shared memory starts there. */
    for (int dynamic = 0; dynamic <= 1; dynamic++) {
        for (size_t i = 0; i < module->shared_count; i++) {
            const ptx_declaration *shared = &module->shared[i];
            if ((shared->bytes == 0) == dynamic &&
                (body_has(kernel, shared->name) || body_has(kernel, (ptx_token){"call", 4})))
                declare(kernel, MOD_SHARED, &info->shared_bytes, shared);
        }
    }
}

static bool describe(ptx_kernel *kernel, ptx_error *error)
{
    ptx_lexer lexer = {.start = kernel->module->text, .error = error};
    if (setjmp(lexer.failure))
        return false;
    kernel->symbol_count = 0;
    kernel->info = (ptx_kernel_info){.name = kernel->name,
                                     .architecture = kernel->module->architecture,
                                     .max_threads = MAX_THREADS};
    ptx_seek(&lexer, kernel->signature);
    read_parameters(kernel, &lexer);
    read_bounds(&kernel->info, &lexer);
    read_variables(kernel, &lexer);
    return true;
}

ptx_kernel *ptx_module_kernel(ptx_module *module, const char *name, ptx_error *error)
{
    for (size_t i = 0; i < module->kernel_count; i++) {
        ptx_kernel *kernel = &module->kernels[i];
        if (strcmp(kernel->name, name) != 0)
            continue;
        kernel->described = kernel->described || describe(kernel, error);
        return kernel->described ? kernel : NULL;
    }
    ptx_set_error(error, PTX_ERR_NOT_FOUND, "the module has no kernel named %s", name);
    return NULL;
}

const ptx_kernel_info *ptx_kernel_describe(const ptx_kernel *kernel)
{
    return &kernel->info;
}
