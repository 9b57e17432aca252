/* Whether stores really cross the links: an all-gather of one vector, by the real kernel. */
#include "transport/cuda/state.h"

#include <string.h>
#include <unistd.h>

#include "base/deadline.h"

/* From when every rank has launched, so that a slow host is not taken for a broken link. Ranks that
 * share a GPU take turns on it, so it grows with the world. */
#define LIMIT_MS(world_size) (1500 + INT64_C(200) * (world_size))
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
    cuda->pinned->mailbox.timeout_ms = 10 * LIMIT_MS(world->world_size);
    OH_TRY(oh_cuda_write_addresses(cuda));
    return oh_cuda_launch(cuda, &call);
}

static bool has_lost_a_rank(const oh_world *world)
{
    return oh_first_departure(world) >= 0 || oh_has_failed(world);
}

static onehop_status wait_for_kernel(const oh_cuda *cuda)
{
    int64_t deadline = oh_deadline(LIMIT_MS(cuda->world->world_size));
    CUresult result;

    while ((result = oh_cu.StreamQuery(cuda->stream)) == CUDA_ERROR_NOT_READY) {
        if (oh_has_passed(deadline) || has_lost_a_rank(cuda->world))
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
    mailbox->timeout_ms = 0;
    return result;
}

/* After a fault CUDA refuses all work in the process, so no other mode can be tried. */
static onehop_status fail_for_fault(const oh_cuda *cuda, CUresult result)
{
    const oh_world *world = cuda->world;
    const bool multicast = cuda->shared.multicast;

    oh_cuda_set_error("StreamSynchronize", result);
    return oh_team_fail(world->team, ONEHOP_ERR_CUDA, world->rank,
                        "a link faulted when rank %d stored to its peers by %s, and CUDA cannot "
                        "go on in that process. Set %s, and find the link with onehop-probe (%s)",
                        world->rank, multicast ? "multicast" : oh_sharing_name(cuda->shared.mode),
                        multicast ? "NCCL_NVLS_ENABLE=0" : "NCCL_P2P_DISABLE=1",
                        onehop_last_error());
}

static onehop_status check_result(const oh_cuda *cuda)
{
    const oh_world *world = cuda->world;
    uint32_t(*words)[4] = cuda->pinned->link_test;

    onehop_status waited = wait_for_kernel(cuda);
    const CUresult ended = end_kernel(cuda);
    /* A fault stays, unlike the failure of one call. */
    if (ended && oh_cu.StreamSynchronize(cuda->stream) == ended)
        return fail_for_fault(cuda, ended);
    OH_TRY(oh_cuda_check("StreamSynchronize", ended));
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
        return oh_agree(world, check_result(cuda));
    end_kernel(cuda);
    OH_TRY(oh_team_arrive(world->team));
    OH_TRY(oh_team_wait(world->team));
    return status;
}
