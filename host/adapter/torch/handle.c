#include "adapter/torch/handle.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapter/torch/shim.h"
#include "base/settings.h"

typedef struct entry {
    struct entry *next;
    oh_handle *handle;
    char name[];
} entry;

/* Guards the names, and keeps every communicator from closing. Never held through a wait. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static entry *names;

static onehop_status labelled(const oh_handle *handle, onehop_status status)
{
    return status ? oh_fail(status, "%s: %s", handle->label, onehop_last_error()) : ONEHOP_OK;
}

static onehop_status closed(void)
{
    return oh_fail(ONEHOP_ERR_ABORTED, "it has been destroyed");
}

static onehop_status connect_ranks(oh_handle *handle, onehop_config *config)
{
    onehop_info info = ONEHOP_INFO_INIT;
    oh_settings settings;

    OH_TRY(oh_settings_read(&settings));
    if (config->fallback != ONEHOP_FALLBACK_NEVER)
        config->fallback = settings.fallback == ONEHOP_FALLBACK_NEVER ? ONEHOP_FALLBACK_NEVER
                                                                      : ONEHOP_FALLBACK_DECLINE;
    OH_TRY(onehop_comm_create(config, &handle->comm));
    OH_TRY(onehop_comm_info(handle->comm, &info));
    if (info.sharing == ONEHOP_SHARING_NONE)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "the GPUs cannot share memory");
    return ONEHOP_OK;
}

onehop_status oh_handle_open(onehop_config config, const char *label, oh_handle **handle)
{
    oh_handle *made = malloc(sizeof *made);

    if (!made)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a communicator");
    /* A signal's handler in Python runs inside a wait, and may call us again. */
    *made = (oh_handle){.busy = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP,
                        .holders = 1,
                        .device = config.device,
                        .world_size = config.world_size,
                        .process = getpid()};
    snprintf(made->label, sizeof made->label, "%s", label);
    onehop_status status = labelled(made, connect_ranks(made, &config));
    if (status)
        oh_handle_release(made);
    else
        *handle = made;
    return status;
}

static onehop_comm *withdraw(oh_handle *handle)
{
    pthread_mutex_lock(&lock);
    for (entry **link = &names; *link;) {
        entry *named = *link;
        if (named->handle == handle) {
            *link = named->next;
            handle->holders--;
            free(named);
        } else {
            link = &named->next;
        }
    }
    onehop_comm *comm = handle->comm;
    handle->comm = NULL;
    pthread_mutex_unlock(&lock);
    return comm;
}

void oh_handle_close(oh_handle *handle)
{
    if (handle->process != getpid())
        return;
    if (pthread_mutex_lock(&handle->busy)) {
        oh_handle_abort(handle);
        return;
    }
    onehop_comm_destroy(withdraw(handle));
    pthread_mutex_unlock(&handle->busy);
}

void oh_handle_release(oh_handle *handle)
{
    if (--handle->holders)
        return;
    if (handle->process == getpid() && oh_handle_is_running(handle))
        oh_handle_abort(handle);
    oh_handle_close(handle);
    free(handle);
}

onehop_status oh_handle_publish(oh_handle *handle, const char *name)
{
    size_t bytes = strlen(name) + 1;
    entry *named = malloc(sizeof *named + bytes);

    if (!named)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory for a group's name");
    memcpy(named->name, name, bytes);
    named->handle = handle;
    handle->holders++;
    pthread_mutex_lock(&lock);
    named->next = names;
    names = named;
    pthread_mutex_unlock(&lock);
    return ONEHOP_OK;
}

oh_handle *oh_handle_find(const char *name, int device)
{
    oh_handle *found = NULL;

    pthread_mutex_lock(&lock);
    for (const entry *named = names; named && !found; named = named->next)
        if (named->handle->device == device && strcmp(named->name, name) == 0)
            found = named->handle;
    if (found)
        found->holders++;
    pthread_mutex_unlock(&lock);
    return found;
}

static onehop_status call(onehop_comm *comm, const oh_request *r, void *stream)
{
    if (r->rmsnorm)
        return onehop_all_reduce_rmsnorm(r->rmsnorm, comm, stream);
    if (r->collective == ONEHOP_ALL_REDUCE)
        return onehop_all_reduce(r->send, r->recv, r->count, r->dtype, r->op, comm, stream);
    if (r->collective == ONEHOP_ALL_GATHER)
        return onehop_all_gather(r->send, r->recv, r->count, r->dtype, comm, stream);
    return onehop_reduce_scatter(r->send, r->recv, r->count, r->dtype, r->op, comm, stream);
}

#ifdef OH_WITH_CUDA
static onehop_status enqueue(oh_handle *handle, const oh_request *request)
{
    void *current = NULL;

    if (!oh_torch.get_current_cuda_stream ||
        oh_torch.get_current_cuda_stream(handle->device, &current))
        return oh_fail(ONEHOP_ERR_CUDA, "PyTorch has no stream on GPU %d", handle->device);
    return call(handle->comm, request, current);
}
#endif

static onehop_status run_alone(oh_handle *handle, const oh_request *request)
{
    if (!handle->comm)
        return closed();
#ifdef OH_WITH_CUDA
    if (handle->device != ONEHOP_DEVICE_CPU)
        return enqueue(handle, request);
#endif
    return call(handle->comm, request, NULL);
}

onehop_status oh_handle_run(oh_handle *handle, const oh_request *request)
{
    if (pthread_mutex_lock(&handle->busy))
        return labelled(handle, oh_fail(ONEHOP_ERR_ARGUMENT, "a signal's handler called it while "
                                                             "it was waiting in another call"));
    onehop_status status = run_alone(handle, request);
    pthread_mutex_unlock(&handle->busy);
    return labelled(handle, status);
}

bool oh_handle_declines(oh_handle *handle, const oh_request *request)
{
    onehop_plan plan = ONEHOP_PLAN_INIT;

    pthread_mutex_lock(&lock);
    if (handle->comm)
        onehop_explain(handle->comm, request->collective, request->count, request->dtype,
                       request->op, &plan);
    pthread_mutex_unlock(&lock);
    return plan.path == ONEHOP_PATH_DECLINED;
}

onehop_status oh_handle_status(oh_handle *handle)
{
    pthread_mutex_lock(&lock);
    onehop_status status = handle->comm ? onehop_comm_status(handle->comm) : ONEHOP_OK;
    pthread_mutex_unlock(&lock);
    return labelled(handle, status);
}

void oh_handle_abort(oh_handle *handle)
{
    pthread_mutex_lock(&lock);
    if (handle->comm)
        onehop_comm_abort(handle->comm);
    pthread_mutex_unlock(&lock);
}

bool oh_handle_is_running(oh_handle *handle)
{
    pthread_mutex_lock(&lock);
    const bool running = onehop_comm_is_busy(handle->comm);
    pthread_mutex_unlock(&lock);
    return running;
}

uint64_t oh_handle_calls(oh_handle *handle)
{
    onehop_info info = ONEHOP_INFO_INIT;

    pthread_mutex_lock(&lock);
    if (handle->comm)
        onehop_comm_info(handle->comm, &info);
    pthread_mutex_unlock(&lock);
    return info.path_calls[ONEHOP_PATH_ONE_SHOT] + info.path_calls[ONEHOP_PATH_TWO_SHOT];
}
