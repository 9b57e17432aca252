/* The shared memory: one memfd, made by rank 0, with a region for each rank. A region holds the
 * rank's waiter, and for each peer a header, a long slot and a short one, which the rank holds at
 * even turns. */
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/descriptors.h"
#include "transport/shm/exchange.h"

/* Larger slots gain nothing: all that a rank holds should stay in its core's own cache. */
#define HELD_BYTES (256 << 10)
/* With pools, each thread holds as much. A page takes memory only once a call has used it. */
#define WIDE_HELD_BYTES (16 << 20)
#define USUAL_LEAST_SLOT_BYTES (16 << 10)
#define LEAST_SLOT_BYTES (4 * OH_SHM_LINE_BYTES)
/* A short slot follows each long one. An odd number of pairs of lines keeps the long slots' same
 * offsets out of the same cache sets. */
#define SHORT_SLOT_BYTES (18 * OH_SHM_LINE_BYTES)
#define LEAST_SHORT_SLOT_BYTES (2 * OH_SHM_LINE_BYTES)

static size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

/* Where there is room, slots start on a new page, out of reach of the prefetches that polling a
 * header sets off. */
static size_t slot_offset(const oh_shm *shm, int index)
{
    const size_t headers = sizeof(oh_shm_waiter) + (shm->world_size - 1) * sizeof(oh_shm_header);

    return round_up(headers, shm->slot_bytes < 4096 ? 1 : 4096) +
           index * (shm->wide_slot_bytes + shm->short_slot_bytes);
}

onehop_status oh_shm_lay_out(oh_shm *shm)
{
    /* The default limit is never reached. */
    const size_t limit = shm->world->settings.max_buffer_bytes;
    const int peers = shm->world_size - 1;

    shm->slot_bytes = HELD_BYTES;
    while (shm->slot_bytes > USUAL_LEAST_SLOT_BYTES && peers * shm->slot_bytes > HELD_BYTES)
        shm->slot_bytes /= 2;
    shm->wide_slot_bytes = shm->slot_bytes;
    while (shm->placement.has_pools && 2 * shm->wide_slot_bytes * MAX(peers, 1) <= WIDE_HELD_BYTES)
        shm->wide_slot_bytes *= 2;
    for (;; shm->wide_slot_bytes /= 2) {
        shm->round_bytes = shm->slot_bytes = MIN(shm->slot_bytes, shm->wide_slot_bytes);
        shm->short_slot_bytes =
            shm->slot_bytes < USUAL_LEAST_SLOT_BYTES ? LEAST_SHORT_SLOT_BYTES : SHORT_SLOT_BYTES;
        shm->region_bytes = round_up(slot_offset(shm, peers), sysconf(_SC_PAGESIZE));
        if (!limit || shm->region_bytes <= limit)
            return ONEHOP_OK;
        if (shm->slot_bytes == LEAST_SLOT_BYTES)
            return oh_fail(ONEHOP_ERR_ARGUMENT,
                           "max_buffer_bytes is %zu, too small: a world of %d needs at least %zu",
                           limit, shm->world_size, shm->region_bytes);
    }
}

static size_t total_bytes(const oh_shm *shm)
{
    return shm->world_size * shm->region_bytes;
}

static onehop_status make_file(const oh_shm *shm, int *file)
{
    struct rlimit limit;

    /* Going past the limit would raise SIGXFSZ, which ends the process. */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < total_bytes(shm))
        return oh_fail(ONEHOP_ERR_SYSTEM,
                       "the file size limit (ulimit -f) is below the %zu bytes of shared memory",
                       total_bytes(shm));
    *file = oh_descriptor_lift(memfd_create("onehop", MFD_CLOEXEC));
    if (*file < 0)
        return oh_fail_system("make shared memory (memfd_create)");
    if (ftruncate(*file, total_bytes(shm)))
        return oh_fail(ONEHOP_ERR_SYSTEM, "cannot make %zu bytes of shared memory: %m",
                       total_bytes(shm));
    return ONEHOP_OK;
}

static void point_at(oh_shm *shm, int turn, int peer, int home, int other)
{
    oh_shm_headers *held = &shm->held[turn];
    char *region = shm->memory + home * shm->region_bytes;
    const int index = other - (other > home);

    held->headers[peer] = (oh_shm_header *)(region + sizeof(oh_shm_waiter)) + index;
    held->inlined[peer] = held->headers[peer]->data;
    shm->slots[OH_SHM_LONG_SLOTS][turn][peer] = region + slot_offset(shm, index);
    shm->slots[OH_SHM_SHORT_SLOTS][turn][peer] =
        region + slot_offset(shm, index) + shm->wide_slot_bytes;
}

static onehop_status map_file(oh_shm *shm, int file)
{
    if (file < 0)
        return oh_fail(ONEHOP_ERR_SYSTEM,
                       "the shared memory's descriptor did not arrive from "
                       "rank 0; is the limit on open files (ulimit -n) reached?");
    char *memory = mmap(NULL, total_bytes(shm), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED)
        return oh_fail(ONEHOP_ERR_SYSTEM, "cannot map %zu bytes of shared memory: %m",
                       total_bytes(shm));
    shm->memory = memory;
    madvise(memory, total_bytes(shm), MADV_DONTFORK);

    /* The first touch, which puts our region on our NUMA node. */
    char *own = memory + shm->rank * shm->region_bytes;
    memset(own, 0, slot_offset(shm, 0));
    for (int index = 0; index < shm->world_size - 1; index++)
        memset(own + slot_offset(shm, index), 0, shm->slot_bytes);
    for (int rank = 0; rank < shm->world_size; rank++)
        shm->waiters[rank] = (oh_shm_waiter *)(memory + rank * shm->region_bytes);
    for (OH_EACH_PEER(peer, shm)) {
        point_at(shm, 0, peer, shm->rank, peer);
        point_at(shm, 1, peer, peer, shm->rank);
        atomic_store(&shm->held[0].headers[peer]->epoch, shm->epoch);
    }
    oh_shm_tell_cpu(shm);
    return ONEHOP_OK;
}

onehop_status oh_shm_map(oh_shm *shm)
{
    int made = -1;
    int files[ONEHOP_MAX_RANKS];

    onehop_status status = oh_agree(shm->world, shm->rank ? ONEHOP_OK : make_file(shm, &made));
    if (!status)
        status = oh_team_all_gather_fds(shm->world->team, made, files);
    if (made >= 0)
        close(made);
    if (status)
        return status;
    status = map_file(shm, files[0]);
    if (files[0] >= 0)
        close(files[0]);
    return oh_agree(shm->world, status);
}

void oh_shm_unmap(oh_shm *shm)
{
    if (shm->memory)
        munmap(shm->memory, total_bytes(shm));
}
