/* From NCCL's handles to the drop-in's records. */
#include "adapter/nccl/comm.h"
#include "base/deadline.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"

#define CACHE_BITS 8

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static oh_comm *_Atomic records;
static oh_comm *_Atomic cache[1 << CACHE_BITS];
static int made;
static pid_t owner;

oh_comm *oh_comm_first(void)
{
    return records;
}

oh_comm *oh_comm_find(oh_nccl_comm handle, unsigned user)
{
    oh_comm *_Atomic *cached =
        &cache[(uintptr_t)handle * UINT64_C(0x9e3779b97f4a7c15) >> (64 - CACHE_BITS)];
    oh_comm *comm = *cached;

    if (!handle)
        return NULL;
    if (!comm || oh_comm_handle(comm) != handle) {
        for (comm = records; comm && oh_comm_handle(comm) != handle;)
            comm = comm->next;
        if (!comm)
            return NULL;
        *cached = comm;
    }
    comm->users += user;
    if (oh_comm_handle(comm) == handle)
        return comm;
    oh_comm_release(comm, user);
    return NULL;
}

/* onehop's communicator logs its own counts. */
static void log_plain_calls(const oh_comm *comm)
{
    if (comm->calls.plain)
        oh_log(OH_LOG_INFO, comm->rank, "NCCL communicator %d: calls on plain NCCL: %" PRIu64,
               comm->number, (uint64_t)comm->calls.plain);
}

__attribute__((destructor)) static void log_plain_calls_of_all(void)
{
    for (const oh_comm *comm = owner == getpid() ? records : NULL; comm; comm = comm->next)
        if (comm->users)
            log_plain_calls(comm);
}

static oh_comm *add_record(void)
{
    oh_comm *comm = calloc(1, sizeof *comm);

    if (!comm)
        return NULL;
    pthread_mutex_init(&comm->lock, NULL);
    oh_cond_init(&comm->changed);
    comm->next = records;
    records = comm;
    return comm;
}

oh_comm *oh_comm_new(void)
{
    const size_t cleared = offsetof(oh_comm, number);

    pthread_mutex_lock(&lock);
    oh_comm *comm = records;
    while (comm && !comm->is_free)
        comm = comm->next;
    comm = comm ? comm : add_record();
    if (comm) {
        pthread_mutex_lock(&comm->lock);
        memset((char *)comm + cleared, 0, sizeof *comm - cleared);
        pthread_mutex_unlock(&comm->lock);
        comm->is_free = false;
        comm->users += OH_USER;
        comm->number = ++made;
        comm->state = OH_CREATING;
        comm->rank = comm->set_up.presence.socket = -1;
        owner = getpid();
    } else {
        oh_set_error("no memory for a communicator");
    }
    pthread_mutex_unlock(&lock);
    return comm;
}

void oh_comm_retire(oh_comm *comm)
{
    onehop_comm *onehop = NULL;

    pthread_mutex_lock(&lock);
    if (!comm->users && !comm->is_free) {
        log_plain_calls(comm);
        oh_presence_withdraw(&comm->set_up.presence);
        free(comm->family.shrinks);
        onehop = comm->onehop;
        comm->is_free = true;
    }
    pthread_mutex_unlock(&lock);
    onehop_comm_destroy(onehop);
}

void oh_comm_release(oh_comm *comm, unsigned user)
{
    if (__builtin_expect(atomic_fetch_sub(&comm->users, user) == user, 0))
        oh_comm_retire(comm);
}
