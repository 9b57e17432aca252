#include "transport/cuda/modes.h"

#include <string.h>
#include <unistd.h>

static const oh_mode *const modes[] = {
    [ONEHOP_SHARING_FABRIC] = &oh_mode_vmm,
    [ONEHOP_SHARING_VMM] = &oh_mode_vmm,
    [ONEHOP_SHARING_IPC] = &oh_mode_ipc,
    [ONEHOP_SHARING_HOST] = &oh_mode_host,
};

onehop_status oh_swap_handles(const oh_world *world, onehop_status made, const oh_export *mine,
                              oh_export *all)
{
    int fds[ONEHOP_MAX_RANKS];
    bool any_fd = false;

    onehop_status status = oh_agree(world, made);
    if (!status)
        status = oh_team_all_gather(world->team, mine, all, sizeof *mine);
    for (int rank = 0; !status && rank < world->world_size; rank++)
        any_fd |= all[rank].fd >= 0;
    if (any_fd)
        status = oh_team_all_gather_fds(world->team, mine->fd, fds);
    for (int rank = 0; any_fd && !status && rank < world->world_size; rank++)
        all[rank].fd = fds[rank];
    if (mine->fd >= 0)
        close(mine->fd);
    return status;
}

void oh_close_handles(const oh_world *world, const oh_export *all)
{
    for (int rank = 0; rank < world->world_size; rank++)
        if (all[rank].fd >= 0)
            close(all[rank].fd);
}

static onehop_status open_peers(const oh_world *world, oh_shared *shared, const oh_export *all)
{
    for (int peer = 0; peer < world->world_size; peer++) {
        if (peer == world->rank)
            continue;
        bool same_process = oh_team_same_process(world->team, peer);
        onehop_status status = modes[shared->mode]->open(shared, peer, same_process, &all[peer]);
        if (status)
            return oh_fail(status, "cannot map the buffer of rank %d: %s", peer,
                           onehop_last_error());
    }
    return ONEHOP_OK;
}

onehop_status oh_share(const oh_world *world, onehop_sharing mode, size_t bytes, oh_shared *shared)
{
    oh_export mine;
    oh_export all[ONEHOP_MAX_RANKS];

    memset(&mine, 0, sizeof mine);
    mine.fd = -1;
    memset(shared, 0, sizeof *shared);
    shared->bytes = bytes;
    shared->mode = mode;
    shared->rank = world->rank;
    shared->world_size = world->world_size;

    onehop_status status = OH_CU(DeviceGet, &shared->device, world->device);
    if (!status)
        status = modes[mode]->allocate(shared, &mine);
    status = oh_swap_handles(world, status, &mine, all);
    if (status) {
        oh_shared_free(shared);
        return status;
    }
    status = open_peers(world, shared, all);
    oh_close_handles(world, all);
    status = oh_agree(world, status);
    if (status)
        oh_unshare(world, shared);
    return status;
}

void oh_shared_close_imports(oh_shared *shared)
{
    oh_unmap_multicast(shared);
    for (int peer = 0; peer < shared->world_size; peer++)
        if (peer != shared->rank)
            modes[shared->mode]->release(shared, peer);
}

/* In the other modes an import holds a reference of its own. Whether a fabric import does from
 * another host is not documented. A multicast store needs memory bound on every device. */
bool oh_shared_must_outlive_peers(const oh_shared *shared)
{
    return shared->mode == ONEHOP_SHARING_IPC || shared->mode == ONEHOP_SHARING_FABRIC ||
           (shared->mode == ONEHOP_SHARING_VMM && shared->vmm.bound);
}

void oh_shared_free(oh_shared *shared)
{
    oh_unshare_multicast(shared);
    modes[shared->mode]->release(shared, shared->rank);
}

void oh_shared_free_after_reset(oh_shared *shared)
{
    if (shared->mode == ONEHOP_SHARING_IPC)
        return;
    oh_shared_close_imports(shared);
    oh_shared_free(shared);
}

void oh_unshare(const oh_world *world, oh_shared *shared)
{
    oh_shared_close_imports(shared);
    if (oh_team_arrive(world->team) == ONEHOP_OK)
        oh_team_wait(world->team);
    oh_shared_free(shared);
}
