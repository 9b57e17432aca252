/* Every way to make a communicator. */
#include "group.h"
#include "test/sim/driver/base.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { BUFFER_BYTES = 4 << 20 };

struct identity {
    CUuuid gpu;
    uint64_t host; /* a hash of NCCL_HOSTID */
    int architecture, version;
};

struct division {
    ncclComm_t *result;
    int color, key;
    bool blocking;
    bool absent[MAX_RANKS];
};

struct request {
    int color, key;
    struct world_id id; /* the new communicator's, if this rank comes first in it */
};

_Static_assert(sizeof(struct identity) <= RECORD_BYTES && sizeof(struct request) <= RECORD_BYTES,
               "an exchange must hold each record");

static ncclResult_t allocate_resources(void *pointer)
{
    struct ncclComm *comm = pointer;
    TRY_CUDA(cuEventCreate(&comm->order, CU_EVENT_DISABLE_TIMING));
    TRY_CUDA(cuEventCreate(&comm->scratch, CU_EVENT_DISABLE_TIMING));
    TRY_CUDA(cuMemAlloc(&comm->buffer, BUFFER_BYTES));
    return ncclSuccess;
}

static ncclResult_t identify(CUdevice device, struct identity *own)
{
    int major;
    int minor;
    TRY_CUDA(cuDeviceGetUuid(&own->gpu, device));
    TRY_CUDA(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    TRY_CUDA(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    own->architecture = 10 * major + minor;
    for (const char *name = getenv("NCCL_HOSTID"); name && *name; name++)
        own->host = next_random(&own->host) + *name;
    return ncclGetVersion(&own->version);
}

static ncclResult_t compare_ranks(struct ncclComm *comm, const struct identity *all)
{
    comm->oldest_architecture = all[0].architecture;
    for (int rank = 1; rank < comm->world.size; rank++) {
        comm->oldest_architecture = MIN(comm->oldest_architecture, all[rank].architecture);
        REQUIRE(all[rank].version == all[0].version, InvalidUsage,
                "ranks 0 and %d have different versions of NCCL", rank);
        for (int other = 0; other < rank; other++)
            REQUIRE(all[rank].host != all[other].host ||
                        memcmp(&all[rank].gpu, &all[other].gpu, sizeof(CUuuid)),
                    InvalidUsage, "Duplicate GPU detected: ranks %d and %d share one", other, rank);
    }
    return ncclSuccess;
}

static ncclResult_t make(struct ncclComm *comm, const atomic_bool *stop)
{
    struct identity own = {0};
    struct identity all[MAX_RANKS];
    REQUIRE(!*stop, InternalError, "the communicator was aborted");
    TRY(identify(comm->device, &own));
    ncclResult_t joined = world_join(&comm->world, stop);
    world_forget_id(&comm->world.id);
    TRY(joined);
    TRY_CUDA(cuDevicePrimaryCtxRetain(&comm->context, comm->device));
    TRY(comm_in_context(comm, allocate_resources, comm));
    TRY(world_exchange(&comm->world, &own, all, sizeof own, NULL, stop));
    TRY(compare_ranks(comm, all));
    comm->made = true;
    return ncclSuccess;
}

static void discard(struct ncclComm *comm)
{
    struct ncclComm *ended[MAX_RANKS];
    if (comm_end(comm, ended))
        comm_reclaim(comm);
}

/* Leaves *blocking alone if neither the configuration nor the environment sets it. */
static ncclResult_t read_config(const ncclConfig_t *config, bool *blocking)
{
    const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
    if (config) {
        REQUIRE(config->size > offsetof(ncclConfig_t, blocking) && config->magic == defaults.magic,
                InvalidArgument, "the configuration is not from NCCL_CONFIG_INITIALIZER");
        REQUIRE(config->blocking == defaults.blocking || (unsigned)config->blocking <= 1,
                InvalidArgument, "`blocking` is %d", config->blocking);
        *blocking = config->blocking;
    }
    const char *forced = getenv("NCCL_COMM_BLOCKING");
    if (forced && (!strcmp(forced, "0") || !strcmp(forced, "1")))
        *blocking = *forced == '1';
    return ncclSuccess;
}

static ncclResult_t run_init(struct ncclComm *comm, const void *unused)
{
    (void)unused;
    return make(comm, &comm->stop);
}

/* The handle is given out at once, so that another thread can abort the wait. */
static ncclResult_t prepare(ncclComm_t *result, int size, const ncclUniqueId *id, int rank,
                            const CUdevice *device, const ncclConfig_t *config)
{
    REQUIRE(result, InvalidArgument, "the communicator's pointer is NULL");
    *result = NULL;
    REQUIRE(id && rank >= 0 && rank < size, InvalidArgument, "no id, or no rank %d of %d", rank,
            size);
    CUdevice current;
    bool blocking = true;
    TRY(current_device(&current));
    TRY(read_config(config, &blocking));
    struct ncclComm *comm = comm_create(device ? *device : current, blocking);
    comm->world.rank = rank;
    comm->world.size = size;
    memcpy(&comm->world.id, id, sizeof comm->world.id);
    __atomic_store_n(result, comm, __ATOMIC_RELEASE);
    return ncclSuccess;
}

static ncclResult_t init_in_group(ncclComm_t *result, int size, const ncclUniqueId *id, int rank,
                                  const CUdevice *device, const ncclConfig_t *config)
{
    TRY(group_note(prepare(result, size, id, rank, device, config)));
    HOLD(*result);
    group_start();
    return group_end_for(held, group_add_job(held, (struct job){run_init, NULL}, 0, false));
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    ENTER();
    REQUIRE(uniqueId, InvalidArgument, "the id's pointer is NULL");
    struct world_id id;
    TRY(world_make_id(&id));
    memset(uniqueId, 0, sizeof *uniqueId);
    memcpy(uniqueId, &id, sizeof id);
    return ncclSuccess;
}
ALIAS(ncclGetUniqueId);

/* Outside a group it always blocks, and it alone takes the handle back when it fails. */
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank)
{
    ENTER();
    if (group_is_open())
        return init_in_group(comm, nranks, &commId, rank, NULL, NULL);
    TRY(prepare(comm, nranks, &commId, rank, NULL, NULL));
    HOLD(*comm);
    held->groups++;
    ncclResult_t result = make(held, &held->stop);
    held->groups--;
    if (result != ncclSuccess) {
        *comm = NULL;
        discard(held);
    }
    return result;
}
ALIAS(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    ENTER();
    return init_in_group(comm, nranks, &commId, rank, NULL, config);
}
ALIAS(ncclCommInitRankConfig);

ncclResult_t ncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId *commIds, ncclConfig_t *config)
{
    ENTER();
    REQUIRE(commIds && nId > 0 && nId <= nranks, InvalidArgument, "%d ids for %d ranks", nId,
            nranks);
    for (int i = 1; i < nId; i++) { /* one is enough here */
        struct world_id spare;
        memcpy(&spare, &commIds[i], sizeof spare);
        world_forget_id(&spare);
    }
    return init_in_group(newcomm, nranks, commIds, myrank, NULL, config);
}
ALIAS(ncclCommInitRankScalable);

static ncclResult_t check_devices(int count, const int *devices)
{
    int visible;
    TRY_CUDA(cuInit(0));
    TRY_CUDA(cuDeviceGetCount(&visible));
    for (int i = 0; devices && i < count; i++) {
        REQUIRE(devices[i] >= 0 && devices[i] < visible, InvalidArgument, "there is no device %d",
                devices[i]);
        for (int j = 0; j < i; j++)
            REQUIRE(devices[i] != devices[j], InvalidUsage, "device %d is named twice", devices[i]);
    }
    REQUIRE(count <= visible, UnhandledCudaError, "there are only %d devices", visible);
    return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comm, int ndev, const int *devlist)
{
    ENTER();
    REQUIRE(comm && ndev >= 0, InvalidArgument, "a null pointer, or a negative count");
    TRY(check_devices(ndev, devlist));
    ncclUniqueId id;
    TRY(ncclGetUniqueId(&id));
    group_start();
    for (int rank = 0; rank < ndev; rank++)
        init_in_group(&comm[rank], ndev, &id, rank, devlist ? &devlist[rank] : &rank, NULL);
    return group_end_quietly(ncclSuccess);
}
ALIAS(ncclCommInitAll);

/* Ranks are ordered by key, then by their rank in the parent. */
static void place(struct world *child, const struct world *parent, const struct request *requests,
                  const bool *absent)
{
    const struct request *own = &requests[parent->rank];
    const struct request *first = own;
    for (int rank = parent->size - 1; rank >= 0; rank--) {
        const struct request *request = &requests[rank];
        if (absent[rank] || request->color != own->color)
            continue;
        child->size++;
        child->rank += request->key < own->key || (request->key == own->key && request < own);
        if (request->key < first->key || (request->key == first->key && request < first))
            first = request;
    }
    child->id = first->id;
}

/* Unlike an init's, the handle is given out only at the end. */
static ncclResult_t run_division(struct ncclComm *parent, const void *arguments)
{
    const struct division *division = arguments;
    struct request own = {.color = division->color, .key = division->key};
    struct request requests[MAX_RANKS];
    TRY(world_make_id(&own.id));
    ncclResult_t result =
        world_exchange(&parent->world, &own, requests, sizeof own, division->absent, &parent->stop);
    if (result == ncclSuccess && own.color != NCCL_SPLIT_NOCOLOR) {
        struct ncclComm *child = comm_create(parent->device, division->blocking);
        place(&child->world, &parent->world, requests, division->absent);
        result = make(child, &parent->stop);
        if (result == ncclSuccess)
            __atomic_store_n(division->result, child, __ATOMIC_RELEASE);
        else
            discard(child);
    }
    world_forget_id(&own.id);
    return result;
}

static ncclResult_t add_division(struct ncclComm *parent, struct division *division,
                                 const ncclConfig_t *config)
{
    REQUIRE(division->result, InvalidArgument, "the new communicator's pointer is NULL");
    TRY(comm_check_ready(parent));
    *division->result = NULL;
    division->blocking = parent->blocking;
    TRY(read_config(config, &division->blocking));
    return group_add_job(parent, (struct job){run_division, division}, sizeof *division, false);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
                           ncclConfig_t *config)
{
    ENTER();
    HOLD(comm);
    struct division division = {.result = newcomm, .color = color, .key = key};
    group_start();
    return group_end_quietly(add_division(comm, &division, config));
}
ALIAS(ncclCommSplit);

static ncclResult_t add_shrink(struct ncclComm *comm, const int *excluded, int count,
                               ncclComm_t *result, const ncclConfig_t *config, int flags)
{
    if (flags & NCCL_SHRINK_ABORT) {
        comm->stop = true;
        TRY(comm_drain(comm));
        comm->stop = false;
    }
    REQUIRE(excluded && count > 0, InvalidArgument, "no rank is excluded");
    struct division division = {.result = result};
    for (const int *rank = excluded; rank < excluded + count; rank++) {
        REQUIRE(*rank >= 0 && *rank < comm->world.size && *rank != comm->world.rank,
                InvalidArgument, "rank %d cannot exclude rank %d", comm->world.rank, *rank);
        division.absent[*rank] = true;
    }
    return add_division(comm, &division, config);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount,
                            ncclComm_t *newcomm, ncclConfig_t *config, int shrinkFlags)
{
    ENTER();
    HOLD(comm);
    group_start();
    return group_end_quietly(
        add_shrink(comm, excludeRanksList, excludeRanksCount, newcomm, config, shrinkFlags));
}
ALIAS(ncclCommShrink);

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *uniqueId)
{
    ENTER();
    HOLD(comm);
    return ncclGetUniqueId(uniqueId);
}
ALIAS(ncclCommGetUniqueId);

/* Of the old ranks, only one need know the id. */
static ncclResult_t spread_id(struct ncclComm *comm, const ncclUniqueId *given, ncclUniqueId *id)
{
    struct world_id own = {0};
    struct world_id all[MAX_RANKS];
    TRY(comm_check_ready(comm));
    if (given)
        memcpy(&own, given, sizeof own);
    TRY(world_exchange(&comm->world, &own, all, sizeof own, NULL, &comm->stop));
    for (int rank = 0; rank < comm->world.size; rank++)
        if (all[rank].magic)
            memcpy(id, &all[rank], sizeof own);
    return ncclSuccess;
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank,
                          ncclComm_t *newcomm, ncclConfig_t *config)
{
    ENTER();
    if (!comm)
        return init_in_group(newcomm, nRanks, uniqueId, rank, NULL, config);
    HOLD(comm);
    REQUIRE(rank == -1 && nRanks > comm->world.size, InvalidArgument,
            "an old rank must give a rank of -1, and a larger size");
    ncclUniqueId id = {0};
    ncclConfig_t inherited = NCCL_CONFIG_INITIALIZER;
    inherited.blocking = comm->blocking;
    TRY(group_note(spread_id(comm, uniqueId, &id)));
    return init_in_group(newcomm, nRanks, &id, comm->world.rank, &comm->device,
                         config ? config : &inherited);
}
ALIAS(ncclCommGrow);
