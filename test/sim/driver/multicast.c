#include "multicast.h"

#include "base.h"
#include "entry.h"
#include "handle.h"
#include "space.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

enum { MAX_BINDINGS = 1024, RECOMMENDED_GRANULARITY = 512 << 20, POLL_MICROSECONDS = 1000 };

/* Written once, before `bound` is set. */
struct shared_binding {
    atomic_bool bound;
    int gpu;
    uint64_t offset, memory_offset, bytes;
    struct locator memory;
};

struct shared_team {
    uint64_t bytes;
    int size;
    atomic_int added, binding_count;
    atomic_bool has[MAX_GPUS];
    struct shared_binding bindings[MAX_BINDINGS];
};

struct team {
    struct shared_team *shared;
    struct memory *memories[MAX_BINDINGS]; /* references, as far as they have been opened */
    struct object *own[MAX_BINDINGS];      /* the bindings that this process made */
};

static void **answers;
static size_t answer_count;

void team_attach(struct memory *object)
{
    object->team = allocate(sizeof *object->team);
    object->team->shared = (struct shared_team *)object->data;
}

static int binding_count(const struct team *team)
{
    return MIN(team->shared->binding_count, MAX_BINDINGS);
}

static void drop_binding(struct team *team, int index)
{
    memory_release(team->memories[index]);
    if (team->own[index])
        object_remove(team->own[index]);
    free(team->own[index]);
    team->memories[index] = NULL;
    team->own[index] = NULL;
}

void team_free(struct team *team)
{
    for (int i = 0; i < binding_count(team); i++)
        drop_binding(team, i);
    free(team);
}

uint64_t team_bytes(const struct team *team)
{
    return team->shared->bytes;
}

bool team_has(const struct team *team, int gpu)
{
    return team->shared->has[gpu];
}

static struct team *find_team(CUmemGenericAllocationHandle handle)
{
    const struct memory *object = handle_memory(handle);
    return object ? object->team : NULL;
}

void team_wait_until_complete(CUmemGenericAllocationHandle handle)
{
    for (const struct team *team;
         (team = find_team(handle)) && team->shared->added < team->shared->size;) {
        driver_unlock();
        usleep(POLL_MICROSECONDS);
        driver_lock();
    }
}

/* The programming guide wants memory bound for each device. A dead process's binding counts. */
static bool is_backed(const struct team *team, uint64_t offset)
{
    int devices = 0;
    for (int i = 0; i < binding_count(team); i++) {
        const struct shared_binding *binding = &team->shared->bindings[i];
        devices += binding->bound && offset - binding->offset < binding->bytes;
    }
    return devices == team->shared->size;
}

/* Narrows [*start, *end) so that it lies wholly inside or outside a binding; true for inside. */
static bool narrow(struct team *team, int index, uint64_t offset, uint64_t *start, uint64_t *end)
{
    const struct shared_binding *binding = &team->shared->bindings[index];
    if (!binding->bound)
        return false;
    if (offset < binding->offset) {
        *end = MIN(*end, binding->offset);
        return false;
    }
    if (offset >= binding->offset + binding->bytes) {
        *start = MAX(*start, binding->offset + binding->bytes);
        return false;
    }
    if (!team->memories[index])
        team->memories[index] = memory_open(&binding->memory);
    if (!team->memories[index])
        return false; /* its process has died */
    uint64_t shift = binding->memory_offset - binding->offset;
    uint64_t first = binding->memory_offset;
    uint64_t last = first + binding->bytes;
    memory_reach(team->memories[index], offset + shift, &first, &last);
    *start = MAX(*start, first - shift);
    *end = MIN(*end, last - shift);
    return true;
}

bool team_resolve(struct team *team, int gpu, uint64_t offset, uint64_t *start, uint64_t *end,
                  ptx_range *range)
{
    int inside[MAX_BINDINGS];
    int count = 0;
    if (!is_backed(team, offset))
        return false;
    for (int i = 0; i < binding_count(team); i++)
        if (narrow(team, i, offset, start, end))
            inside[count++] = i;
    ptx_range *targets = allocate(count * sizeof *targets);
    answers = grow(answers, answer_count, sizeof *answers);
    answers[answer_count++] = targets;
    for (int i = 0; i < count; i++) {
        const struct shared_binding *binding = &team->shared->bindings[inside[i]];
        targets[i] = space_target(team->memories[inside[i]],
                                  *start - binding->offset + binding->memory_offset, gpu);
        targets[i].swallows_stores |= machine.broken_multicast;
    }
    *range = (ptx_range){.owner = gpu, .target_count = count, .targets = targets};
    return count > 0;
}

void team_forget_targets(void)
{
    while (answer_count)
        free(answers[--answer_count]);
}

static CUresult check_properties(const CUmulticastObjectProp *properties)
{
    REQUIRE(machine.multicast, NOT_SUPPORTED, "no multicast");
    REQUIRE(properties && !properties->flags, INVALID_VALUE, "a null pointer, or flags not 0");
    return CUDA_SUCCESS;
}

CUresult cuMulticastGetGranularity(size_t *granularity, const CUmulticastObjectProp *prop,
                                   CUmulticastGranularity_flags option)
{
    ENTER(NEEDS_INIT);
    TRY(check_properties(prop));
    REQUIRE(granularity && option <= CU_MULTICAST_GRANULARITY_RECOMMENDED, INVALID_VALUE,
            "a null pointer or an unknown option");
    *granularity =
        option == CU_MULTICAST_GRANULARITY_MINIMUM ? GRANULARITY : RECOMMENDED_GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle *mcHandle,
                           const CUmulticastObjectProp *prop)
{
    ENTER(NEEDS_INIT | NOT_IN_CAPTURE);
    TRY(check_properties(prop));
    REQUIRE(mcHandle && prop->size && prop->size % GRANULARITY == 0, INVALID_VALUE,
            "a null pointer, or not a multiple of the granularity");
    REQUIRE(prop->numDevices >= 2 &&
                prop->numDevices <= (unsigned)(machine.hosts * machine.gpus_per_host),
            INVALID_VALUE, "a team has at least two devices, and no more than the machine");
    TRY(handle_check_types(prop->handleTypes));
    struct memory *object;
    TRY(memory_create(NULL, sizeof(struct shared_team), prop->handleTypes, &object));
    team_attach(object);
    object->team->shared->bytes = prop->size;
    object->team->shared->size = (int)prop->numDevices;
    *mcHandle = handle_create(object);
    return CUDA_SUCCESS;
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle mcHandle, CUdevice dev)
{
    ENTER(NEEDS_INIT);
    const struct team *team = find_team(mcHandle);
    const struct context *device = context_of_device(dev);
    REQUIRE(team, INVALID_VALUE, "not a multicast object");
    REQUIRE(device, INVALID_DEVICE, "no such device");
    REQUIRE(team->shared->added < team->shared->size, INVALID_VALUE, "the team is complete");
    REQUIRE(!atomic_exchange(&team->shared->has[device->gpu], true), INVALID_VALUE,
            "the device is in the team already");
    team->shared->added++;
    return CUDA_SUCCESS;
}

/* The binding of `gpu` that overlaps a range of the object, or -1. */
static int find_binding(const struct team *team, int gpu, uint64_t offset, uint64_t bytes)
{
    for (int i = 0; i < binding_count(team); i++) {
        const struct shared_binding *binding = &team->shared->bindings[i];
        if (binding->bound && binding->gpu == gpu && offset < binding->offset + binding->bytes &&
            binding->offset < offset + bytes)
            return i;
    }
    return -1;
}

static bool fits(uint64_t offset, uint64_t bytes, uint64_t limit)
{
    return bytes && (offset | bytes) % GRANULARITY == 0 && bytes <= limit &&
           offset <= limit - bytes;
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle mcHandle, size_t mcOffset,
                            CUmemGenericAllocationHandle memHandle, size_t memOffset, size_t size,
                            unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    team_wait_until_complete(mcHandle);
    struct team *team = find_team(mcHandle);
    struct memory *memory = handle_memory(memHandle);
    REQUIRE(team && memory && !memory->team && !flags, INVALID_VALUE, "a bad handle or flag");
    const struct memory_header *header = memory->header;
    REQUIRE(fits(mcOffset, size, team_bytes(team)) && fits(memOffset, size, header->bytes),
            INVALID_VALUE, "the range is too large, or not a multiple of the granularity");
    REQUIRE(team_has(team, header->gpu), INVALID_VALUE, "the memory's device is not in the team");
    REQUIRE(header->handle_types || !handle_memory(mcHandle)->header->handle_types, INVALID_VALUE,
            "a shareable multicast object needs shareable memory");
    REQUIRE(find_binding(team, header->gpu, mcOffset, size) < 0, INVALID_VALUE, "bound already");
    int index = team->shared->binding_count++;
    REQUIRE(index < MAX_BINDINGS, OUT_OF_MEMORY, "too many bindings");
    struct shared_binding *binding = &team->shared->bindings[index];
    *binding =
        (struct shared_binding){false, header->gpu, mcOffset, memOffset, size, memory->locator};
    binding->bound = true;
    team->memories[index] = memory_retain(memory);
    team->own[index] = allocate(sizeof(struct object));
    object_add(team->own[index], MULTICAST_BINDING, NULL, NULL);
    return CUDA_SUCCESS;
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle mcHandle, CUdevice dev, size_t mcOffset,
                           size_t size)
{
    ENTER(NEEDS_INIT);
    struct team *team = find_team(mcHandle);
    const struct context *device = context_of_device(dev);
    REQUIRE(team, INVALID_VALUE, "not a multicast object");
    REQUIRE(device, INVALID_DEVICE, "no such device");
    int index = find_binding(team, device->gpu, mcOffset, size);
    REQUIRE(index >= 0, INVALID_VALUE, "nothing is bound there");
    struct shared_binding *binding = &team->shared->bindings[index];
    REQUIRE(binding->offset == mcOffset && binding->bytes == size, INVALID_VALUE,
            "not the exact range that was bound");
    binding->bound = false;
    drop_binding(team, index);
    return CUDA_SUCCESS;
}
