/* Every way to make and end a communicator. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "test/dropin/app.h"

bool is_blocking(void)
{
    return !strstr(making, "nonblocking");
}

ncclResult_t settle(const team *all, ncclResult_t result)
{
    if (result != ncclSuccess && (result != ncclInProgress || is_blocking()))
        return result;
    for (int i = 0; i < all->count && !is_blocking(); i++) {
        ZERO(ncclCommGetAsyncError(all->ranks[i].comm, &result));
        for (; result == ncclInProgress; usleep(200))
            ZERO(ncclCommGetAsyncError(all->ranks[i].comm, &result));
        if (result)
            return result;
    }
    return ncclSuccess;
}

void rank_describe(rank *self)
{
    ZERO(ncclCommUserRank(self->comm, &self->rank));
    ZERO(ncclCommCount(self->comm, &self->size));
    ZERO(ncclCommCuDevice(self->comm, &self->device));
    self->context = context_of(self->device);
    self->stream = new_stream(self);
}

/* With a field that came after this header's: `making` ends in "newer", its offset, "=" and its
 * value. */
static ncclResult_t init_with_newer_config(ncclComm_t *comm, ncclUniqueId id, int number,
                                           const ncclConfig_t *older)
{
    union {
        ncclConfig_t config;
        int fields[32];
    } newer;
    char *text = strstr(making, "newer") + strlen("newer");
    const size_t field = strtol(text, &text, 10) / sizeof(int);

    for (int i = 0; i < LENGTH(newer.fields); i++)
        newer.fields[i] = NCCL_CONFIG_UNDEF_INT;
    newer.config = *older;
    newer.config.size = sizeof newer;
    newer.fields[field] = (int)strtol(text + 1, NULL, 10);
    return ncclCommInitRankConfig(comm, world_size, id, number, &newer.config);
}

static ncclResult_t init_rank(ncclComm_t *comm, int number, ncclUniqueId ids[2])
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    int devices;

    ZERO(cuDeviceGetCount(&devices));
    ZERO(cuCtxSetCurrent(context_of(number % devices)));
    config.blocking = is_blocking();
    if (strstr(making, "split-share"))
        config.splitShare = 1;
    if (strstr(making, "shrink-share"))
        config.shrinkShare = 1;
    if (strstr(making, "few-blocks"))
        config.maxCTAs = 4;
    if (strstr(making, "newer"))
        return init_with_newer_config(comm, ids[0], number, &config);
    if (strstr(making, "scalable"))
        return ncclCommInitRankScalable(comm, world_size, number, 2, ids, &config);
    if (strstr(making, "config") || !is_blocking())
        return ncclCommInitRankConfig(comm, world_size, ids[0], number, &config);
    return ncclCommInitRank(comm, world_size, ids[0], number);
}

static ncclResult_t init_team(team *all)
{
    ncclResult_t result = ncclSuccess;
    ncclComm_t comms[MOST_RANKS] = {0};
    ncclUniqueId ids[2];

    if (strstr(making, "all")) {
        ZERO(cuCtxSetCurrent(context_of(0)));
        result = ncclCommInitAll(comms, world_size, NULL);
        for (int i = 0; i < all->count; i++)
            all->ranks[i].comm = comms[i];
        return result;
    }
    for (int i = 0; first_rank == 0 && i < 1 + !!strstr(making, "scalable"); i++)
        ZERO(ncclGetUniqueId(&ids[i]));
    share(ids, sizeof ids);
    for (int i = 0; i < all->count; i++)
        result = init_rank(&all->ranks[i].comm, first_rank + i, ids);
    return result;
}

void team_make(team *all)
{
    bool grouped = strstr(making, "grouped");

    *all = (team){.count = ranks_here};
    if (grouped)
        ZERO(ncclGroupStart());
    ncclResult_t result = init_team(all);
    ZERO(settle(all, grouped ? ncclGroupEnd() : result));
    foreach (all)
        rank_describe(self);
}

static void end_each(team *all, ncclResult_t (*end)(ncclComm_t), bool is_last)
{
    bool grouped = strstr(ending, "grouped");
    ncclResult_t result = ncclSuccess;

    if (grouped)
        ZERO(ncclGroupStart());
    foreach (all) {
        result = end(self->comm);
        CHECK(result == ncclSuccess || result == ncclInProgress);
    }
    result = grouped ? ncclGroupEnd() : result;
    ZERO(is_last ? result : settle(all, result));
}

static ncclResult_t revoke_one(ncclComm_t comm)
{
    return ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT);
}

/* With a call still in flight, which must have finished by the end. */
static void finalize(team *all)
{
    call calls[MOST_RANKS];

    ZERO(ncclGroupStart());
    for (int i = 0; i < all->count; i++) {
        calls[i] = (call){.kind = ALL_REDUCE, .count = 8};
        call_fill(&calls[i], &all->ranks[i], 1);
        ZERO(call_issue(&calls[i], &all->ranks[i], all->ranks[i].stream));
    }
    ZERO(settle(all, ncclGroupEnd()));
    end_each(all, ncclCommFinalize, false);
    for (int i = 0; i < all->count; i++)
        call_check(&calls[i], &all->ranks[i]);
}

void team_end(team *all)
{
    if (strstr(ending, "never"))
        return;
    if (strstr(ending, "finalize"))
        finalize(all);
    if (strstr(ending, "revoke")) {
        float *data = on_device(floats(1));
        meet();
        end_each(all, revoke_one, false);
        SHOW(ncclAllReduce(data, data, 1, ncclFloat, ncclSum, all->ranks[0].comm, NULL));
    }
    end_each(all, strstr(ending, "abort") ? ncclCommAbort : ncclCommDestroy, true);
    foreach (all)
        ZERO(cuStreamDestroy(self->stream));
    all->count = 0;
}

void team_adopt(const team *parent, team *children, ncclResult_t result)
{
    int made = children->count;

    ZERO(settle(parent, result));
    children->count = 0;
    for (int i = 0; i < made; i++)
        if (children->ranks[i].comm)
            children->ranks[children->count++] = children->ranks[i];
    ZERO(settle(children, ncclSuccess));
    foreach (children) {
        rank_describe(self);
        printf("child: rank %d of %d, on device %d\n", self->rank, self->size, self->device);
    }
}

/* A rank's colour is its letter in `colors`, with '-' for none. The order is reversed. */
static void split(const team *parent, const char *colors, team *children)
{
    *children = (team){.count = parent->count};
    ZERO(ncclGroupStart());
    for (int i = 0; i < parent->count; i++) {
        const rank *self = &parent->ranks[i];
        int color = colors[self->rank] == '-' ? NCCL_SPLIT_NOCOLOR : colors[self->rank];
        ZERO(ncclCommSplit(self->comm, color, -self->rank, &children->ranks[i].comm, NULL));
    }
    team_adopt(parent, children, ncclGroupEnd());
}

/* For 4 ranks. Every rank is in three children of more than one rank, all alive at once. */
void splits(team *world)
{
    team children[5];

    split(world, "abab", &children[0]);
    split(world, "abab", &children[1]);
    split(world, "aa-a", &children[2]);
    split(world, "--a-", &children[3]);
    split(&children[0], "aa", &children[4]);
    for (int i = 0; i < LENGTH(children); i++)
        team_exercise(&children[i]);
    team_exercise(world);
    for (int i = LENGTH(children); i-- > 0;)
        team_end(&children[i]);
}

/* For 4 processes. Two shrink away from the others, then all split. */
void shrinks(team *world)
{
    int others[2] = {first_rank ^ 2, first_rank ^ 3};
    team half = {.count = 1};
    team whole = {.count = 1};

    if (first_rank < 2) {
        team_adopt(world, &half,
                   ncclCommShrink(world->ranks[0].comm, others, 2, &half.ranks[0].comm, NULL,
                                  NCCL_SHRINK_DEFAULT));
        team_exercise(&half);
        team_end(&half);
    }
    team_adopt(world, &whole,
               ncclCommSplit(world->ranks[0].comm, 0, 0, &whole.ranks[0].comm, NULL));
    team_exercise(&whole);
    team_end(&whole);
}

/* For 3 or more processes. Each shrink keeps ranks that have made fewer before it than others. */
void uneven_shrinks(team *world)
{
    const int left_out[] = {2, 0, 1, 2};
    team rests[LENGTH(left_out)];

    for (int i = 0; i < LENGTH(rests); i++) {
        int excluded = left_out[i];
        rests[i] = (team){.count = first_rank != excluded};
        if (rests[i].count)
            team_adopt(world, &rests[i],
                       ncclCommShrink(world->ranks[0].comm, &excluded, 1, &rests[i].ranks[0].comm,
                                      NULL, NCCL_SHRINK_DEFAULT));
        meet();
    }
    for (int i = 0; i < LENGTH(rests); i++) {
        team_exercise(&rests[i]);
        team_end(&rests[i]);
    }
}

static size_t free_bytes(void)
{
    size_t left;
    size_t total;

    ZERO(cuMemGetInfo(&left, &total));
    return left;
}

/* Writes to stderr what the drop-in may change. */
void dozens(team *world)
{
    long (*live)(const char *) = (long (*)(const char *))dlsym(RTLD_DEFAULT, "cudasim_live");
    static team teams[24];
    size_t before = free_bytes();
    long things = live(NULL);

    for (int i = 0; i < LENGTH(teams); i++)
        team_make(&teams[i]);
    fprintf(stderr, "bytes each: %zu\n", (before - free_bytes()) / LENGTH(teams));
    for (int i = 0; i < LENGTH(teams); i++)
        team_call(&teams[i], (call){.kind = ALL_REDUCE, .count = i + 1});
    for (int i = 0; i < LENGTH(teams); i++)
        team_end(&teams[i]);
    printf("left over: %zu bytes, %ld things\n", before - free_bytes(), live(NULL) - things);
    team_exercise(world);
}

/* As nccl-tests end. onehop's threads look at the device several times meanwhile. */
void reset_device(team *world)
{
    team_exercise(world);
    meet();
    ZERO(cuDevicePrimaryCtxReset(world->ranks[0].device));
    usleep(200000);
    world->count = 0;
    meet();
}

/* A child's call is refused, and the parent's calls go on. */
void forks(team *world)
{
    call one = {.kind = ALL_REDUCE, .count = 8};
    int status;

    team_exercise(world);
    call_fill(&one, world->ranks, 1);
    const pid_t child = fork();
    if (!child) {
        SHOW(call_issue(&one, world->ranks, world->ranks[0].stream));
        puts(ncclGetLastError(NULL));
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    team_exercise(world);
}
