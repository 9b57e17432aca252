#include "base/settings.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/nccl_settings.h"
#include "base/text.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* The spellings of each value, at its index; the first is the one that we print. */
static const char *const fallbacks[] = {"default", "nccl", "decline", "never", NULL};
static const char *const algorithms[] = {"auto", "one-shot", "two-shot", NULL};
static const char *const sharings[] = {"cpu", "fabric", "vmm", "ipc cudaipc", "host", NULL};
static const char *const isas[] = {"auto", "scalar", "neon", "avx2", "avx512", NULL};
static const char *const levels[] = {"off none 0", "error errors", "warn warning warnings",
                                     "info debug", NULL};
static const char *const distances[] = {"loc", "nvl nvb c2c", "pix", "pxb p2c pxn",
                                        "phb", "sys",         NULL};

/* The last three are NCCL's, for which no value is an error. */
typedef enum {
    TEXT,
    SECRET,
    DURATION,
    BYTES,
    WORD32,
    BOOLEAN,
    CHOICE,
    CHOICES,
    DISABLE,
    ENABLE,
    DISTANCE
} setting_type;

typedef struct {
    const char *name;
    size_t offset, bytes; /* of its field */
    const char *const *words;
    const char *expected;
    setting_type type;
    bool agreed;
} setting;

#define FIELD(field) offsetof(oh_settings, field), sizeof(((oh_settings *)0)->field)

static const setting table[] = {
    {"ONEHOP_LOG", FIELD(log_level), levels, "off, error, warn or info", CHOICE, false},
    {"ONEHOP_MULTI_HOST", FIELD(multi_host), NULL, "on or off", BOOLEAN, false},
    {"ONEHOP_ADDRESS", FIELD(address), .type = SECRET},
    {"ONEHOP_TOKEN", FIELD(token), .type = SECRET},
    {"NCCL_SOCKET_IFNAME", FIELD(interface), .type = TEXT},
    {"ONEHOP_HOST_ID", FIELD(host_id), .type = TEXT},
    {"ONEHOP_TIMEOUT", FIELD(timeout_ms), NULL,
     "a positive time such as 30, 30s, 500ms or 10min, or forever", DURATION, false},
    {"ONEHOP_WARN_AFTER", FIELD(warn_ms), NULL,
     "a positive time such as 30, 30s, 500ms or 10min, or forever", DURATION, false},
    {"ONEHOP_FALLBACK", FIELD(fallback), fallbacks, "nccl, decline or never", CHOICE, true},
    {"ONEHOP_TUNING", FIELD(tuning), .type = TEXT},
    {"ONEHOP_NCCL_LIBRARY", FIELD(nccl_library), .type = TEXT},
    {"ONEHOP_MAX_BUFFER_BYTES", FIELD(max_buffer_bytes), NULL, "a size such as 65536, 64K or 32MiB",
     BYTES, true},
    {"ONEHOP_ALGORITHM", FIELD(algorithm), algorithms, "auto, one-shot or two-shot", CHOICE, true},
    {"ONEHOP_FIRST_EPOCH", FIELD(first_epoch), NULL, "a whole number below 2^32", WORD32, true},
    {"ONEHOP_SHARING", FIELD(sharing), sharings, "auto, or a list of fabric, vmm, ipc and host",
     CHOICES, false},
    {"NCCL_P2P_DISABLE", FIELD(p2p_disabled), .type = DISABLE},
    {"NCCL_P2P_LEVEL", FIELD(p2p_level), distances, .type = DISTANCE},
    {"NCCL_SHM_DISABLE", FIELD(shm_disabled), .type = DISABLE},
    {"NCCL_CUMEM_ENABLE", FIELD(cumem), .type = ENABLE},
    {"NCCL_MNNVL_ENABLE", FIELD(mnnvl), .type = ENABLE},
    {"NCCL_MNNVL_CLIQUE_ID", FIELD(clique), .type = TEXT},
    {"NCCL_NVLS_ENABLE", FIELD(nvls), .type = ENABLE},
    {"NCCL_GRAPH_MIXING_SUPPORT", FIELD(graph_mixing), .type = ENABLE},
    {"NCCL_LAUNCH_ORDER_IMPLICIT", FIELD(implicit_order), .type = ENABLE},
    {"ONEHOP_MULTICAST", FIELD(multicast), NULL, "on or off", BOOLEAN, false},
    {"ONEHOP_DEPENDENT_LAUNCH", FIELD(dependent_launch), NULL, "on or off", BOOLEAN, false},
    {"ONEHOP_CPU_ISA", FIELD(isa), isas, "auto, scalar, neon, avx2 or avx512", CHOICE, false},
};

#define EVERY_SHARING ((2U << ONEHOP_SHARING_HOST) - 1)

static const oh_settings defaults = {
    .timeout_ms = 10 * 60 * 1000,
    .warn_ms = 60 * 1000,
    .fallback = ONEHOP_FALLBACK_NCCL,
    .sharing = EVERY_SHARING,
    .p2p_level = OH_SYS,
    .cumem = true,
    .mnnvl = true,
    .nvls = true,
    .graph_mixing = true,
    .multicast = true,
    .dependent_launch = true,
    .log_level = OH_LOG_WARN,
};

/* Numbers move to and from fields of any width by their first bytes. */
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "onehop needs a little-endian host");

const char *oh_environment(const char *name)
{
    const char *value = getenv(name);
    return value && oh_trim(value).length ? value : NULL;
}

static bool parse_choice(oh_span text, const char *const *words, uint64_t *value)
{
    for (*value = 0; words[*value]; ++*value)
        if (oh_is_one_of(text, words[*value]))
            return true;
    return false;
}

static bool parse_sharing(oh_span list, uint64_t *bits)
{
    oh_span item;
    uint64_t index;

    if (oh_is_one_of(list, "auto all")) {
        *bits = EVERY_SHARING;
        return true;
    }
    for (*bits = 0; oh_next_item(&list, &item); *bits |= 1U << index)
        if (!parse_choice(item, sharings, &index) || index == ONEHOP_SHARING_CPU)
            return false;
    return *bits != 0;
}

static bool parse_duration(oh_span text, uint64_t *milliseconds)
{
    static const oh_unit units[] = {
        {"ms msec millisecond milliseconds", 1},
        {"s sec secs second seconds", 1000},
        {"m min mins minute minutes", 60 * 1000},
        {"h hr hour hours", 60 * 60 * 1000},
        {NULL, 0},
    };

    if (oh_is_one_of(text, "forever never inf infinite infinity") ||
        (text.length == 2 && !memcmp(text.start, "-1", 2))) {
        *milliseconds = (uint64_t)ONEHOP_FOREVER;
        return true;
    }
    return oh_parse_quantity(text, 1000, units, milliseconds) && *milliseconds > 0 &&
           *milliseconds <= INT64_MAX;
}

onehop_status oh_parse_bytes(const char *what, const char *text, size_t *bytes)
{
    oh_span span = oh_trim(text);
    uint64_t value;

    if (!oh_parse_size(span, &value))
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "%s is \"%.*s\"; it must be a size such as 65536, 64K or 32MiB", what,
                       span.length < 100 ? span.length : 100, span.start);
    *bytes = value;
    return ONEHOP_OK;
}

/* NCCL also takes the numbers of its old versions, which had no NVL, and ignores anything else. */
static oh_distance parse_distance(oh_span text)
{
    const long old = strtol(text.start, NULL, 0);
    uint64_t named;

    if (parse_choice(text, distances, &named))
        return named;
    if (*text.start < '0' || *text.start > '9' || old >= 4)
        return OH_SYS;
    return old ? OH_NVL + old : OH_LOC;
}

static bool parse(const setting *entry, oh_span text, uint64_t *value)
{
    bool on = false;

    switch (entry->type) {
    case DISABLE:
        *value = oh_parse_switch(text, &on) ? on : strtoll(text.start, NULL, 0) == 1;
        return true;
    case ENABLE:
        *value = strtoll(text.start, NULL, 0) != 0;
        return true;
    case DISTANCE:
        *value = parse_distance(text);
        return true;
    case BOOLEAN:
        if (!oh_parse_switch(text, &on))
            return false;
        *value = on;
        return true;
    case DURATION:
        return parse_duration(text, value);
    case BYTES:
        return oh_parse_size(text, value);
    case WORD32:
        return oh_parse_whole(text, UINT32_MAX, value);
    case CHOICES:
        return parse_sharing(text, value);
    default:
        return parse_choice(text, entry->words, value);
    }
}

static onehop_status read_one(const setting *entry, oh_settings *settings)
{
    oh_nccl_value found;
    const char *raw = strncmp(entry->name, "NCCL_", 5) ? oh_environment(entry->name)
                                                       : oh_nccl_setting(entry->name, &found);
    char *field = (char *)settings + entry->offset;
    uint64_t value;

    if (!raw)
        return ONEHOP_OK;
    oh_span text = oh_trim(raw);
    if (entry->type == TEXT || entry->type == SECRET) {
        /* The value stays out of the message: it may be a secret. */
        if ((size_t)text.length >= entry->bytes)
            return oh_fail(ONEHOP_ERR_ARGUMENT, "%s is too long; the limit is %zu characters",
                           entry->name, entry->bytes - 1);
        memcpy(field, text.start, text.length);
        return ONEHOP_OK;
    }
    if (!parse(entry, text, &value))
        return oh_fail(ONEHOP_ERR_ARGUMENT, "%s is \"%.*s\"; it must be %s", entry->name,
                       text.length < 100 ? text.length : 100, text.start, entry->expected);
    memcpy(field, &value, entry->bytes);
    return ONEHOP_OK;
}

static bool is_named(const char *variable, const char *name)
{
    size_t length = strlen(name);
    return !strncmp(variable, name, length) && variable[length] == '=';
}

static bool is_unknown(const char *variable)
{
    static const char *const others[] = {"ONEHOP_RANK", "ONEHOP_WORLD_SIZE", "ONEHOP_JOB",
                                         "ONEHOP_DROP_IN", "ONEHOP_BUILD"};

    if (strncasecmp(variable, "ONEHOP_", 7) || !strncmp(variable, "ONEHOP_TEST_", 12))
        return false;
    for (size_t i = 0; i < COUNT(others); i++)
        if (is_named(variable, others[i]))
            return false;
    for (size_t i = 0; i < COUNT(table); i++)
        if (is_named(variable, table[i].name))
            return false;
    return true;
}

static void warn_of_unknown_names(void)
{
    static atomic_bool warned;
    bool ours = false;

    for (char **variable = environ; variable && *variable; variable++) {
        if (!is_unknown(*variable))
            continue;
        if (!ours && atomic_exchange(&warned, true))
            return;
        ours = true;
        oh_log(OH_LOG_WARN, -1, "%.*s is not one of onehop's settings, so it is ignored",
               (int)strcspn(*variable, "="), *variable);
    }
}

void oh_settings_read_log_level(void)
{
    oh_settings settings = defaults;

    read_one(&table[0], &settings);
    oh_log_set_level(settings.log_level);
}

onehop_status oh_settings_read(oh_settings *settings)
{
    onehop_status status = ONEHOP_OK;

    *settings = defaults;
    /* Backwards, so that the first bad one is reported. */
    for (size_t i = COUNT(table); i-- > 0;) {
        onehop_status its = read_one(&table[i], settings);
        status = its ? its : status;
    }
    oh_log_set_level(settings->log_level);
    warn_of_unknown_names();
    if (settings->fallback == ONEHOP_FALLBACK_DEFAULT)
        settings->fallback = defaults.fallback;
    return status;
}

const char *oh_sharing_opt_out(const oh_settings *settings, onehop_sharing mode)
{
    if (!(settings->sharing & 1U << mode))
        return "left out of ONEHOP_SHARING";
    /* NCCL then orders the calls of different communicators, and our kernels would stand outside
     * that order. With nothing shared, every call falls back. */
    if (settings->implicit_order)
        return "NCCL_LAUNCH_ORDER_IMPLICIT is set";
    if (mode == ONEHOP_SHARING_HOST)
        return settings->shm_disabled ? "NCCL_SHM_DISABLE is set" : NULL;
    if (settings->p2p_disabled)
        return "NCCL_P2P_DISABLE is set";
    if (settings->p2p_level == OH_LOC)
        return "NCCL_P2P_LEVEL is LOC";
    if (mode != ONEHOP_SHARING_IPC && !settings->cumem)
        return "NCCL_CUMEM_ENABLE is 0";
    return mode == ONEHOP_SHARING_FABRIC && !settings->mnnvl ? "NCCL_MNNVL_ENABLE is 0" : NULL;
}

const char *oh_multicast_opt_out(const oh_settings *settings)
{
    if (!settings->multicast)
        return "ONEHOP_MULTICAST is off";
    return settings->nvls ? NULL : "NCCL_NVLS_ENABLE is 0";
}

static void show_sharing(uint64_t bits, char *text, size_t size)
{
    size_t length = 0;

    for (int mode = ONEHOP_SHARING_FABRIC; sharings[mode]; mode++)
        if (bits >> mode & 1)
            length += snprintf(text + length, size - length, "%s%.*s", length ? "," : "",
                               (int)strcspn(sharings[mode], " "), sharings[mode]);
}

static void show(const setting *entry, const oh_settings *settings, char *text, size_t size)
{
    const char *field = (const char *)settings + entry->offset;
    uint64_t value = 0;

    if (entry->type == TEXT || entry->type == SECRET) {
        snprintf(text, size, "%s", entry->type == SECRET && *field ? "(not shown)" : field);
        return;
    }
    memcpy(&value, field, entry->bytes);
    if (entry->type == CHOICES)
        show_sharing(value, text, size);
    else if (entry->words)
        snprintf(text, size, "%.*s", (int)strcspn(entry->words[value], " "), entry->words[value]);
    else if (entry->type == BOOLEAN || entry->type == DISABLE || entry->type == ENABLE)
        snprintf(text, size, "%s", value ? "on" : "off");
    else if (entry->type != DURATION)
        snprintf(text, size, "%" PRIu64, value);
    else if (value == (uint64_t)ONEHOP_FOREVER)
        snprintf(text, size, "forever");
    else
        snprintf(text, size, "%" PRIu64 "%s", value % 1000 ? value : value / 1000,
                 value % 1000 ? "ms" : "s");
}

const char *oh_setting_show(const oh_settings *settings, size_t index, char *text, size_t size)
{
    if (index >= COUNT(table))
        return NULL;
    show(&table[index], settings, text, size);
    return table[index].name;
}

void oh_settings_agreed(const oh_settings *settings, char terms[][OH_TERM_BYTES])
{
    for (const setting *entry = table; entry < table + COUNT(table); entry++) {
        if (entry->agreed) {
            int length = snprintf(*terms, OH_TERM_BYTES, "%s=", entry->name);
            show(entry, settings, *terms++ + length, OH_TERM_BYTES - length);
        }
    }
}
