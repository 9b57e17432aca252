/* Everything that a program can hold, and so leak. A handle is never used twice, so a stale one is
 * always noticed. */
#ifndef SIM_OBJECT_H
#define SIM_OBJECT_H

#include <stdint.h>
#include <sys/queue.h>

enum kind {
    ALLOCATION,
    HOST_ALLOCATION,
    HOST_REGISTRATION,
    IPC_MAPPING,
    VMM_MAPPING,
    RESERVATION,
    MEMORY_HANDLE,
    MULTICAST_BINDING,
    STREAM,
    EVENT,
    GRAPH,
    GRAPH_EXECUTABLE,
    USER_OBJECT,
    MODULE,
    CONTEXT,
    FUNCTION, /* part of its module, so never a leak of its own */
    KIND_COUNT
};

struct context;

/* The first member of each such struct. */
struct object {
    enum kind kind;
    uintptr_t handle;
    struct context *context; /* whose end destroys it, or NULL */
    void (*destroy)(void *); /* must call object_remove */
    LIST_ENTRY(object) link;
};

/* Returns the new handle. */
void *object_add(struct object *object, enum kind kind, struct context *context,
                 void (*destroy)(void *));
void object_remove(struct object *object);
void *object_find(const void *handle, enum kind kind); /* NULL unless alive and of that kind */

void *object_first(enum kind kind);
void *object_next(const void *object);

void object_destroy_all(const struct context *context);

#endif
