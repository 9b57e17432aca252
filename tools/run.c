/* onehop-run: starts the ranks of a job on this host. */
#include <argp.h>

#include "base/text.h"
#include "onehop.h"
#include "tools/spawn.h"

#define TEXT(number) #number
#define VERSION(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

const char *argp_program_version =
    "onehop-run " VERSION(ONEHOP_VERSION_MAJOR, ONEHOP_VERSION_MINOR, ONEHOP_VERSION_PATCH);

enum { BIND_TO = 256 };

typedef struct {
    uint64_t ranks;
    bool pin;
    char **command;
} request;

static error_t parse_option(int key, char *argument, struct argp_state *state)
{
    request *wanted = state->input;

    switch (key) {
    case 'n':
        if (!oh_parse_whole(oh_trim(argument), ONEHOP_MAX_RANKS, &wanted->ranks) || !wanted->ranks)
            argp_error(state, "-n is \"%s\"; it must be 1 to %d", argument, ONEHOP_MAX_RANKS);
        return 0;
    case BIND_TO:
        wanted->pin = oh_is_one_of(oh_trim(argument), "core cores");
        if (!wanted->pin && !oh_is_one_of(oh_trim(argument), "none"))
            argp_error(state, "--bind-to is \"%s\"; it must be core or none", argument);
        return 0;
    case ARGP_KEY_ARG:
        wanted->command = &state->argv[state->next - 1];
        state->next = state->argc;
        return 0;
    case ARGP_KEY_END:
        if (!wanted->command)
            argp_error(state, "no program was given");
        if (!wanted->ranks)
            argp_error(state, "the number of ranks is missing: give -n");
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

int main(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"ranks", 'n', "N", 0, "How many ranks to start", 0},
        {"bind-to", BIND_TO, "core|none", 0, "Pin each rank to a core (default: none)", 0},
        {0},
    };
    static const struct argp parser = {
        .options = options,
        .parser = parse_option,
        .args_doc = "PROGRAM [ARGUMENT...]",
        .doc = "Start N copies of PROGRAM on this host as the ranks of one job.\v"
               "Signals are passed on to the ranks. When one fails, the job ends with its exit "
               "status, or with 128 plus the signal that killed it.",
    };
    request wanted = {0};

    argp_parse(&parser, argc, argv, ARGP_IN_ORDER, NULL, &wanted);
    return oh_spawn_ranks((int)wanted.ranks, wanted.pin, wanted.command);
}
