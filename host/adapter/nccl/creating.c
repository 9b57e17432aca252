/* Every way to make a communicator. Each derives a key that all of its ranks share. */
#include <stdlib.h>

#include "adapter/nccl/group.h"

#define SPLIT_NO_COLOR (-1)
#define SHRINK_ABORT 1

static oh_member *announce(const oh_digest *key, int rank)
{
    oh_member *member = oh_member_new();

    oh_group_admit();
    if (member)
        oh_setup_announce(member, key, rank);
    return member;
}

static oh_member *announce_with_id(const oh_nccl_id *id, int rank)
{
    oh_digest key = oh_hash(id, sizeof *id);

    return announce(&key, rank < 0 ? ONEHOP_MAX_RANKS : rank);
}

static int no_memory(void)
{
    return oh_group_conclude(oh_report(ONEHOP_ERR_SYSTEM));
}

/* `comm` is where NCCL has put the handle already, or NULL if it goes to member->made. */
static void adopt(oh_member *member, const oh_nccl_comm *comm, int result)
{
    if (comm && !oh_is_error(result))
        member->made = *comm;
    if (oh_is_error(result) || (comm && !member->made)) {
        oh_setup_start(member, OH_NCCL_INVALID_USAGE);
        oh_setup_await(member, result);
        return;
    }
    oh_group_defer(member, OH_START);
    oh_group_defer(member, OH_AWAIT);
}

static int conclude(oh_member *member, const oh_nccl_comm *comm, int result)
{
    adopt(member, comm, result);
    return oh_group_conclude(result);
}

int ncclCommInitRank(oh_nccl_comm *comm, int size, oh_nccl_id id, int rank)
{
    OH_NEED(CommInitRank);
    oh_member *member = announce_with_id(&id, rank);

    if (!member)
        return no_memory();
    return conclude(member, comm, oh_real.CommInitRank(comm, size, id, rank));
}

int ncclCommInitRankConfig(oh_nccl_comm *comm, int size, oh_nccl_id id, int rank, void *config)
{
    OH_NEED(CommInitRankConfig);
    oh_member *member = announce_with_id(&id, rank);

    if (!member)
        return no_memory();
    return conclude(member, comm, oh_real.CommInitRankConfig(comm, size, id, rank, config));
}

int ncclCommInitRankScalable(oh_nccl_comm *comm, int size, int rank, int id_count, oh_nccl_id *ids,
                             void *config)
{
    OH_NEED(CommInitRankScalable);
    oh_member *member = ids && id_count > 0 ? announce_with_id(ids, rank) : announce(NULL, rank);

    if (!member)
        return no_memory();
    return conclude(member, comm,
                    oh_real.CommInitRankScalable(comm, size, rank, id_count, ids, config));
}

int ncclCommInitAll(oh_nccl_comm *comms, int count, const int *devices)
{
    OH_NEED(CommInitAll);
    oh_member *members[ONEHOP_MAX_RANKS];
    oh_digest key;
    int announced = 0;

    oh_group_admit();
    if (!comms || count > ONEHOP_MAX_RANKS)
        return oh_group_conclude(oh_real.CommInitAll(comms, count, devices));
    onehop_status status = oh_random(&key);
    while (!status && announced < count) {
        members[announced] = announce(&key, announced);
        if (members[announced])
            announced++;
        else
            status = ONEHOP_ERR_SYSTEM;
    }
    int result = status ? oh_report(status) : oh_real.CommInitAll(comms, count, devices);
    for (int rank = 0; rank < announced; rank++)
        adopt(members[rank], comms + rank, result);
    return oh_group_conclude(result);
}

/* A non-blocking parent delivers its child's handle from another thread. That goes through us, so
 * that the application never holds a handle that we do not know. */
static oh_member *announce_child(oh_nccl_comm parent, const oh_digest *key, oh_nccl_comm *child)
{
    oh_member *member = announce(key, OH_ANY_SEAT);

    if (member) {
        member->parent = parent;
        member->wanted_at = child;
        *child = NULL;
    }
    return member;
}

int ncclCommSplit(oh_nccl_comm comm, int color, int order, oh_nccl_comm *child, void *config)
{
    OH_NEED(CommSplit);
    oh_member *parent = oh_member_find(comm);
    int result = parent ? oh_member_ready(parent) : OH_NCCL_SUCCESS;
    oh_digest key;

    if (result)
        return oh_group_conclude(result);
    if (parent && child)
        key = oh_sign(&parent->key, "split", (unsigned[]){parent->splits++, color},
                      2 * sizeof(unsigned));
    if (!comm || !child || color == SPLIT_NO_COLOR) {
        oh_group_admit();
        return oh_group_conclude(oh_real.CommSplit(comm, color, order, child, config));
    }
    oh_member *member = announce_child(comm, parent && !parent->keyless ? &key : NULL, child);
    if (!member)
        return no_memory();
    return conclude(member, NULL, oh_real.CommSplit(comm, color, order, &member->made, config));
}

/* Only the ranks that stay make the call, so a shrink is counted among those that left out the same
 * ranks. Each rank may list them in any order. */
static onehop_status find_shrunk_key(oh_member *parent, const int *excluded, int count,
                                     oh_digest *key)
{
    oh_digest *sets = realloc(parent->shrinks, (parent->shrink_count + 1) * sizeof *sets);
    oh_digest set = {0};
    unsigned earlier = 0;

    if (!sets)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a communicator");
    for (int i = 0; i < count; i++) {
        oh_digest one = oh_sign(&parent->key, "excluded", excluded + i, sizeof *excluded);
        for (size_t byte = 0; byte < sizeof set.bytes; byte++)
            set.bytes[byte] += one.bytes[byte];
    }
    for (size_t i = 0; i < parent->shrink_count; i++)
        earlier += oh_digest_equal(sets + i, &set);
    sets[parent->shrink_count++] = set;
    parent->shrinks = sets;
    *key = oh_sign(&set, "shrink", &earlier, sizeof earlier);
    return ONEHOP_OK;
}

int ncclCommShrink(oh_nccl_comm comm, int *excluded, int count, oh_nccl_comm *child, void *config,
                   int flags)
{
    OH_NEED(CommShrink);
    oh_member *parent = oh_member_find(comm);
    oh_digest key;

    if (parent && flags & SHRINK_ABORT)
        oh_member_cancel(parent);
    int result = parent ? oh_member_ready(parent) : OH_NCCL_SUCCESS;
    if (result)
        return oh_group_conclude(result);
    if (!comm || !child || !excluded || count < 1) {
        oh_group_admit();
        return oh_group_conclude(oh_real.CommShrink(comm, excluded, count, child, config, flags));
    }
    if (parent && find_shrunk_key(parent, excluded, count, &key))
        return no_memory();
    oh_member *member = announce_child(comm, parent && !parent->keyless ? &key : NULL, child);
    if (!member)
        return no_memory();
    return conclude(member, NULL,
                    oh_real.CommShrink(comm, excluded, count, &member->made, config, flags));
}

/* The old ranks know only the parent, and the new ones only the id, so they share no key. */
int ncclCommGrow(oh_nccl_comm comm, int size, const oh_nccl_id *id, int rank, oh_nccl_comm *child,
                 void *config)
{
    OH_NEED(CommGrow);
    oh_member *parent = oh_member_find(comm);
    int result = parent ? oh_member_ready(parent) : OH_NCCL_SUCCESS;

    if (result)
        return oh_group_conclude(result);
    oh_member *member = announce(NULL, OH_ANY_SEAT);
    if (!member)
        return no_memory();
    return conclude(member, child, oh_real.CommGrow(comm, size, id, rank, child, config));
}
