#include "world.h"

#include "test/sim/driver/base.h"
#include "test/sim/driver/native.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ID_MAGIC UINT64_C(0x6c63636e6d6973)

struct world_header {
    _Atomic uint32_t news;
    atomic_int size, joined;
    atomic_bool complete;
    struct {
        atomic_bool taken;
        struct locator wakeup;
    } ranks[MAX_RANKS];
};

/* Two records are enough: a rank posts its next but one only after it has heard back. */
struct mailbox {
    _Atomic uint64_t posted;
    char records[2][RECORD_BYTES];
};

/* After the header come a mailbox for each pair, then the channels. Pages cost only once touched.
 */
static size_t channel_offset(int size, int index)
{
    size_t mailboxes = sizeof(struct world_header) + sizeof(struct mailbox) * size * size;
    return round_up(mailboxes, _Alignof(struct channel)) + sizeof(struct channel) * index;
}

static size_t bytes_for(int size)
{
    return channel_offset(size, size + size * size);
}

static struct mailbox *mailbox(const struct world *world, int from, int to)
{
    return (struct mailbox *)(world->shared + 1) + from * world->size + to;
}

struct channel *world_ring(const struct world *world, int from)
{
    return (struct channel *)((char *)world->shared + channel_offset(world->size, from));
}

struct channel *world_pair(const struct world *world, int from, int to)
{
    return world_ring(world, (1 + from) * world->size + to);
}

static ncclResult_t make_id(struct world_id *id)
{
    *id = (struct world_id){.magic = ID_MAGIC};
    int descriptor = memfd_create("cudasim-nccl", MFD_CLOEXEC);
    REQUIRE(descriptor >= 0, SystemError, "memfd_create: %s", strerror(errno));
    id->memory = locator_of(descriptor);
    if (!ftruncate(descriptor, (off_t)bytes_for(MAX_RANKS)) &&
        getrandom(&id->nonce, sizeof id->nonce, 0) > 0)
        return ncclSuccess;
    warn("making a unique id: %s", strerror(errno));
    close(descriptor);
    return ncclSystemError;
}

/* An id's descriptor is made by one thread and closed by another. */
static pthread_mutex_t id_lock = PTHREAD_MUTEX_INITIALIZER;

ncclResult_t world_make_id(struct world_id *id)
{
    pthread_mutex_lock(&id_lock);
    ncclResult_t result = make_id(id);
    pthread_mutex_unlock(&id_lock);
    return result;
}

void world_forget_id(const struct world_id *id)
{
    pthread_mutex_lock(&id_lock);
    struct locator here = locator_of(id->memory.descriptor);
    if (id->magic == ID_MAGIC && !memcmp(&here, &id->memory, sizeof here))
        close(here.descriptor);
    pthread_mutex_unlock(&id_lock);
}

void world_wake_hosts(struct world *world)
{
    world->shared->news++;
    syscall(SYS_futex, &world->shared->news, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* An abort wakes nobody, hence the limit. */
static ncclResult_t await_change(struct world *world, uint32_t news, const atomic_bool *stop)
{
    REQUIRE(!*stop, InternalError, "the communicator was aborted while it waited for a peer");
    struct timespec limit = {0, 20 * MILLISECOND};
    syscall(SYS_futex, &world->shared->news, FUTEX_WAIT, news, &limit, NULL, 0);
    return ncclSuccess;
}

ncclResult_t world_await(struct world *world, const atomic_bool *flag, const atomic_bool *stop)
{
    for (uint32_t news; news = world->shared->news, !*flag;)
        TRY(await_change(world, news, stop));
    return ncclSuccess;
}

static ncclResult_t map(struct world *world)
{
    REQUIRE(world->id.magic == ID_MAGIC, InvalidArgument, "not an id from ncclGetUniqueId");
    REQUIRE(world->size <= MAX_RANKS, InternalError, "at most %d ranks are simulated", MAX_RANKS);
    int descriptor = locator_open(&world->id.memory);
    REQUIRE(descriptor >= 0, SystemError, "the id has been used, or its process has ended");
    world->bytes = bytes_for(world->size);
    void *shared = mmap(NULL, world->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    REQUIRE(shared != MAP_FAILED, SystemError, "the address space is full");
    world->shared = shared;
    return ncclSuccess;
}

ncclResult_t world_join(struct world *world, const atomic_bool *stop)
{
    TRY(map(world));
    struct world_header *shared = world->shared;
    int size = 0;
    REQUIRE(atomic_compare_exchange_strong(&shared->size, &size, world->size) ||
                size == world->size,
            InvalidUsage, "this rank counts %d ranks, and another %d", world->size, size);
    REQUIRE(!atomic_exchange(&shared->ranks[world->rank].taken, true), InvalidUsage,
            "rank %d has joined already", world->rank);
    shared->ranks[world->rank].wakeup = cudasim_native_wakeup();
    if (++shared->joined == world->size) {
        shared->complete = true;
        world_wake_hosts(world);
    }
    return world_await(world, &shared->complete, stop);
}

void world_leave(struct world *world)
{
    for (int rank = 0; rank < MAX_RANKS; rank++)
        wakeup_close(world->wakeups[rank]);
    if (world->shared)
        munmap(world->shared, world->bytes);
}

ncclResult_t world_exchange(struct world *world, const void *own, void *all, size_t bytes,
                            const bool *absent, const atomic_bool *stop)
{
    for (int peer = 0; peer < world->size; peer++) {
        struct mailbox *out = mailbox(world, world->rank, peer);
        if (absent && absent[peer])
            continue;
        memcpy(out->records[(out->posted + 1) % 2], own, bytes);
        out->posted++;
    }
    bool last = true; /* only the last to post need wake the others */
    for (int peer = 0; peer < world->size; peer++)
        last &=
            mailbox(world, peer, world->rank)->posted >= mailbox(world, world->rank, peer)->posted;
    if (last)
        world_wake_hosts(world);
    for (int peer = 0; peer < world->size; peer++) {
        const struct mailbox *in = mailbox(world, peer, world->rank);
        uint64_t turn = mailbox(world, world->rank, peer)->posted;
        if (absent && absent[peer])
            continue;
        for (uint32_t news; news = world->shared->news, in->posted < turn;)
            TRY(await_change(world, news, stop));
        memcpy((char *)all + peer * bytes, in->records[turn % 2], bytes);
    }
    return ncclSuccess;
}

void world_wake_kernel(struct world *world, int rank)
{
    if (!world->wakeups[rank])
        world->wakeups[rank] = wakeup_open(&world->shared->ranks[rank].wakeup);
    if (world->wakeups[rank])
        wakeup_send(world->wakeups[rank]);
}
