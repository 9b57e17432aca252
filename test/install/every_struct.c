/* A program for the first release's header that passes every struct, and prints what it gets. Each
 * struct is followed by guard bytes, and then, in a second pass, by a page that cannot be read.
 *
 *     onehop-run -n 3 every_struct [gpus] */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <onehop.h>

#define GUARD 0xdb
#define HIDDEN 40

static size_t guard_bytes;

static void check(onehop_status status)
{
    if (status) {
        fprintf(stderr, "%s\n", onehop_last_error());
        exit(1);
    }
}

static void *guarded(const void *initial)
{
    const size_t page = getpagesize();
    const size_t size = *(const size_t *)initial;
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (pages == MAP_FAILED || mprotect(pages + page, page, PROT_NONE))
        abort();
    memset(pages, GUARD, page);
    return memcpy(pages + page - guard_bytes - size, initial, size);
}

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the initialiser is a list in braces */
#define GUARDED(type, initialiser) guarded(&(type)initialiser)

static void check_guard(const void *given, size_t size)
{
    if (*(const size_t *)given != size)
        abort();
    for (size_t i = 0; i < guard_bytes; i++)
        if (((const unsigned char *)given)[size + i] != GUARD)
            abort();
}

static void describe(onehop_comm *comm)
{
    onehop_info *info = GUARDED(onehop_info, ONEHOP_INFO_INIT);
    onehop_plan *plan = GUARDED(onehop_plan, ONEHOP_PLAN_INIT);

    check(onehop_comm_info(comm, info));
    check(onehop_explain(comm, ONEHOP_REDUCE_SCATTER, 16, ONEHOP_F32, ONEHOP_SUM, plan));
    check_guard(info, sizeof *info);
    check_guard(plan, sizeof *plan);
    printf(
        "rank %d of %d: device %d, sharing %d, failed %d, %d calls, path %d, %s grid, %s reason\n",
        info->rank, info->world_size, info->device, info->sharing, info->failed_rank,
        (int)info->calls, plan->path, plan->blocks ? "a" : "no", *plan->reason ? "a" : "no");
}

static void normalise(onehop_comm *comm, int rank)
{
    onehop_rmsnorm *norm = GUARDED(onehop_rmsnorm, ONEHOP_RMSNORM_INIT);
    float input[HIDDEN];
    float residual[HIDDEN];
    float weight[HIDDEN];
    unsigned char codes[HIDDEN];
    const float scale = 0.25F;

    for (int i = 0; i < HIDDEN; i++) {
        input[i] = (float)(rank + 1) / (float)(i + rank + 3);
        residual[i] = (float)(i - 7) / 3;
        weight[i] = (float)i / 7;
    }
    norm->rows = 1;
    norm->hidden_size = HIDDEN;
    norm->dtype = ONEHOP_F32;
    norm->input = norm->output = input;
    norm->residual_in = norm->residual_out = residual;
    norm->weight = weight;
    norm->weight_bias = 1;
    norm->output_fp8 = codes;
    norm->fp8_scale = &scale;
    check(onehop_all_reduce_rmsnorm(norm, comm, NULL));
    check_guard(norm, sizeof *norm);
    for (int i = 0; i < HIDDEN; i++)
        printf("rank %d: %a %.5g %d\n", rank, residual[i], input[i], codes[i]);
}

static void run_on_the_cpu(void)
{
    onehop_config *config = GUARDED(onehop_config, ONEHOP_CONFIG_INIT);
    onehop_info info = ONEHOP_INFO_INIT;
    onehop_comm *comm;

    config->device = ONEHOP_DEVICE_CPU;
    check(onehop_comm_create(config, &comm));
    check_guard(config, sizeof *config);
    check(onehop_comm_info(comm, &info));
    normalise(comm, info.rank);
    check(onehop_barrier(comm));
    describe(comm);
    check(onehop_comm_destroy(comm));
}

static void run_on_gpus(void)
{
    onehop_config *config = GUARDED(onehop_config, ONEHOP_CONFIG_INIT);
    onehop_comm *comms[2];

    config->fallback = ONEHOP_FALLBACK_NEVER;
    check(onehop_comm_create_all(config, 2, NULL, comms));
    check_guard(config, sizeof *config);
    for (int rank = 0; rank < 2; rank++) {
        describe(comms[rank]);
        check(onehop_comm_destroy(comms[rank]));
    }
}

int main(int argc, char **argv)
{
    (void)argv;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int pass = 0; pass < 2; pass++) {
        guard_bytes = pass ? 0 : 256;
        (argc > 1 ? run_on_gpus : run_on_the_cpu)();
    }
    return 0;
}
