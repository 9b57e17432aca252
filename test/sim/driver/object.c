#include "object.h"

#include "base.h"
#include "entry.h"
#include "machine.h"
#include "test/sim/cudasim.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { LEAK_STATUS = 97 };

/* Not a canonical address, so that dereferencing a handle faults. */
#define FIRST_HANDLE ((uintptr_t)0x51d0 << 48)

static const char *const kind_names[] = {
    [ALLOCATION] = "allocations",
    [HOST_ALLOCATION] = "host allocations",
    [HOST_REGISTRATION] = "host registrations",
    [IPC_MAPPING] = "ipc mappings",
    [VMM_MAPPING] = "mappings",
    [RESERVATION] = "reservations",
    [MEMORY_HANDLE] = "handles",
    [MULTICAST_BINDING] = "multicast bindings",
    [STREAM] = "streams",
    [EVENT] = "events",
    [GRAPH] = "graphs",
    [GRAPH_EXECUTABLE] = "graph executables",
    [MODULE] = "modules",
    [CONTEXT] = "contexts",
};

static LIST_HEAD(, object) by_kind[KIND_COUNT];
static _Atomic long live[KIND_COUNT];
static void **by_handle;
static size_t handle_count;

void *object_add(struct object *object, enum kind kind, struct context *context,
                 void (*destroy)(void *))
{
    *object = (struct object){.kind = kind,
                              .handle = FIRST_HANDLE + handle_count,
                              .context = context,
                              .destroy = destroy};
    by_handle = grow(by_handle, handle_count, sizeof *by_handle);
    by_handle[handle_count++] = object;
    LIST_INSERT_HEAD(&by_kind[kind], object, link);
    live[kind]++;
    return (void *)object->handle;
}

void object_remove(struct object *object)
{
    by_handle[object->handle - FIRST_HANDLE] = NULL;
    LIST_REMOVE(object, link);
    live[object->kind]--;
}

void *object_find(const void *handle, enum kind kind)
{
    uintptr_t index = (uintptr_t)handle - FIRST_HANDLE;
    struct object *object = index < handle_count ? by_handle[index] : NULL;
    return object && object->kind == kind ? object : NULL;
}

void *object_first(enum kind kind)
{
    return LIST_FIRST(&by_kind[kind]);
}

void *object_next(const void *object)
{
    return LIST_NEXT((const struct object *)object, link);
}

void object_destroy_all(const struct context *context)
{
    for (int kind = 0; kind < KIND_COUNT; kind++)
        for (struct object *object = object_first(kind), *next; object; object = next) {
            next = object_next(object);
            if (object->context == context)
                object->destroy(object);
        }
}

long cudasim_live(const char *kind)
{
    long sum = 0;
    for (size_t i = 0; i < COUNT(kind_names); i++) {
        if (kind && !strcmp(kind, kind_names[i]))
            return live[i];
        sum += live[i];
    }
    return kind ? -1 : sum;
}

__attribute__((destructor)) static void report_leaks(void)
{
    if (!driver_is_up() || machine.leaks == LEAKS_IGNORE || !cudasim_live(NULL))
        return;
    for (size_t i = 0; i < COUNT(kind_names); i++)
        if (live[i])
            say("leaked %s: %ld", kind_names[i], live[i]);
    if (machine.leaks == LEAKS_FAIL) {
        fflush(NULL);
        _exit(LEAK_STATUS);
    }
}
