/* Who takes which calls: the back end, NCCL or the caller. */
#include <stdio.h>

#include "core/comm.h"

static onehop_status connect_nccl(onehop_comm *comm)
{
    static atomic_bool warned;
    oh_world *world = &comm->world;
    oh_routes *routes = &world->routes;

#ifdef OH_WITH_CUDA
    onehop_status status = oh_transport_nccl.create(world, &comm->fallback_state);
    if (!status) {
        comm->fallback = &oh_transport_nccl;
        routes->fallback = ONEHOP_PATH_NCCL;
        return ONEHOP_OK;
    }
    OH_TRY(oh_team_status(world->team, NULL));
#endif
    if (!routes->has_kernels)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "NCCL cannot take the calls (%s), and %s",
                       onehop_last_error(), routes->obstacle);
    oh_routes_keep_every_call(routes, onehop_last_error());
    if (world->rank == 0)
        oh_log(atomic_exchange(&warned, true) ? OH_LOG_INFO : OH_LOG_WARN, 0,
               "NCCL cannot take the large calls, so all run on onehop's kernels: %s",
               routes->obstacle);
    return ONEHOP_OK;
}

static onehop_status connect_fallback(onehop_comm *comm)
{
    oh_world *world = &comm->world;
    oh_routes *routes = &world->routes;
    bool declines = world->settings.fallback == ONEHOP_FALLBACK_DECLINE;

    if (oh_routes_need_nccl(routes, world->settings.fallback,
                            world->device == ONEHOP_DEVICE_CPU ? NULL : &world->machine))
        OH_TRY(connect_nccl(comm));

    if (!routes->has_kernels && world->rank == 0)
        oh_log(declines ? OH_LOG_INFO : OH_LOG_WARN, 0, "every call %s: %s",
               declines ? "is declined" : "goes to NCCL", routes->obstacle);
    oh_routes_explain(routes);
    return ONEHOP_OK;
}

onehop_status oh_comm_connect(onehop_comm *comm, const oh_transport *transport)
{
    oh_world *world = &comm->world;
    onehop_status status = transport->create(world, &comm->state);

    world->routes.has_kernels = !status;
    if (!status) {
        comm->transport = transport;
    } else {
        if (world->machine.link != OH_LINK_NONE ||
            world->settings.fallback == ONEHOP_FALLBACK_NEVER)
            return status;
        world->routes.limits = oh_fit_limits(&world->machine);
        snprintf(world->routes.obstacle, sizeof world->routes.obstacle, "%s", onehop_last_error());
    }
    return connect_fallback(comm);
}
