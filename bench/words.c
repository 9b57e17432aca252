#include "bench/words.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "base/text.h"

#define BLANKS " \t\r\n"

size_t bench_number(struct argp_state *state, const char *flag, const char *text, size_t least,
                    size_t most)
{
    const char *digits = text + strspn(text, BLANKS);
    char *end;
    size_t value = strtoull(digits, &end, 10);

    if (!isdigit((unsigned char)*digits) || end[strspn(end, BLANKS)] || value < least ||
        value > most)
        argp_error(state, "%s takes a whole number from %zu to %zu, not '%s'", flag, least, most,
                   text);
    return value;
}

size_t bench_bytes(struct argp_state *state, const char *flag, const char *text)
{
    size_t bytes = 0;

    if (oh_parse_bytes(flag, text, &bytes))
        argp_error(state, "%s", onehop_last_error());
    if (bytes < 1 || bytes > BENCH_MAX_BYTES)
        argp_error(state, "%s takes 1 byte to 64 GiB, not '%s'", flag, text);
    return bytes;
}

static int choose(struct argp_state *state, const char *what, const char *text,
                  const char *const *names, int count)
{
    char known[256] = "";

    for (int i = 0; i < count; i++) {
        if (oh_is_one_of(oh_trim(text), names[i]))
            return i;
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "", names[i]);
    }
    argp_error(state, "unknown %s '%s'; choose from %s", what, text, known);
    return 0;
}

bool bench_is_collective(const char *text)
{
    for (int i = 0; i < BENCH_COLLECTIVES; i++)
        if (oh_is_one_of(oh_trim(text), bench_kind_name(i)))
            return true;
    return false;
}

oh_collective bench_collective_named(struct argp_state *state, const char *text)
{
    const char *names[BENCH_COLLECTIVES];

    for (int i = 0; i < BENCH_COLLECTIVES; i++)
        names[i] = bench_kind_name(i);
    return choose(state, "collective", text, names, BENCH_COLLECTIVES);
}

onehop_dtype bench_dtype_named(struct argp_state *state, const char *text)
{
    static const struct {
        const char *name;
        onehop_dtype dtype;
    } aliases[] = {
        {"bfloat16", ONEHOP_BF16}, {"float16", ONEHOP_F16}, {"half", ONEHOP_F16},
        {"f16", ONEHOP_F16},       {"float32", ONEHOP_F32}, {"float", ONEHOP_F32},
        {"f32", ONEHOP_F32},       {"float64", ONEHOP_F64}, {"double", ONEHOP_F64},
        {"f64", ONEHOP_F64},
    };
    const char *names[OH_DTYPE_COUNT];

    for (size_t i = 0; i < sizeof aliases / sizeof *aliases; i++)
        if (oh_is_one_of(oh_trim(text), aliases[i].name))
            return aliases[i].dtype;
    for (int i = 0; i < OH_DTYPE_COUNT; i++)
        names[i] = oh_dtype_name(i);
    return choose(state, "--dtype", text, names, OH_DTYPE_COUNT);
}

onehop_op bench_op_named(struct argp_state *state, const char *text)
{
    const char *names[OH_OP_COUNT];

    for (int i = 0; i < OH_OP_COUNT; i++)
        names[i] = oh_op_name(i);
    return choose(state, "--op", text, names, OH_OP_COUNT);
}

bench_device_kind bench_device_named(struct argp_state *state, const char *text)
{
    static const char *const names[] = {"cpu", "cuda"};

    return choose(state, "--device", text, names, 2) ? BENCH_CUDA : BENCH_CPU;
}
