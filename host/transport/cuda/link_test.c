/* Whether stores really cross the links: an all-gather of one vector, by the real kernel. */
#include "transport/cuda/state.h"

#include <string.h>
#include <unistd.h>

#include "base/deadline.h"

/* From when every rank has launched, so that a slow host is not taken for a broken link. Ranks that
 * share a GPU take turns on it, so it grows with the world. */
#define PATIENCE_NS(world_size) (INT64_C(1500000000) + INT64_C(200000000) * (world_size))
#define POLL_PERIOD_US 200

/* The vector holds a reserved word, so that side words travel too. */
static onehop_status launch(oh_cuda *cuda)
{
    const oh_world *world = cuda->world;
    uint32_t(*words)[4] = cuda->pinned->link_test;
    char *gathered = (char *)(uintptr_t)cuda->pinned_on_device + offsetof(oh_pinned, link_test);
    const oh_call call = {{4, OH_ALL_GATHER, .dtype = ONEHOP_U32},
                          .send = gathered + world->rank * sizeof *words,
                          .recv = gathered,
                          .stream = cuda->stream};

    memset(words, 0, sizeof cuda->pinned->link_test);
    words[world->rank][0] = world->rank + 1;
    words[world->rank][3] = OH_EMPTY;
    /* The host ends the wait, unless CUDA_LAUNCH_BLOCKING keeps it in the launch. */
    cuda->arguments.timeout_ns = 10 * PATIENCE_NS(world->world_size);
    return oh_cuda_launch(cuda, &call);
}

static bool is_hopeless(const oh_world *world)
{
    return oh_first_departure(world) >= 0 || oh_has_failed(world);
}

static onehop_status wait_patiently(const oh_cuda *cuda)
{
    int64_t deadline = oh_running_ns() + PATIENCE_NS(cuda->world->world_size);
    CUresult result;

    while ((result = oh_cu.StreamQuery(cuda->stream)) == CUDA_ERROR_NOT_READY) {
        if (oh_running_ns() > deadline || is_hopeless(cuda->world))
            return ONEHOP_OK;
        usleep(POLL_PERIOD_US);
    }
    return oh_cuda_check("StreamQuery", result);
}

/* Told that all its peers have left, a kernel that still waits names one that it has not heard. */
static CUresult end_kernel(const oh_cuda *cuda)
{
    oh_mailbox *mailbox = &cuda->pinned->mailbox;

    memset(mailbox->left, 0xff, sizeof mailbox->left);
    CUresult result = oh_cu.StreamSynchronize(cuda->stream);
    memset(mailbox->left, 0, sizeof mailbox->left);
    return result;
}

static onehop_status judge(const oh_cuda *cuda)
{
    const oh_world *world = cuda->world;
    uint32_t(*words)[4] = cuda->pinned->link_test;

    onehop_status waited = wait_patiently(cuda);
    OH_TRY(oh_cuda_check("StreamSynchronize", end_kernel(cuda)));
    OH_TRY(waited);

    uint32_t failure = cuda->pinned->mailbox.failure;
    if (failure)
        return oh_fail(ONEHOP_ERR_CUDA, "stores from rank %u did not reach rank %d", failure >> 8,
                       world->rank);
    for (int peer = 0; peer < world->world_size; peer++)
        if (words[peer][0] != (uint32_t)peer + 1 || words[peer][3] != OH_EMPTY)
            return oh_fail(ONEHOP_ERR_CUDA, "stores from rank %d reached rank %d changed", peer,
                           world->rank);
    return ONEHOP_OK;
}

onehop_status oh_cuda_test_links(oh_cuda *cuda)
{
    const oh_world *world = cuda->world;

    onehop_status status = oh_agree(world, launch(cuda));
    if (!status)
        return oh_agree(world, judge(cuda));
    end_kernel(cuda);
    OH_TRY(oh_team_arrive(world->team));
    OH_TRY(oh_team_wait(world->team));
    return status;
}
