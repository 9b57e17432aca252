#include "plan/tuning_text.h"

#include <string.h>
#include <sys/param.h>

#include "base/text.h"

enum { GPU, LINKS, MULTICAST, RANKS, ONE_SHOT, FALLBACK, KEYS = FALLBACK + OH_LIMITS };

static const char *const keys[KEYS] = {"gpu",
                                       "links",
                                       "multicast",
                                       "ranks",
                                       "two-shot-above",
                                       "all-reduce-below",
                                       "all-gather-below",
                                       "reduce-scatter-below"};

#define SHOWN(span) MIN((span).length, 60), (span).start

typedef struct {
    oh_tuning *tuning;
    int line, entry_line;
    size_t start, end; /* of the line, in the text */
    unsigned seen;     /* a bit for each key of the open entry */
} parser;

static bool parse_link(oh_span text, oh_link_kind *link)
{
    for (*link = 0; *link < OH_LINK_NONE; ++*link)
        if (oh_is_one_of(text, oh_link_name(*link)))
            return true;
    return false;
}

static bool parse_limit(oh_span text, size_t *bytes)
{
    *bytes = SIZE_MAX;
    return oh_is_one_of(text, "unlimited") || oh_parse_size(text, bytes);
}

/* Gives NULL, or what the value should have been. */
static const char *set(oh_tuning_entry *entry, int key, oh_span value)
{
    oh_machine *machine = &entry->machine;
    uint64_t ranks = 0;

    switch (key) {
    case GPU:
        snprintf(machine->model, sizeof machine->model, "%.*s", value.length, value.start);
        return value.length && value.length < OH_MODEL_BYTES ? NULL : "a name of under 96 letters";
    case LINKS:
        return parse_link(value, &machine->link)
                   ? NULL
                   : "nvswitch, fabric, nvlink, pcie, host, unknown or same-gpu";
    case MULTICAST:
        return oh_parse_switch(value, &machine->multicast) ? NULL : "on or off";
    case RANKS:
        if (!oh_parse_whole(value, ONEHOP_MAX_RANKS, &ranks) || !ranks)
            return "1 to 72";
        machine->world_size = (int)ranks;
        return NULL;
    default:
        return parse_limit(value, key == ONE_SHOT ? &entry->limits.one_shot_bytes
                                                  : &entry->limits.fallback_bytes[key - FALLBACK])
                   ? NULL
                   : "a size such as 65536, 64K or 2MiB, or unlimited";
    }
}

static onehop_status close_entry(parser *self)
{
    oh_tuning *tuning = self->tuning;

    if (!self->seen)
        return ONEHOP_OK;
    for (int key = 0; key < KEYS; key++)
        if (!(self->seen >> key & 1))
            return oh_fail(ONEHOP_ERR_ARGUMENT, "the entry at line %d has no %s", self->entry_line,
                           keys[key]);
    if (oh_tuning_find(tuning, &tuning->entries[tuning->count].machine) >= 0)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the entry at line %d is for the same machine as an earlier one",
                       self->entry_line);
    tuning->count++;
    self->seen = 0;
    return ONEHOP_OK;
}

static onehop_status open_entry(parser *self)
{
    oh_tuning *tuning = self->tuning;

    OH_TRY(close_entry(self));
    if (tuning->count == OH_TUNING_ENTRIES)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "it has over %d entries", OH_TUNING_ENTRIES);
    memset(&tuning->entries[tuning->count], 0, sizeof *tuning->entries);
    tuning->places[tuning->count].start = self->start;
    self->entry_line = self->line;
    return ONEHOP_OK;
}

static onehop_status parse_pair(parser *self, oh_span line)
{
    oh_span name;
    oh_span value;
    int key = 0;

    if (!oh_split(line, '=', &name, &value))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "line %d is \"%.*s\", not key = value", self->line,
                       SHOWN(line));
    while (key < KEYS && !oh_is_one_of(name, keys[key]))
        key++;
    if (key == KEYS)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "line %d has the unknown key \"%.*s\"", self->line,
                       SHOWN(name));
    if (key == GPU)
        OH_TRY(open_entry(self));
    else if (!self->seen || self->seen >> key & 1)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "line %d has %s %s; each entry starts with gpu",
                       self->line, keys[key], self->seen ? "again" : "outside an entry");

    const char *expected = set(&self->tuning->entries[self->tuning->count], key, value);
    if (expected)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "on line %d, %s is \"%.*s\"; it must be %s", self->line,
                       keys[key], SHOWN(value), expected);
    self->seen |= 1U << key;
    self->tuning->places[self->tuning->count].end = self->end;
    return ONEHOP_OK;
}

static onehop_status parse_version(oh_span line)
{
    const int length = (int)strlen(OH_TUNING_MAGIC);
    uint64_t version = 0;

    if (line.length <= length || !oh_is_one_of((oh_span){line.start, length}, OH_TUNING_MAGIC) ||
        !oh_parse_whole(oh_trim_range(line.start + length, line.start + line.length), UINT32_MAX,
                        &version))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "it does not start with \"" OH_TUNING_MAGIC " %d\"",
                       OH_TUNING_VERSION);
    if (version != OH_TUNING_VERSION)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "its version is %u, and this onehop reads version %d",
                       (unsigned)version, OH_TUNING_VERSION);
    return ONEHOP_OK;
}

onehop_status oh_tuning_parse(const char *text, size_t bytes, oh_tuning *tuning)
{
    bool has_byte_order_mark = bytes >= 3 && !memcmp(text, "\xef\xbb\xbf", 3);
    parser self = {.tuning = tuning, .end = has_byte_order_mark ? 3 : 0};
    bool versioned = false;

    tuning->count = 0;
    if (memchr(text, 0, bytes))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "it holds zero bytes; save it as UTF-8, not UTF-16");
    while (self.end < bytes) {
        self.start = self.end;
        self.line++;
        while (self.end < bytes && text[self.end] != '\n' && text[self.end] != '\r')
            self.end++;
        self.end += self.end + 1 < bytes && !memcmp(text + self.end, "\r\n", 2);
        self.end += self.end < bytes;

        oh_span line = oh_trim_range(text + self.start, text + self.end);
        oh_span comment;
        oh_split(line, '#', &line, &comment);
        if (!line.length)
            continue;
        OH_TRY(versioned ? parse_pair(&self, line) : parse_version(line));
        versioned = true;
    }
    return versioned ? close_entry(&self) : oh_fail(ONEHOP_ERR_ARGUMENT, "it is empty");
}

void oh_tuning_print(FILE *file, const oh_tuning_entry *entry)
{
    const oh_machine *machine = &entry->machine;

    fprintf(file, "%s = %s\n%s = %s\n%s = %s\n%s = %d\n", keys[GPU], machine->model, keys[LINKS],
            oh_link_name(machine->link), keys[MULTICAST], machine->multicast ? "on" : "off",
            keys[RANKS], machine->world_size);
    for (int key = ONE_SHOT; key < KEYS; key++) {
        size_t bytes = key == ONE_SHOT ? entry->limits.one_shot_bytes
                                       : entry->limits.fallback_bytes[key - FALLBACK];
        fprintf(file, "%s = %s\n", keys[key],
                bytes == SIZE_MAX ? "unlimited" : oh_size_words(bytes).text);
    }
}

int oh_tuning_find(const oh_tuning *tuning, const oh_machine *machine)
{
    for (int i = 0; i < tuning->count; i++) {
        const oh_machine *key = &tuning->entries[i].machine;
        if (key->world_size == machine->world_size && key->link == machine->link &&
            key->multicast == machine->multicast && !strcasecmp(key->model, machine->model))
            return i;
    }
    return -1;
}
