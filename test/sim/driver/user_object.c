/* User objects: things of the program's that live as long as the graphs that use them. */
#include "base.h"
#include "entry.h"
#include "graph.h"
#include "machine.h"

#include <stdlib.h>
#include <time.h>

struct user_object {
    struct object object;
    CUhostFn destroy;
    void *pointer;
    size_t of_program, of_graphs; /* references */
};

static void *run_destructor(void *pointer)
{
    struct user_object *user = pointer;
    user->destroy(user->pointer);
    free(user);
    return NULL;
}

/* As in CUDA, no call waits for the destructor. But where leaks are counted, it gets a moment to
 * end, since the process may exit at once. */
static void destroy_if_unused(struct user_object *user)
{
    if (user->of_program || user->of_graphs)
        return;
    object_remove(&user->object);
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_destructor, user))
        abort();
    const struct timespec limit = {time(NULL) + 2, 0};
    if (machine.leaks == LEAKS_IGNORE || pthread_timedjoin_np(thread, NULL, &limit))
        pthread_detach(thread);
}

static void hold(struct graph *graph, void *handle)
{
    struct user_object *user = object_find(handle, USER_OBJECT);
    graph->user_objects = grow(graph->user_objects, graph->user_object_count, sizeof handle);
    graph->user_objects[graph->user_object_count++] = handle;
    user->of_graphs++;
}

void graph_share_user_objects(const struct graph *graph, struct graph *executable)
{
    for (size_t i = 0; i < graph->user_object_count; i++)
        hold(executable, graph->user_objects[i]);
}

/* The payload is a list of handles that ends in NULL. */
static void release_all(void *payload, int change)
{
    for (void **handle = payload; change < 0 && *handle; handle++) {
        struct user_object *user = object_find(*handle, USER_OBJECT);
        user->of_graphs--;
        destroy_if_unused(user);
    }
}

void graph_release_user_objects(struct graph *graph)
{
    if (!graph->user_object_count)
        return;
    void **handles = grow(graph->user_objects, graph->user_object_count, sizeof *handles);
    handles[graph->user_object_count] = NULL;
    struct work release = {.kind = WORK_MARK, .payload = handles, .count_copy = release_all};
    if (!is_pending(graph->last_launch)) {
        work_free(&release);
        return;
    }
    release.context = graph->last_launch->work.context;
    struct operation *operation = operation_create(release);
    operation_follow(operation, graph->last_launch);
    operation_submit(operation);
    operation_release(operation);
}

CUresult cuUserObjectCreate(CUuserObject *object_out, void *ptr, CUhostFn destroy,
                            unsigned int initialRefcount, unsigned int flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE(object_out && destroy && initialRefcount && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
            INVALID_VALUE, "a null pointer, no references, or wrong flags");
    struct user_object *user = allocate(sizeof *user);
    *user = (struct user_object){.destroy = destroy, .pointer = ptr, .of_program = initialRefcount};
    *object_out = object_add(&user->object, USER_OBJECT, NULL, NULL);
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned int count)
{
    ENTER(NEEDS_INIT);
    struct user_object *user = object_find(object, USER_OBJECT);
    REQUIRE(user && count && count <= user->of_program, INVALID_VALUE,
            "the caller does not hold these references");
    user->of_program -= count;
    destroy_if_unused(user);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned int count,
                                 unsigned int flags)
{
    ENTER(NEEDS_INIT);
    struct graph *holder = object_find(graph, GRAPH);
    struct user_object *user = object_find(object, USER_OBJECT);
    REQUIRE(holder && user && count && flags <= CU_GRAPH_USER_OBJECT_MOVE, INVALID_VALUE,
            "not a live graph or object, no references, or wrong flags");
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) {
        REQUIRE(count <= user->of_program, INVALID_VALUE,
                "the caller does not hold these references");
        user->of_program -= count;
    }
    while (count--)
        hold(holder, object);
    return CUDA_SUCCESS;
}
