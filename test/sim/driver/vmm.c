/* Address reservations, and mapping handles into them. */
#include "base.h"
#include "entry.h"
#include "handle.h"
#include "multicast.h"
#include "space.h"
#include "stream.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

struct reservation {
    struct object object;
    CUdeviceptr base;
    uint64_t bytes;
};

static struct reservation *find_reservation(CUdeviceptr address, uint64_t bytes)
{
    for (struct reservation *reservation = object_first(RESERVATION); reservation;
         reservation = object_next(reservation))
        if (bytes <= reservation->bytes &&
            address - reservation->base <= reservation->bytes - bytes)
            return reservation;
    return NULL;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    TRY(handle_check_types(0));
    REQUIRE(ptr && !flags, INVALID_VALUE, "a null pointer, or flags other than 0");
    REQUIRE(size && (size | addr) % getpagesize() == 0, INVALID_VALUE, "not whole pages");
    REQUIRE(powerof2(alignment), INVALID_VALUE, "the alignment is not a power of two");
    CUdeviceptr base = space_reserve(size, MAX(alignment, GRANULARITY));
    REQUIRE(base, OUT_OF_MEMORY, "the address space is full");
    struct reservation *reservation = allocate(sizeof *reservation);
    object_add(&reservation->object, RESERVATION, NULL, NULL);
    reservation->bytes = size;
    *ptr = reservation->base = base;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    ENTER(NEEDS_INIT);
    struct reservation *reservation = find_reservation(ptr, size);
    REQUIRE(reservation && reservation->bytes == size, INVALID_VALUE, "not a whole reservation");
    REQUIRE(!space_overlap(ptr, size), INVALID_VALUE, "part of it is still mapped");
    space_unreserve(ptr, size);
    object_remove(&reservation->object);
    free(reservation);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE(!offset && !flags, INVALID_VALUE, "the offset and the flags must be 0");
    REQUIRE(size && (ptr | size) % GRANULARITY == 0, INVALID_VALUE,
            "not a multiple of the granularity");
    team_wait_until_complete(handle);
    struct memory *memory = handle_memory(handle);
    REQUIRE(memory, INVALID_VALUE, "not a live handle");
    REQUIRE(size <= (memory->team ? team_bytes(memory->team) : memory->header->bytes),
            INVALID_VALUE, "larger than the memory");
    REQUIRE(find_reservation(ptr, size), INVALID_VALUE, "the range is not reserved");
    REQUIRE(!space_overlap(ptr, size), INVALID_VALUE, "the range is already mapped");
    space_map(VMM_MAPPING, NULL, ptr, size, memory_retain(memory));
    return CUDA_SUCCESS;
}

/* Checks that whole mappings cover a range, then waits for the kernels that can reach them. */
static CUresult settle_range(CUdeviceptr base, uint64_t bytes)
{
    bool reaches[MAX_DEVICES] = {0};
    for (int pass = 0; pass < 2; pass++) { /* a wait lets other threads change the mappings */
        for (int device = 0; device < machine.device_count; device++)
            if (reaches[device])
                streams_wait_for_kernels(context_of_device(device));
        uint64_t covered = 0;
        for (const struct mapping *mapping;
             covered < bytes && (mapping = space_find_base(base + covered, VMM_MAPPING));) {
            covered += mapping->bytes;
            for (int device = 0; device < machine.device_count; device++)
                reaches[device] |= mapping->access[device] != 0;
        }
        REQUIRE(bytes && covered == bytes, INVALID_VALUE,
                "the range is not made of whole mappings");
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    ENTER(NEEDS_INIT | NOT_IN_CAPTURE);
    TRY(settle_range(ptr, size));
    for (struct mapping *mapping; (mapping = space_overlap(ptr, size));)
        space_unmap(mapping);
    return CUDA_SUCCESS;
}

static CUresult grant(struct mapping *mapping, const CUmemAccessDesc *access)
{
    REQUIRE(access->location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE,
            "the location must be a device");
    REQUIRE(access->flags <= CU_MEM_ACCESS_FLAGS_PROT_READ ||
                access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            INVALID_VALUE, "unknown access flags");
    const struct context *device = context_of_device(access->location.id);
    REQUIRE(device, INVALID_DEVICE, "no such device");
    const struct memory *memory = mapping->memory;
    if (memory->team)
        REQUIRE(team_has(memory->team, device->gpu), INVALID_DEVICE, "not in the multicast team");
    else
        REQUIRE(machine_reaches(device->gpu, memory->header->gpu), INVALID_DEVICE,
                "no peer access");
    mapping->access[device->device] = access->flags;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    ENTER(NEEDS_INIT);
    REQUIRE(desc && count, INVALID_VALUE, "no access is described");
    TRY(settle_range(ptr, size));
    for (CUdeviceptr address = ptr; address < ptr + size;) {
        struct mapping *mapping = space_find(address);
        for (size_t i = 0; i < count; i++)
            TRY(grant(mapping, &desc[i]));
        address += mapping->bytes;
    }
    return CUDA_SUCCESS;
}
