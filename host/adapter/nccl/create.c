/* Every way to make a communicator. Each derives a key that all of its ranks share. */
#include <stdlib.h>

#include "adapter/nccl/comm.h"

#define SPLIT_NO_COLOR (-1)
#define SHRINK_ABORT 1

#define BEGIN_CREATION(name)                                                                       \
    do {                                                                                           \
        OH_NEED(name);                                                                             \
        const int refusal = oh_real_check_caller(__builtin_return_address(0));                     \
        if (refusal)                                                                               \
            return oh_group_conclude(refusal);                                                     \
    } while (0)

/* Before NCCL's call. A child with no config of its own has its parent's. */
static oh_comm *announce(const oh_digest *key, int rank, const void *config, const oh_comm *parent)
{
    oh_comm *comm = oh_comm_new();

    oh_mark_used();
    oh_group_admit();
    if (!comm)
        return NULL;
    comm->family.lacks_key = !key;
    comm->family.key = key ? *key : (oh_digest){0};
    comm->family.config = parent && !config ? parent->family.config : oh_nccl_config_read(config);
    oh_set_up_announce(comm, rank, parent && parent->family.shares_with_child);
    return comm;
}

static oh_comm *announce_with_id(const oh_nccl_id *id, int rank, const void *config)
{
    const oh_digest key = id ? oh_hash(id, sizeof *id) : (oh_digest){0};

    return announce(&key, rank < 0 ? ONEHOP_MAX_RANKS : rank, config, NULL);
}

static int no_memory(void)
{
    return oh_group_conclude(oh_report(ONEHOP_ERR_SYSTEM));
}

/* After NCCL's call. `handle` is where that has put it, or NULL if it goes to the record. */
static void adopt(oh_comm *comm, const oh_nccl_comm *handle, int result)
{
    if (handle && !oh_is_error(result))
        __atomic_store_n(&comm->handle, *handle, __ATOMIC_RELEASE);
    if (oh_is_error(result) || (handle && !*handle)) {
        oh_set_up_start(comm, OH_NCCL_INVALID_USAGE);
    } else {
        oh_group_defer(comm, OH_START);
        oh_group_defer(comm, OH_AWAIT);
    }
}

static int conclude(oh_comm *comm, const oh_nccl_comm *handle, int result)
{
    adopt(comm, handle, result);
    return oh_group_conclude(result);
}

int ncclCommInitRank(oh_nccl_comm *handle, int size, oh_nccl_id id, int rank)
{
    BEGIN_CREATION(CommInitRank);
    oh_comm *comm = announce_with_id(&id, rank, NULL);

    return comm ? conclude(comm, handle, oh_real.CommInitRank(handle, size, id, rank))
                : no_memory();
}

int ncclCommInitRankConfig(oh_nccl_comm *handle, int size, oh_nccl_id id, int rank, void *config)
{
    BEGIN_CREATION(CommInitRankConfig);
    oh_comm *comm = announce_with_id(&id, rank, config);

    if (!comm)
        return no_memory();
    return conclude(comm, handle, oh_real.CommInitRankConfig(handle, size, id, rank, config));
}

int ncclCommInitRankScalable(oh_nccl_comm *handle, int size, int rank, int id_count,
                             oh_nccl_id *ids, void *config)
{
    BEGIN_CREATION(CommInitRankScalable);
    oh_comm *comm = announce_with_id(id_count > 0 ? ids : NULL, rank, config);

    if (!comm)
        return no_memory();
    return conclude(comm, handle,
                    oh_real.CommInitRankScalable(handle, size, rank, id_count, ids, config));
}

int ncclCommInitAll(oh_nccl_comm *handles, int count, const int *devices)
{
    BEGIN_CREATION(CommInitAll);
    oh_comm *comms[ONEHOP_MAX_RANKS];
    oh_digest key;
    int announced = 0;

    oh_group_admit();
    if (!handles || count > ONEHOP_MAX_RANKS)
        return oh_group_conclude(oh_real.CommInitAll(handles, count, devices));
    if (oh_random(&key))
        return oh_group_conclude(oh_report(ONEHOP_ERR_SYSTEM));
    while (announced < count && (comms[announced] = announce(&key, announced, NULL, NULL)))
        announced++;
    const int result = announced < count ? oh_report(ONEHOP_ERR_SYSTEM)
                                         : oh_real.CommInitAll(handles, count, devices);
    for (int rank = 0; rank < announced; rank++)
        adopt(comms[rank], handles + rank, result);
    return oh_group_conclude(result);
}

/* A non-blocking parent delivers its child's handle from another thread. That goes to the record
 * first, so that the application never holds a handle that the drop-in does not know. */
static oh_comm *announce_child(oh_comm *parent, const oh_digest *key, const void *config,
                               oh_nccl_comm *child)
{
    oh_comm *comm =
        announce(parent && !parent->family.lacks_key ? key : NULL, OH_ANY_RANK, config, parent);

    if (comm) {
        *child = NULL;
        pthread_mutex_lock(&comm->lock);
        comm->family.parent = parent;
        comm->family.wanted_at = child;
        pthread_mutex_unlock(&comm->lock);
    }
    return comm;
}

int ncclCommSplit(oh_nccl_comm handle, int color, int order, oh_nccl_comm *child, void *config)
{
    OH_NEED(CommSplit);
    OH_RELEASED_ON_RETURN oh_comm *parent = oh_comm_find(handle, OH_USER);
    const int result = parent ? oh_comm_ready(parent) : OH_NCCL_SUCCESS;
    oh_digest key;

    if (result)
        return oh_group_conclude(result);
    if (parent && child) {
        key = oh_sign(&parent->family.key, "split", (unsigned[]){parent->family.splits++, color},
                      2 * sizeof(unsigned));
        /* Every rank of the parent makes this call, so all change over at once. */
        parent->family.shares_with_child |= oh_splits_share(&parent->family.config);
    }
    if (!handle || !child || color == SPLIT_NO_COLOR) {
        oh_group_admit();
        return oh_group_conclude(oh_real.CommSplit(handle, color, order, child, config));
    }
    oh_comm *comm = announce_child(parent, &key, config, child);
    if (!comm)
        return no_memory();
    return conclude(comm, NULL, oh_real.CommSplit(handle, color, order, &comm->handle, config));
}

/* Only the ranks that stay make the call, so a shrink is counted among those that left out the same
 * ranks. Each rank may list them in any order. */
static onehop_status find_shrunk_key(oh_comm *parent, const int *excluded, int count,
                                     oh_digest *key)
{
    const size_t before = parent->family.shrink_count;
    oh_digest *sets = realloc(parent->family.shrinks, (before + 1) * sizeof *sets);
    oh_digest set = {0};
    unsigned earlier = 0;

    if (!sets)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a communicator");
    for (int i = 0; i < count; i++) {
        oh_digest one = oh_sign(&parent->family.key, "excluded", excluded + i, sizeof *excluded);
        for (size_t byte = 0; byte < sizeof set.bytes; byte++)
            set.bytes[byte] += one.bytes[byte];
    }
    for (size_t i = 0; i < before; i++)
        earlier += oh_digest_equal(sets + i, &set);
    sets[parent->family.shrink_count++] = set;
    parent->family.shrinks = sets;
    *key = oh_sign(&set, "shrink", &earlier, sizeof earlier);
    return ONEHOP_OK;
}

int ncclCommShrink(oh_nccl_comm handle, int *excluded, int count, oh_nccl_comm *child, void *config,
                   int flags)
{
    OH_NEED(CommShrink);
    OH_RELEASED_ON_RETURN oh_comm *parent = oh_comm_find(handle, OH_USER);
    oh_digest key;

    if (parent && flags & SHRINK_ABORT)
        oh_comm_cancel(parent);
    const int result = parent ? oh_comm_ready(parent) : OH_NCCL_SUCCESS;
    if (result)
        return oh_group_conclude(result);
    if (!handle || !child || !excluded || count < 1) {
        oh_group_admit();
        return oh_group_conclude(oh_real.CommShrink(handle, excluded, count, child, config, flags));
    }
    if (parent && find_shrunk_key(parent, excluded, count, &key))
        return no_memory();
    oh_comm *comm = announce_child(parent, &key, config, child);
    if (!comm)
        return no_memory();
    return conclude(comm, NULL,
                    oh_real.CommShrink(handle, excluded, count, &comm->handle, config, flags));
}

/* The old ranks know only the parent, and the new ones only the id, so they share no key. */
int ncclCommGrow(oh_nccl_comm handle, int size, const oh_nccl_id *id, int rank, oh_nccl_comm *child,
                 void *config)
{
    OH_NEED(CommGrow);
    OH_RELEASED_ON_RETURN oh_comm *parent = oh_comm_find(handle, OH_USER);
    const int result = parent ? oh_comm_ready(parent) : OH_NCCL_SUCCESS;

    if (result)
        return oh_group_conclude(result);
    oh_comm *comm = announce(NULL, OH_ANY_RANK, config, parent);
    if (!comm)
        return no_memory();
    return conclude(comm, child, oh_real.CommGrow(handle, size, id, rank, child, config));
}
