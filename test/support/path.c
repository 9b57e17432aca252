/* The harness's only look behind the public header, which does not name RMSNorm's path or the
 * means. */
#include "core/comm.h"
#include "test/support/call.h"

const char *call_path(const rank *self, const call *one)
{
    static const oh_collective collectives[] = {OH_ALL_REDUCE, OH_ALL_GATHER, OH_REDUCE_SCATTER,
                                                OH_ALL_REDUCE};
    static _Thread_local char text[OH_PATH_BYTES];
    bool has_op = one->kind == ALL_REDUCE || one->kind == REDUCE_SCATTER;
    const oh_shape shape = {one->count, collectives[one->kind], one->dtype,
                            has_op ? one->op : ONEHOP_SUM,
                            .hidden_size = one->kind == RMSNORM ? one->norm.hidden_size : 0};
    onehop_path path = oh_route(&self->comm->world.routes, &shape);

    if (path > ONEHOP_PATH_TWO_SHOT)
        return oh_path_name(path);
    self->comm->transport->path(self->comm->state, &shape, text);
    return text;
}
