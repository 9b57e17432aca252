/* One thread's calls for many ranks, held until the outermost onehop_group_end. */
#ifndef OH_API_GROUP_H
#define OH_API_GROUP_H

#include "api/comm.h"

extern _Thread_local int oh_group_depth;

/* Holds a checked call, or a barrier if `call` is NULL. */
onehop_status oh_group_hold(onehop_comm *comm, const oh_call *call, onehop_path path);

/* Whether this thread's open group holds anything of `comm`. */
bool oh_group_holds(const onehop_comm *comm);

#endif
