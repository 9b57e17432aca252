#include "tools/probe/options.h"

#include <argp.h>
#include <string.h>

#include "base/text.h"
#include "tools/version.h"

const char *argp_program_version = "onehop-probe " OH_VERSION_TEXT;

enum { CHECK = 256, REQUIRE, JSON, TOPOLOGY, GPUS, SETTINGS, HIDDEN_SIZE };
enum { USUAL_HIDDEN_SIZE = 7168, LARGEST_HIDDEN_SIZE = 1 << 20 };

static const struct {
    const char *name, *spellings;
} needs[NEEDS] = {
    {"gpu", "gpu gpus cuda"},        {"peer-access", "peer-access p2p"}, {"nvlink", "nvlink"},
    {"multicast", "multicast nvls"}, {"fabric", "fabric mnnvl"},         {"nccl", "nccl"},
};

const char *probe_need_name(probe_need need)
{
    return needs[need].name;
}

static void parse_needs(struct argp_state *state, const char *text, probe_options *options)
{
    oh_span list = oh_trim(text);
    bool any = false;

    for (oh_span item; oh_next_item(&list, &item);) {
        probe_need need = 0;
        while (need < NEEDS && !oh_is_one_of(item, needs[need].spellings))
            need++;
        if (need < NEEDS)
            any = options->needs[need] = true;
        else
            argp_error(state,
                       "--require has \"%.*s\"; it takes gpu, peer-access, nvlink, multicast, "
                       "fabric and nccl, with commas between",
                       item.length, item.start);
    }
    /* An unset variable in a script must not open a gate. */
    if (!any)
        argp_error(state, "--require is empty");
}

static error_t parse_option(int key, char *argument, struct argp_state *state)
{
    probe_options *options = state->input;
    uint64_t number = 0;

    switch (key) {
    case CHECK:
        options->check = true;
        return 0;
    case REQUIRE:
        parse_needs(state, argument, options);
        return 0;
    case JSON:
        options->json = true;
        return 0;
    case SETTINGS:
        options->settings = true;
        return 0;
    case HIDDEN_SIZE:
        if (!oh_parse_whole(oh_trim(argument), LARGEST_HIDDEN_SIZE, &number) || !number)
            argp_error(state, "--hidden-size takes a number from 1 to %d, not \"%s\"",
                       LARGEST_HIDDEN_SIZE, argument);
        options->hidden_size = (unsigned)number;
        return 0;
    case TOPOLOGY:
        options->topology = argument;
        return 0;
    case GPUS:
        options->gpus = argument;
        return 0;
    case ARGP_KEY_ARG:
        argp_error(state,
                   "\"%s\" is not an option; a file follows --topology, and a list is one "
                   "word, with commas",
                   argument);
        return 0;
    case ARGP_KEY_END:
        if (options->check && options->topology)
            argp_error(state, "--check runs on this host, so it cannot go with --topology");
        if (options->settings && (options->check || options->topology || options->gpus ||
                                  memchr(options->needs, true, sizeof options->needs)))
            argp_error(state, "--settings examines no machine, so it goes only with --json");
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

void probe_parse_options(int argc, char **argv, probe_options *options)
{
    static const struct argp_option table[] = {
        {"check", CHECK, NULL, 0, "Time real transfers between every two ranks", 0},
        {"require", REQUIRE, "LIST", 0,
         "Fail unless the GPUs have all of these: gpu, peer-access, nvlink, multicast, fabric, "
         "nccl",
         0},
        {"hidden-size", HIDDEN_SIZE, "N", 0, "The model's, to answer in tokens (default: 7168)", 0},
        {"json", JSON, NULL, 0, "Print JSON", 0},
        {"topology", TOPOLOGY, "FILE", 0, "Read another machine's hwloc XML", 0},
        {"gpus", GPUS, "LIST", 0, "Only these, by nvidia-smi's numbers or by UUID", 0},
        {"settings", SETTINGS, NULL, 0, "List every setting with its value", 0},
        {0},
    };
    static const struct argp parser = {
        .options = table,
        .parser = parse_option,
        .doc = "Show the GPUs' links, the calls that onehop takes, and what is in its way.\v"
               "Examples:\n"
               "  onehop-probe --hidden-size 4096 --gpus 0-3\n"
               "  onehop-probe --check --require nvlink,multicast\n"
               "  onehop-probe --topology node.xml --gpus 0,1,4,5\n"
               "  srun -N 2 --ntasks-per-node 4 onehop-probe --check --require fabric\n\n"
               "Exit status: 0 fine, 1 a transfer failed, 2 a requirement is not met, 3 one is "
               "unknown, 4 a pair is an outlier, 64 bad input, 70 the probe itself failed.",
    };

    options->hidden_size = USUAL_HIDDEN_SIZE;
    argp_parse(&parser, argc, argv, 0, NULL, options);
}
