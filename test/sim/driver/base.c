#include "base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void say(const char *format, ...)
{
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "cudasim: %s\n", line);
}

static void *must_have(void *memory)
{
    if (!memory) {
        say("the host is out of memory");
        abort();
    }
    return memory;
}

void *allocate(size_t bytes)
{
    return must_have(calloc(1, bytes ? bytes : 1));
}

void *duplicate(const void *data, size_t bytes)
{
    return memcpy(must_have(malloc(bytes ? bytes : 1)), data, bytes);
}

void *grow(void *array, size_t count, size_t element_bytes)
{
    if (count & (count - 1))
        return array;
    return must_have(realloc(array, (count ? 2 * count : 1) * element_bytes));
}

int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}
