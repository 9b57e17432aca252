/* Sentences in fixed buffers, which are cut short rather than overrun. */
#ifndef PROBE_WORDS_H
#define PROBE_WORDS_H

#include <string.h>

#include "topo/links.h"

/* Adds to the string. Control characters become '?', since names come from other people's files. */
void probe_append(char *text, size_t size, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* For arrays. The arguments must not include the array itself. */
#define APPEND(text, ...) probe_append(text, sizeof(text), __VA_ARGS__)
#define PUT(text, ...) probe_append(memset(text, 0, 1), sizeof(text), __VA_ARGS__)

static inline const char *probe_plural(int count)
{
    return count == 1 ? "" : "s";
}

typedef struct {
    char text[24];
} probe_word;

/* As Linux spells it: "0000:3b:00.0". */
probe_word probe_address(oh_pci pci);

#endif
