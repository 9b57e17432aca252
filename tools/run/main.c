/* onehop-run: starts the ranks of a job on this host. */
#include <argp.h>
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "onehop.h"
#include "tools/run/preload.h"
#include "tools/run/spawn.h"
#include "tools/version.h"

const char *argp_program_version = "onehop-run " OH_VERSION_TEXT;

enum { BIND_TO = 256, REPORT_BINDINGS, NCCL };

typedef struct {
    uint64_t ranks;
    bool binding_given, report;
    oh_binding binding;
    bool nccl;
    char **command;
} request;

static void parse_binding(request *wanted, const char *text, struct argp_state *state)
{
    static const char *const names[] = {
        [OH_BIND_NONE] = "none off",         [OH_BIND_SHARE] = "share",
        [OH_BIND_CORE] = "core cores",       [OH_BIND_NUMA] = "numa node numanode",
        [OH_BIND_SOCKET] = "socket package",
    };

    wanted->binding_given = !oh_is_one_of(oh_trim(text), "auto");
    for (wanted->binding = 0; wanted->binding <= OH_BIND_SOCKET; wanted->binding++)
        if (oh_is_one_of(oh_trim(text), names[wanted->binding]))
            return;
    if (wanted->binding_given)
        argp_error(state, "--bind-to is \"%s\"; it must be auto, share, core, numa, socket or none",
                   text);
}

/* Only a rank knows which GPU it will take, and so which socket is near it. */
static bool may_use_gpus(const request *wanted)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");

    if (visible && (!*visible || !strcmp(visible, "-1")))
        return false;
    return wanted->nccl || dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
}

static error_t parse_option(int key, char *argument, struct argp_state *state)
{
    request *wanted = state->input;

    switch (key) {
    case 'n':
        /* mpirun's "-np 2" reads as -n with the value "p". */
        if (!strcmp(argument, "p") && state->next < state->argc)
            argument = state->argv[state->next++];
        if (!oh_parse_whole(oh_trim(argument), ONEHOP_MAX_RANKS, &wanted->ranks) || !wanted->ranks)
            argp_error(state, "-n is \"%s\"; it must be 1 to %d", argument, ONEHOP_MAX_RANKS);
        return 0;
    case BIND_TO:
        parse_binding(wanted, argument, state);
        return 0;
    case REPORT_BINDINGS:
        wanted->report = true;
        return 0;
    case NCCL:
        wanted->nccl = true;
        return 0;
    case ARGP_KEY_ARG:
        wanted->command = &state->argv[state->next - 1];
        state->next = state->argc;
        return 0;
    case ARGP_KEY_END:
        if (!wanted->command)
            argp_error(state, "no program was given");
        if (!wanted->ranks && (!wanted->nccl || wanted->report ||
                               (wanted->binding_given && wanted->binding != OH_BIND_NONE)))
            argp_error(state, "the number of ranks is missing: give -n");
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

int main(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"ranks", 'n', "N", 0, "How many ranks to start (also -np N)", 0},
        {"bind-to", BIND_TO, "WHAT", 0,
         "auto, share (an even share of the cores), core, numa, socket or none. The default, auto, "
         "is share unless there may be GPUs",
         0},
        {"report-bindings", REPORT_BINDINGS, NULL, 0, "Print each rank's CPUs and NUMA nodes", 0},
        {"nccl", NCCL, NULL, 0,
         "Run PROGRAM's small NCCL collectives on onehop. Without -n, PROGRAM is started once, "
         "with no rank",
         0},
        {0},
    };
    static const struct argp parser = {
        .options = options,
        .parser = parse_option,
        .args_doc = "PROGRAM [ARGUMENT...]",
        .doc =
            "Start N copies of PROGRAM on this host as the ranks of one job.\v"
            "Examples:\n"
            "  onehop-run -n 8 ./program\n"
            "  onehop-run --nccl torchrun --nproc-per-node 8 serve.py\n\n"
            "Signals are passed on to the ranks. When one fails, the job ends, and every rank that "
            "failed is listed. The exit status is 128 plus the signal if one was killed, else that "
            "of the first seen to fail.",
    };
    request wanted = {0};

    argp_parse(&parser, argc, argv, ARGP_IN_ORDER, NULL, &wanted);
    if (wanted.nccl)
        oh_preload_drop_in();
    if (!wanted.ranks) {
        execvp(wanted.command[0], wanted.command);
        err(errno == ENOENT ? 127 : 126, "cannot run %s", wanted.command[0]);
    }
    if (!wanted.binding_given)
        wanted.binding = may_use_gpus(&wanted) ? OH_BIND_NONE : OH_BIND_SHARE;
    return oh_spawn_ranks((int)wanted.ranks, wanted.binding, wanted.report, wanted.command);
}
