/* NCCL keeps one last error for the whole process, and frameworks read it from any thread. Ours
 * stands in for it until NCCL's text changes. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "adapter/nccl/real.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char ours[OH_MESSAGE_BYTES + sizeof "onehop: "];
static char theirs_then[1024];

static const char *theirs(oh_nccl_comm comm)
{
    const char *text = oh_real.found && oh_real.GetLastError ? oh_real.GetLastError(comm) : NULL;
    return text ? text : "";
}

int oh_report(onehop_status status)
{
    pthread_mutex_lock(&lock);
    snprintf(ours, sizeof ours, "onehop: %s", onehop_last_error());
    snprintf(theirs_then, sizeof theirs_then, "%s", theirs(NULL));
    pthread_mutex_unlock(&lock);

    switch (status) {
    case ONEHOP_ERR_ARGUMENT:
        return OH_NCCL_INVALID_ARGUMENT;
    case ONEHOP_ERR_CUDA:
        return OH_NCCL_CUDA_ERROR;
    case ONEHOP_ERR_MISMATCH:
        return OH_NCCL_INVALID_USAGE;
    case ONEHOP_ERR_TIMEOUT:
    case ONEHOP_ERR_PEER_LOST:
    case ONEHOP_ERR_ABORTED:
        return OH_NCCL_REMOTE_ERROR;
    default:
        return OH_NCCL_SYSTEM_ERROR;
    }
}

const char *ncclGetLastError(oh_nccl_comm comm)
{
    oh_real_found();
    const char *text = theirs(comm);

    pthread_mutex_lock(&lock);
    if (*ours && !strncmp(text, theirs_then, sizeof theirs_then - 1))
        text = ours;
    pthread_mutex_unlock(&lock);
    return text;
}
