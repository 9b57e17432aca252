/* What a module knows about its text before any instruction is decoded. */
#ifndef SIM_PTX_MODULE_H
#define SIM_PTX_MODULE_H

#include "lexer.h"

typedef struct {
    ptx_token name;
    uint32_t space; /* MOD_SHARED, MOD_LOCAL or MOD_PARAM; 0 for registers */
    uint32_t value; /* an offset in the space, or the first register */
    uint32_t count; /* of registers declared as name<count> */
    bool is_pair;   /* a 128-bit register takes two rows */
} ptx_symbol;

struct ptx_kernel {
    ptx_module *module;
    char *name;
    const char *signature, *body, *end;
    bool described;
    ptx_kernel_info info;
    ptx_parameter *parameters;
    ptx_symbol *symbols; /* parameters and shared variables */
    size_t symbol_count;
    ptx_program *program;
};

typedef struct {
    ptx_token name;
    const char *signature; /* from the list of results, if it has one */
} ptx_function;

struct ptx_module {
    char *text;
    int architecture, major_version;
    ptx_kernel *kernels;
    size_t kernel_count;
    ptx_function *functions;
    size_t function_count;
    ptx_declaration *shared;
    size_t shared_count;
};

/* Returns a copy of the PTX in `image` that suits the architecture, or NULL. */
char *ptx_extract_text(const void *image, int architecture, ptx_error *error);

#endif
