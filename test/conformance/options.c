#include <argp.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <strings.h>

#include "base/settings.h"
#include "test/conformance/suite.h"

suite_options options = {
    .world = {.ranks = 4, .seed = 1},
    .effort = EFFORT_NORMAL,
    .sharing = -1,
    .multicast = -1,
};

const char *const sharing_names[] = {"cpu", "fabric", "vmm", "ipc", "host", NULL};

enum {
    DEVICE = 256,
    LAYOUT,
    HOSTS,
    BUFFER,
    EFFORT,
    SEED,
    TIMEOUT,
    SHARING,
    MULTICAST,
    PATH,
    REFUSED,
    LIST,
    MACHINE
};

static const struct argp_option known[] = {
    {"ranks", 'n', "N", 0, "The world size (4)"},
    {"device", DEVICE, "cpu|cuda", 0, "The back end (cpu). Ranks take the GPUs in turn."},
    {"layout", LAYOUT, "NAME", 0, "processes (the default), threads, or one-thread for GPUs"},
    {"hosts", HOSTS, "N", 0, "Spread the processes over N simulated hosts"},
    {"max-buffer-bytes", BUFFER, "BYTES", 0, "A small buffer, such as 256K, makes rounds cheap"},
    {"effort", EFFORT, "LEVEL", 0, "quick, normal (the default) or wide"},
    {"seed", SEED, "N", 0, "Of the inputs (1)"},
    {"timeout", TIMEOUT, "SECONDS", 0, "Of each wait (60)"},
    {"expect-sharing", SHARING, "MODE", 0, "Fail unless it is cpu, fabric, vmm, ipc or host"},
    {"expect-multicast", MULTICAST, "yes|no", 0, "Fail unless multicast is on, or off"},
    {"expect-path", PATH, "TEXT", 0, "Fail unless a 64 KiB all-reduce's path holds TEXT"},
    {"may-be-refused", REFUSED, 0, 0, "Exit with 77 if the machine cannot give the settings"},
    {"list", LIST, 0, 0, "Print the chosen tests' names"},
    {"machine", MACHINE, 0, 0,
     "Print the number of GPUs, whether they have peer access and multicast, and their name"},
    {0},
};

static int choice(struct argp_state *state, const char *text, const char *const *names)
{
    for (int i = 0; names[i]; i++)
        if (strcasecmp(text, names[i]) == 0)
            return i;
    argp_error(state, "\"%s\" is not one of that option's values", text);
    return 0;
}

static int number(struct argp_state *state, const char *text, long lowest, long highest)
{
    char *end;
    long value = strtol(text, &end, 10);

    if (end == text || *end || value < lowest || value > highest)
        argp_error(state, "\"%s\" is not a number from %ld to %ld", text, lowest, highest);
    return (int)value;
}

static void check_together(struct argp_state *state)
{
    const world_spec *world = &options.world;

    if (world->layout == LAYOUT_ONE_THREAD && !world->cuda)
        argp_error(state, "--layout one-thread needs --device cuda");
    if (world->hosts > 1 && (world->layout != LAYOUT_PROCESSES || world->ranks % world->hosts))
        argp_error(state, "--hosts needs processes, and the same number of them on each host");
}

#define CHOICE(...) choice(state, text, (const char *const[]){__VA_ARGS__, NULL})

static error_t parse(int key, char *text, struct argp_state *state)
{
    world_spec *world = &options.world;

    switch (key) {
    case 'n':
        world->ranks = number(state, text, 1, ONEHOP_MAX_RANKS);
        break;
    case DEVICE:
        world->cuda = CHOICE("cpu", "cuda");
        break;
    case LAYOUT:
        world->layout = CHOICE("processes", "threads", "one-thread");
        break;
    case HOSTS:
        world->hosts = number(state, text, 1, ONEHOP_MAX_RANKS);
        break;
    case BUFFER:
        if (oh_parse_bytes("--max-buffer-bytes", text, &world->max_buffer_bytes))
            argp_error(state, "%s", onehop_last_error());
        break;
    case EFFORT:
        options.effort = CHOICE("quick", "normal", "wide");
        break;
    case SEED:
        world->seed = number(state, text, 0, INT_MAX);
        break;
    case TIMEOUT:
        world->timeout_ms = 1000 * number(state, text, 1, 86400);
        world->deadline_s = 5 * (world->timeout_ms / 1000) + 60;
        break;
    case SHARING:
        options.sharing = choice(state, text, sharing_names);
        break;
    case MULTICAST:
        options.multicast = CHOICE("no", "yes");
        break;
    case PATH:
        options.path = text;
        break;
    case REFUSED:
        options.may_be_refused = true;
        break;
    case LIST:
        options.list = true;
        break;
    case MACHINE:
        options.machine = true;
        break;
    case ARGP_KEY_ARGS:
        options.patterns = state->argv + state->next;
        options.pattern_count = state->argc - state->next;
        break;
    case ARGP_KEY_SUCCESS:
        check_together(state);
        break;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

void parse_options(int argc, char **argv)
{
    static const struct argp parser = {
        known, parse, "[GROUP | GLOB]...",
        "Checks onehop against its definition, on ranks that it starts itself.\v"
        "A GLOB is matched against GROUP/TEST. With neither, all groups run but huge, full-graphs, "
        "fallback, workload and worlds. onehop's settings come from the environment."};

    argp_parse(&parser, argc, argv, 0, NULL, NULL);
}
