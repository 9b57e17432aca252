/* One job of `make compare`: compare PEER SETTING CPUS WORD..., where a word is a collective, a
 * size in bytes, a kind of input or "profile". The ranks take the CPUs in turn. It times onehop
 * beside the MPI that it is built with. With "types" or "scaling" for PEER, it times onehop beside
 * itself. Rank 0 prints a JSON object a row. */
#include <errno.h>
#include <error.h>
#include <jansson.h>
#include <mpi.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "bench/compare/bare.h"
#include "bench/compare/rounds.h"

#define MOST_SIZES 64

typedef struct {
    const char *peer, *setting;
    bool collectives[OH_COLLECTIVES];
    bool inputs[2]; /* by whether they are rewritten */
    bool profiles;
    uint64_t sizes[MOST_SIZES];
    int size_count;
} request;

static const char *const input_names[] = {"untouched", "rewritten"};

/* Takes `figures`. */
static void print_row(const char *table, const work *job, json_t *figures)
{
    json_t *row = json_pack("{s:s, s:s, s:i, s:I}", "table", table, "collective",
                            oh_collective_name(job->collective), "ranks", world_size, "bytes",
                            (json_int_t)job->bytes);

    if (json_object_update_new(row, figures))
        error(1, 0, "a batch of %zu bytes took no time beside its rewriting", job->bytes);
    if (rank == 0) {
        json_dumpf(row, stdout, JSON_REAL_PRECISION(4));
        putchar('\n');
    }
    json_decref(row);
}

static void compare_with_mpi(const request *wanted, work job, bool rewrite)
{
    contender all[] = {{.name = "onehop", .call = call_onehop, .job = job},
                       {.name = wanted->peer, .call = call_mpi, .job = job}};

    run_rounds(all, 2, rewrite);
    print_row("rows", &job,
              json_pack("{s:s, s:i, s:s, s:s, s:f, s:f, s:f, s:f, s:f}", "input",
                        input_names[rewrite], "cores", cores, "peer", wanted->peer, "setting",
                        wanted->setting, "onehop_us", median_us(&all[0]), "us", median_us(&all[1]),
                        "ratio", median_ratio(&all[1], &all[0]), "onehop_p99_us",
                        (double)all[0].p99_ns / 1e3, "p99_us", (double)all[1].p99_ns / 1e3));
}

static void profile(const request *wanted, work job)
{
    contender all[] = {{.name = "onehop", .call = call_onehop, .job = job},
                       {.name = wanted->peer, .call = call_mpi, .job = job},
                       {.call = copy_alone, .job = job},
                       {.call = cross_in_4_streams, .job = job},
                       {.call = cross_in_8_streams, .job = job}};

    share_memory();
    run_rounds(all, 5, true);
    free_shared_memory();
    const contender *crossing = &all[median_ratio(&all[3], &all[4]) < 1 ? 3 : 4];
    print_row("rows", &job,
              json_pack("{s:s, s:i, s:s, s:s, s:f, s:f, s:f, s:f, s:f}", "input", "profiled",
                        "cores", cores, "peer", wanted->peer, "setting", wanted->setting,
                        "onehop_us", median_us(&all[0]), "us", median_us(&all[1]), "ratio",
                        median_ratio(&all[1], &all[0]), "copy_us", median_us(&all[2]), "cross_us",
                        median_us(crossing)));
}

static void compare_types(oh_collective collective, size_t bytes)
{
    const onehop_dtype dtypes[] = {ONEHOP_F32, ONEHOP_BF16, ONEHOP_F16};
    contender all[3];

    for (int i = 0; i < 3; i++)
        all[i] = (contender){
            .name = "onehop", .call = call_onehop, .job = plan_work(collective, dtypes[i], bytes)};
    run_rounds(all, 3, true);
    print_row("types", &all[0].job,
              json_pack("{s:f, s:f, s:f}", "fp32_us", median_us(&all[0]), "bf16",
                        median_ratio(&all[1], &all[0]), "fp16", median_ratio(&all[2], &all[0])));
}

/* Each size's time a byte, over the first size's. */
static void compare_sizes(const request *wanted, oh_collective collective)
{
    contender all[MOST_CONTENDERS];

    if (wanted->size_count > MOST_CONTENDERS)
        error(2, 0, "scaling takes at most %d sizes", MOST_CONTENDERS);
    make_room(wanted->sizes[wanted->size_count - 1]);
    for (int i = 0; i < wanted->size_count; i++)
        all[i] = (contender){.name = "onehop",
                             .call = call_onehop,
                             .job = plan_work(collective, ONEHOP_F32, wanted->sizes[i])};
    run_rounds(all, wanted->size_count, false);
    for (int i = 0; i < wanted->size_count; i++)
        print_row("scaling", &all[i].job,
                  json_pack("{s:f, s:f}", "onehop_us", median_us(&all[i]), "per_byte",
                            median_ratio(&all[i], &all[0]) * (double)all[0].job.bytes /
                                (double)all[i].job.bytes));
}

static void compare(const request *wanted, oh_collective collective)
{
    if (!strcmp(wanted->peer, "scaling")) {
        compare_sizes(wanted, collective);
        return;
    }
    for (int i = 0; i < wanted->size_count; i++) {
        make_room(wanted->sizes[i]);
        const work job = plan_work(collective, ONEHOP_F32, wanted->sizes[i]);
        if (wanted->profiles) {
            profile(wanted, job);
        } else if (strcmp(wanted->peer, "types") != 0) {
            for (int rewrite = 1; rewrite >= 0; rewrite--)
                if (wanted->inputs[rewrite])
                    compare_with_mpi(wanted, job, rewrite);
        } else if (oh_reduces(collective)) {
            compare_types(collective, job.bytes);
        }
    }
}

static void take_cpu(const char *list)
{
    long cpus[ONEHOP_MAX_RANKS];
    cpu_set_t one;

    for (char *end; *list && cores < world_size; list = end)
        cpus[cores++] = strtol(list, &end, 10);
    CPU_ZERO(&one);
    if (cores)
        CPU_SET(cpus[rank % cores], &one);
    if (sched_setaffinity(0, sizeof one, &one))
        error(1, errno, "cannot pin rank %d", rank);
}

static int by_size(const void *left, const void *right)
{
    const uint64_t *a = left;
    const uint64_t *b = right;

    return (*a > *b) - (*a < *b);
}

static void read_word(request *wanted, const char *word)
{
    uint64_t bytes;

    for (oh_collective collective = 0; collective < OH_COLLECTIVES; collective++) {
        if (!oh_traits_of(collective)->is_uneven &&
            oh_is_one_of(oh_trim(word), oh_collective_name(collective))) {
            wanted->collectives[collective] = true;
            return;
        }
    }
    for (int rewrite = 0; rewrite < 2; rewrite++) {
        if (oh_is_one_of(oh_trim(word), input_names[rewrite])) {
            wanted->inputs[rewrite] = true;
            return;
        }
    }
    if (!strcmp(word, "profile")) {
        wanted->profiles = true;
        return;
    }
    if (!oh_parse_size(oh_trim(word), &bytes) || bytes < sizeof(float) * world_size ||
        bytes > 1 << 30)
        error(2, 0,
              "\"%s\" is not a collective with even parts, a size from 4 bytes a rank to 1 GiB, "
              "rewritten or untouched",
              word);
    if (wanted->size_count == MOST_SIZES)
        error(2, 0, "there are more than %d sizes", MOST_SIZES);
    wanted->sizes[wanted->size_count++] = bytes;
}

int main(int argc, char **argv)
{
    request wanted = {0};

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    for (int i = 4; i < argc; i++)
        read_word(&wanted, argv[i]);
    if (!wanted.size_count)
        error(2, 0, "give a peer, its setting, the CPUs, and then collectives and sizes");
    wanted.peer = argv[1];
    wanted.setting = argv[2];
    qsort(wanted.sizes, wanted.size_count, sizeof *wanted.sizes, by_size);
    take_cpu(argv[3]);
    join_onehop();
    for (oh_collective collective = 0; collective < OH_COLLECTIVES; collective++)
        if (wanted.collectives[collective])
            compare(&wanted, collective);
    leave_onehop();
    MPI_Finalize();
    return 0;
}
