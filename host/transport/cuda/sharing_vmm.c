/* Virtual memory management: fabric handles or descriptors, and multicast objects over either. */
#include "transport/cuda/modes.h"

#include <pthread.h>
#include <string.h>
#include <sys/param.h>

#include "base/descriptors.h"

static CUmemAllocationHandleType handle_type(const oh_shared *shared)
{
    return shared->mode == ONEHOP_SHARING_FABRIC ? CU_MEM_HANDLE_TYPE_FABRIC
                                                 : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

static CUmemLocation location(const oh_shared *shared)
{
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = shared->device};
}

static onehop_status export(const oh_shared *shared, CUmemGenericAllocationHandle memory,
                            oh_export *handle)
{
    void *place = shared->mode == ONEHOP_SHARING_FABRIC ? (void *)&handle->fabric : &handle->fd;
    OH_TRY(OH_CU(MemExportToShareableHandle, place, memory, handle_type(shared), 0));
    handle->fd = oh_descriptor_lift(handle->fd);
    return ONEHOP_OK;
}

static onehop_status import(const oh_shared *shared, const oh_export *handle,
                            CUmemGenericAllocationHandle *memory)
{
    bool fabric = shared->mode == ONEHOP_SHARING_FABRIC;
    if (!fabric && handle->fd < 0)
        return oh_fail(ONEHOP_ERR_SYSTEM, "its descriptor did not arrive");
    void *shareable = fabric ? (void *)&handle->fabric : (void *)(intptr_t)handle->fd;
    return OH_CU(MemImportFromShareableHandle, memory, shareable, handle_type(shared));
}

static onehop_status map(const oh_shared *shared, CUmemGenericAllocationHandle memory,
                         CUdeviceptr *pointer)
{
    const CUmemAccessDesc access = {location(shared), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    /* The largest power of two in the size, which is a multiple of every granularity that applies.
     */
    size_t alignment = shared->bytes & -shared->bytes;
    CUdeviceptr address = 0;

    OH_TRY(OH_CU(MemAddressReserve, &address, shared->bytes, alignment, 0, 0));
    onehop_status status = OH_CU(MemMap, address, shared->bytes, 0, memory, 0);
    if (!status && (status = OH_CU(MemSetAccess, address, shared->bytes, &access, 1)))
        oh_cu.MemUnmap(address, shared->bytes);
    if (status)
        oh_cu.MemAddressFree(address, shared->bytes);
    else
        *pointer = address;
    return status;
}

static void unmap(const oh_shared *shared, CUdeviceptr *pointer)
{
    if (!*pointer)
        return;
    oh_cu.MemUnmap(*pointer, shared->bytes);
    oh_cu.MemAddressFree(*pointer, shared->bytes);
    *pointer = 0;
}

static onehop_status allocate(oh_shared *shared, oh_export *handle)
{
    const CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = handle_type(shared),
        .location = location(shared),
    };
    size_t granularity = 1;

    OH_TRY(OH_CU(MemGetAllocationGranularity, &granularity, &properties,
                 CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    shared->bytes = roundup(shared->bytes, granularity);
    OH_TRY(OH_CU(MemCreate, &shared->vmm.own, shared->bytes, &properties, 0));
    shared->vmm.has_own = true;
    OH_TRY(map(shared, shared->vmm.own, &shared->buffers[shared->rank]));
    return export(shared, shared->vmm.own, handle);
}

static onehop_status open_peer(oh_shared *shared, int peer, bool same_process,
                               const oh_export *handle)
{
    CUmemGenericAllocationHandle memory = 0;

    (void)same_process;
    OH_TRY(import(shared, handle, &memory));
    onehop_status status = map(shared, memory, &shared->buffers[peer]);
    oh_cu.MemRelease(memory); /* the mapping keeps it */
    return status;
}

static void release(oh_shared *shared, int rank)
{
    unmap(shared, &shared->buffers[rank]);
    if (rank == shared->rank && shared->vmm.has_own) {
        oh_cu.MemRelease(shared->vmm.own);
        shared->vmm.has_own = false;
    }
}

const oh_mode oh_mode_vmm = {allocate, open_peer, release};

/* An NVSwitch has 128 multicast slots for all of its GPUs. Each object takes one, and NCCL fails
 * when it finds none. So onehop leaves three quarters: a communicator's ranks split the cost of its
 * slot, and no GPU pays for more than its part of the quarter. Nor does a GPU join more than a few,
 * since a job makes its busiest communicators first. */
#define OUR_SLOTS 32
#define MOST_OBJECTS 4
#define WHOLE_SLOT 720720 /* which most world sizes divide */

static pthread_mutex_t slots_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    int objects, share;
} slots[ONEHOP_MAX_RANKS]; /* by device */

onehop_status oh_reserve_multicast(oh_shared *shared, int domain_gpus)
{
    const int share = WHOLE_SLOT / shared->world_size;
    __auto_type held = &slots[shared->device % ONEHOP_MAX_RANKS];

    pthread_mutex_lock(&slots_lock);
    const int objects = held->objects;
    if (objects < MOST_OBJECTS && held->share + share <= OUR_SLOTS * WHOLE_SLOT / domain_gpus) {
        held->objects++;
        held->share += shared->vmm.slot_share = share;
    }
    pthread_mutex_unlock(&slots_lock);
    if (shared->vmm.slot_share)
        return ONEHOP_OK;
    return oh_fail(
        ONEHOP_ERR_UNSUPPORTED,
        "its GPU has multicast in %d communicator%s already, and the switch's other slots "
        "are left for NCCL",
        objects, objects == 1 ? "" : "s");
}

static void release_slot(oh_shared *shared)
{
    __auto_type held = &slots[shared->device % ONEHOP_MAX_RANKS];

    pthread_mutex_lock(&slots_lock);
    held->objects -= shared->vmm.slot_share != 0;
    held->share -= shared->vmm.slot_share;
    pthread_mutex_unlock(&slots_lock);
    shared->vmm.slot_share = 0;
}

static onehop_status create_group(oh_shared *shared, oh_export *handle)
{
    const CUmulticastObjectProp properties = {
        .numDevices = shared->world_size,
        .size = shared->bytes,
        .handleTypes = handle_type(shared),
    };
    size_t granularity = 1;

    OH_TRY(OH_CU(MulticastGetGranularity, &granularity, &properties,
                 CU_MULTICAST_GRANULARITY_MINIMUM));
    if (shared->bytes % granularity)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED,
                       "multicast needs a buffer that is a multiple of %zu bytes", granularity);
    OH_TRY(OH_CU(MulticastCreate, &shared->vmm.group, &properties));
    shared->vmm.has_group = true;
    return export(shared, shared->vmm.group, handle);
}

static onehop_status join_group(oh_shared *shared, const oh_export *handle)
{
    if (!shared->vmm.has_group)
        OH_TRY(import(shared, handle, &shared->vmm.group));
    shared->vmm.has_group = true;
    return OH_CU(MulticastAddDevice, shared->vmm.group, shared->device);
}

static onehop_status bind_group(oh_shared *shared)
{
    OH_TRY(OH_CU(MulticastBindMem, shared->vmm.group, 0, shared->vmm.own, 0, shared->bytes, 0));
    shared->vmm.bound = true;
    return ONEHOP_OK;
}

/* Binding and mapping block, with no timeout, until every device has been added. So no rank starts
 * on either before all have agreed that they were. */
onehop_status oh_share_multicast(const oh_world *world, oh_shared *shared)
{
    oh_export mine;
    oh_export all[ONEHOP_MAX_RANKS];

    memset(&mine, 0, sizeof mine);
    mine.fd = -1;
    onehop_status status = world->rank == 0 ? create_group(shared, &mine) : ONEHOP_OK;
    OH_TRY(oh_swap_handles(world, status, &mine, all));
    status = join_group(shared, &all[0]);
    oh_close_handles(world, all);
    OH_TRY(oh_agree(world, status));
    OH_TRY(oh_agree(world, bind_group(shared)));
    return oh_agree(world, map(shared, shared->vmm.group, &shared->multicast));
}

void oh_unmap_multicast(oh_shared *shared)
{
    unmap(shared, &shared->multicast);
}

void oh_unshare_multicast(oh_shared *shared)
{
    if (shared->mode != ONEHOP_SHARING_FABRIC && shared->mode != ONEHOP_SHARING_VMM)
        return;
    oh_unmap_multicast(shared);
    if (shared->vmm.bound)
        oh_cu.MulticastUnbind(shared->vmm.group, shared->device, 0, shared->bytes);
    if (shared->vmm.has_group)
        oh_cu.MemRelease(shared->vmm.group);
    shared->vmm.bound = shared->vmm.has_group = false;
    release_slot(shared);
}
