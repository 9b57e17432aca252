/* Allocation and error sentences. */
#include "program.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static void *checked(void *memory)
{
    if (!memory) {
        fputs("onehop simulator: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *ptx_allocate(size_t count, size_t size)
{
    return checked(calloc(count ? count : 1, size ? size : 1));
}

void *ptx_grow(void *array, size_t count, size_t size)
{
    enum { FIRST_CAPACITY = 8 };
    if (!array)
        return ptx_allocate(FIRST_CAPACITY, size);
    bool full = count >= FIRST_CAPACITY && (count & (count - 1)) == 0;
    return full ? checked(realloc(array, 2 * count * size)) : array;
}

void ptx_set_error(ptx_error *error, ptx_code code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    error->code = code;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}
