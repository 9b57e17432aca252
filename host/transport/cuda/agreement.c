/* What the ranks agree on about their machine, and the limits that follow from it. */
#include "transport/cuda/state.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

static oh_link_kind link_to(const oh_cuda *cuda, int peer, onehop_sharing sharing)
{
    const oh_gpu *ours = &cuda->gpus[cuda->world->rank];
    bool same_host = oh_team_same_host(cuda->world->team, peer);

    if (same_host && oh_gpu_same(ours, &cuda->gpus[peer]))
        return OH_LINK_SAME_GPU;
    if (sharing == ONEHOP_SHARING_NONE)
        return OH_LINK_NONE;
    if (sharing == ONEHOP_SHARING_HOST)
        return OH_LINK_HOST;
    return same_host ? oh_gpu_link(ours, &cuda->gpus[peer]) : OH_LINK_FABRIC;
}

onehop_status oh_cuda_agree_on_machine(const oh_cuda *cuda, onehop_sharing sharing,
                                       oh_machine *machine)
{
    const oh_world *world = cuda->world;
    struct {
        oh_link_kind worst;
        int shares_gpu;
    } ours = {OH_LINK_SAME_GPU, false}, all[ONEHOP_MAX_RANKS];
    bool shares_gpu = false;

    for (int peer = 0; peer < world->world_size; peer++) {
        oh_link_kind link = link_to(cuda, peer, sharing);
        ours.worst = MAX(ours.worst, link);
        ours.shares_gpu |= peer != world->rank && link == OH_LINK_SAME_GPU;
    }
    OH_TRY(oh_team_all_gather(world->team, &ours, all, sizeof ours));

    *machine = (oh_machine){world->world_size, cuda->gpus[0].architecture,
                            .multicast = sharing != ONEHOP_SHARING_NONE && cuda->shared.multicast};
    snprintf(machine->model, sizeof machine->model, "%s", cuda->gpus[0].model);
    for (int rank = 0; rank < world->world_size; rank++) {
        machine->link = MAX(machine->link, all[rank].worst);
        machine->architecture = MIN(machine->architecture, cuda->gpus[rank].architecture);
        shares_gpu |= all[rank].shares_gpu;
        if (strcmp(cuda->gpus[rank].model, cuda->gpus[0].model) != 0)
            snprintf(machine->model, sizeof machine->model, "mixed");
    }
    if (shares_gpu)
        machine->link = OH_LINK_SAME_GPU;
    return ONEHOP_OK;
}

/* Each rank reads its own copy of the tuning file, so the copies are compared. */
onehop_status oh_cuda_agree_on_limits(oh_world *world)
{
    oh_routes *routes = &world->routes;
    oh_limits all[ONEHOP_MAX_RANKS];

    onehop_status status = oh_routes_find_limits(routes, &world->settings, &world->machine);
    if (routes->source == OH_TUNING_REFUSED && world->rank == 0)
        oh_log(OH_LOG_WARN, 0, "%s. The fitted model decides", onehop_last_error());
    OH_TRY(oh_agree(world, status));
    OH_TRY(oh_team_all_gather(world->team, &routes->limits, all, sizeof *all));
    for (int rank = 1; rank < world->world_size; rank++)
        if (memcmp(&all[rank], &all[0], sizeof *all) != 0)
            return oh_fail(
                ONEHOP_ERR_MISMATCH,
                "rank 0 and rank %d would switch paths at different sizes: ONEHOP_TUNING "
                "must give every rank the same file; this rank has \"%s\"",
                rank, world->settings.tuning);
    return ONEHOP_OK;
}
