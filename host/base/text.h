/* Values as people type them. Nothing here depends on the locale. */
#ifndef OH_BASE_TEXT_H
#define OH_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A piece of a string; print it with "%.*s". */
typedef struct {
    const char *start;
    int length;
} oh_span;

/* Without the white space around it. */
oh_span oh_trim(const char *text);
oh_span oh_trim_range(const char *start, const char *end);

/* Cuts at the first `separator` and trims both sides. Without one, `before` is all of it. */
bool oh_split(oh_span text, char separator, oh_span *before, oh_span *after);

/* Takes the next comma-separated item off the list, trimmed. False when none is left. */
bool oh_next_item(oh_span *list, oh_span *item);

/* Whether `text` is one of the space-separated `words`, whatever its case, '-', '_' and spaces. */
bool oh_is_one_of(oh_span text, const char *words);

typedef struct {
    const char *names; /* as for oh_is_one_of; NULL ends a table */
    uint64_t factor;
} oh_unit;

/* A decimal number times its unit, rounded up; with no unit, times `bare_factor`. A fraction of a
 * unit of 1, or a result past 64 bits, is refused. `units` may be NULL. */
bool oh_parse_quantity(oh_span text, uint64_t bare_factor, const oh_unit *units, uint64_t *value);

/* A whole number up to `most`, in decimal or after "0x". */
bool oh_parse_whole(oh_span text, uint64_t most, uint64_t *value);

/* "65536", "64K", "64 KiB", "1.5m". Units are powers of 1024. */
bool oh_parse_size(oh_span text, uint64_t *bytes);

bool oh_parse_switch(oh_span text, bool *on);

typedef struct {
    char text[32];
} oh_words;

/* Exact, in the largest unit that divides it, or in quarters of a KiB: "14 KiB", "2.75 KiB",
 * "100 B". */
oh_words oh_size_words(size_t bytes);

#endif
