/* app SCENARIO MAKING ENDING FIRST_RANK RANKS_HERE WORLD_SIZE FOLDER */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "test/dropin/app.h"

const char *making, *ending;
int first_rank, ranks_here, world_size;
static const char *folder;

void fail(const char *file, int line, const char *what, long value)
{
    fflush(stdout);
    fprintf(stderr, "FAILED on rank %d, %s:%d: %s gave %ld; last error: %s\n", first_rank, file,
            line, what, value, ncclGetLastError(NULL));
    _exit(1);
}

static void post(int number, int from, const void *data, size_t bytes)
{
    char draft[4096];
    char name[4096];

    snprintf(draft, sizeof draft, "%s/draft-%d", folder, from);
    snprintf(name, sizeof name, "%s/%d-%d", folder, number, from);
    FILE *file = fopen(draft, "w");
    CHECK(file && fwrite(data, bytes, 1, file) && !fclose(file) && !rename(draft, name));
}

static void collect(int number, int from, void *data, size_t bytes)
{
    char name[4096];
    FILE *file;

    snprintf(name, sizeof name, "%s/%d-%d", folder, number, from);
    while (!(file = fopen(name, "r")))
        usleep(1000);
    CHECK(fread(data, bytes, 1, file) && !fclose(file));
}

static int exchanges;

void share(void *data, size_t bytes)
{
    if (first_rank == 0)
        post(exchanges, 0, data, bytes);
    collect(exchanges++, 0, data, bytes);
}

void meet(void)
{
    char nothing = 0;

    for (int i = 0; i < ranks_here; i++)
        post(exchanges, first_rank + i, &nothing, 1);
    for (int from = 0; from < world_size; from++)
        collect(exchanges, from, &nothing, 1);
    exchanges++;
}

void await_log(int process, const char *text)
{
    char name[4096];
    char log[1 << 16] = "";

    snprintf(name, sizeof name, "%s/log%d", folder, process);
    for (; !strstr(log, text); usleep(10000)) {
        FILE *file = fopen(name, "r");
        CHECK(file);
        log[fread(log, 1, sizeof log - 1, file)] = '\0';
        fclose(file);
    }
}

CUcontext context_of(int device)
{
    static CUcontext contexts[MOST_RANKS];

    if (!contexts[device] && strstr(making, "own-context"))
#if CUDA_VERSION >= 13000
        ZERO(cuCtxCreate(&contexts[device], NULL, 0, device));
#else
        ZERO(cuCtxCreate(&contexts[device], 0, device));
#endif
    if (!contexts[device])
        ZERO(cuDevicePrimaryCtxRetain(&contexts[device], device));
    return contexts[device];
}

CUstream new_stream(const rank *self)
{
    CUstream stream;
    CUcontext popped;

    ZERO(cuCtxPushCurrent(self->context));
    ZERO(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    ZERO(cuCtxPopCurrent(&popped));
    return stream;
}

void exercise(team *world)
{
    team_exercise(world);
}

void nothing(team *world)
{
    (void)world;
}

/* For a real GPU, where starting is what takes time. */
void tour(team *world)
{
    team_exercise(world);
    puts("done: plain calls");
    nested_groups(world);
    puts("done: nested groups");
    streams(world);
    puts("done: changing streams");
    graphs(world);
    puts("done: graphs");
    mixed_groups(world);
    puts("done: mixed groups");
    moves(world);
    puts("done: broadcasts and all-to-alls");
}

static void run_scenario(const char *wanted, team *world)
{
#define ROW(name) {#name, name},
    static const struct {
        const char *name;
        void (*run)(team *);
    } scenarios[] = {SCENARIOS(ROW)};
    int i = 0;

    for (; strcmp(scenarios[i].name, wanted) != 0; i++)
        CHECK(i + 1 < LENGTH(scenarios));
    scenarios[i].run(world);
}

/* Stands in front of the C library's, to show who can reach the job. */
int listen(int socket, int backlog)
{
    int family = AF_UNSPEC;

    getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
    fprintf(stderr, "listening on %s\n", family == AF_UNIX ? "a Unix socket" : "the network");
    return (int)syscall(SYS_listen, socket, backlog);
}

int main(int argc, char **argv)
{
    team world;

    CHECK(argc == 8);
    making = argv[2];
    ending = argv[3];
    first_rank = (int)strtol(argv[4], NULL, 10);
    ranks_here = (int)strtol(argv[5], NULL, 10);
    world_size = (int)strtol(argv[6], NULL, 10);
    folder = argv[7];
    setvbuf(stdout, NULL, _IOLBF, 0);

    ZERO(cuInit(0));
    team_make(&world);
    buffers_open();
    run_scenario(argv[1], &world);
    if (world.count)
        team_end(&world);
    return 0;
}
