/* Runs the programs of consecutive seeds, each in processes of its own. */
#include <argp.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "test/soak/soak.h"
#include "test/support/team.h"

#define MOST_FAILURES 10

static struct {
    bool cuda, verbose;
    uint64_t seed, programs, seconds, most_ranks, timeout_s;
} options = {.seed = 1, .most_ranks = ONEHOP_MAX_RANKS, .timeout_s = 300};

static const struct argp_option known[] = {
    {"device", 'd', "cpu|cuda", 0, "The back end (cpu). cuda needs the simulator."},
    {"seed", 's', "N", 0, "Of the first program (1)"},
    {"programs", 'p', "N", 0, "Stop after N programs (1, unless --seconds is given)"},
    {"seconds", 't', "N", 0, "Start no program after N seconds"},
    {"most-ranks", 'n', "N", 0, "Pass over the seeds of larger worlds"},
    {"timeout", 'w', "SECONDS", 0, "Of each wait (300)"},
    {"verbose", 'v', 0, 0, "Print each world and call"},
    {0},
};

static uint64_t number(struct argp_state *state, const char *text, uint64_t most)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);

    if (*end || value < 1 || value > most)
        argp_error(state, "\"%s\" is not a number from 1 to %" PRIu64, text, most);
    return value;
}

static error_t take_option(int key, char *text, struct argp_state *state)
{
    switch (key) {
    case 'd':
        options.cuda = strcasecmp(text, "cuda") == 0;
        if (!options.cuda && strcasecmp(text, "cpu") != 0)
            argp_error(state, "\"%s\" is neither cpu nor cuda", text);
        return 0;
    case 's':
        options.seed = number(state, text, INT64_MAX);
        return 0;
    case 'p':
        options.programs = number(state, text, INT64_MAX);
        return 0;
    case 't':
        options.seconds = number(state, text, INT32_MAX);
        return 0;
    case 'n':
        options.most_ranks = number(state, text, ONEHOP_MAX_RANKS);
        return 0;
    case 'w':
        options.timeout_s = number(state, text, 86400);
        return 0;
    case 'v':
        options.verbose = true;
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static void print_world(const program *given)
{
    static const char *const layouts[] = {"processes", "threads", "ranks of one thread"};
    static const char *const fallbacks[] = {"", "nccl", "decline", "never"};
    const world_spec *world = &given->world;

    printf("seed %" PRIu64 ": %d %s on %d host(s), max_buffer_bytes %zu, fallback %s%s, %s\n",
           world->seed, world->ranks, layouts[world->layout], world->hosts, world->max_buffer_bytes,
           fallbacks[given->fallback], given->small_limits ? " with small limits" : "",
           given->settings);
}

static void keep_to_cpus(int most)
{
    cpu_set_t allowed;

    if (!most || sched_getaffinity(0, sizeof allowed, &allowed))
        return;
    for (int cpu = CPU_SETSIZE - 1; CPU_COUNT(&allowed) > most; cpu--)
        CPU_CLR(cpu, &allowed);
    sched_setaffinity(0, sizeof allowed, &allowed);
}

/* Outside a cmocka test, a team that fails ends the process. */
static bool passes(const program *given)
{
    int status = 1;
    pid_t child = fork();

    if (child == 0) {
        char *rest = strdupa(given->settings);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        keep_to_cpus(given->cpus);
        while (rest)
            putenv(strsep(&rest, " "));
        team_run_once(given->world, program_run, given, sizeof *given);
        exit(0);
    }
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static void print_replay(const program *failed, const char *path)
{
    const char *libraries = options.cuda ? getenv("LD_LIBRARY_PATH") : NULL;

    fputs("FAILED: ", stdout);
    print_world(failed);
    printf("replay: %s%s%s%s --device %s --seed %" PRIu64 " --verbose\n",
           libraries ? "LD_LIBRARY_PATH=" : "", libraries ?: "", libraries ? " " : "", path,
           options.cuda ? "cuda" : "cpu", failed->world.seed);
}

static long children_cpu_seconds(void)
{
    struct rusage used;

    getrusage(RUSAGE_CHILDREN, &used);
    return used.ru_utime.tv_sec + used.ru_stime.tv_sec;
}

static bool is_over(uint64_t programs, time_t start)
{
    return (options.seconds && (uint64_t)(time(NULL) - start) >= options.seconds) ||
           programs == (options.programs
                            ?: options.seconds ? UINT64_MAX
                                               : 1);
}

int main(int argc, char **argv)
{
    static const struct argp parser = {known, take_option, NULL,
                                       "Runs random programs of checked collectives."};
    tally *counts =
        mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const time_t start = time(NULL);
    int failures = 0;

    setvbuf(stdout, NULL, _IOLBF, 0);
    argp_parse(&parser, argc, argv, 0, NULL, NULL);
    assert_ptr_not_equal(counts, MAP_FAILED);
    uint64_t seed = options.seed;
    for (; failures < MOST_FAILURES && !is_over(counts->programs + failures, start); seed++) {
        program next = program_draw(seed, options.cuda);
        if ((uint64_t)next.world.ranks > options.most_ranks)
            continue;
        next.world.timeout_ms = (int)options.timeout_s * 1000;
        next.world.deadline_s = (int)options.timeout_s * 4;
        next.verbose = options.verbose;
        next.counts = counts;
        if (options.verbose)
            print_world(&next);
        const tally before = *counts;
        if (passes(&next)) {
            tally_program(counts, &next);
            continue;
        }
        *counts = before;
        failures++;
        print_replay(&next, argv[0]);
    }
    printf("%s, seeds %" PRIu64 " to %" PRIu64 ", %ld s, %ld s of CPU time: %d failed\n",
           options.cuda ? "simulated GPUs" : "CPU", options.seed, seed - 1,
           (long)(time(NULL) - start), children_cpu_seconds(), failures);
    tally_print(counts, options.cuda);
    return failures != 0;
}
