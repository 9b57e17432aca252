/* Which ranks of an NCCL communicator have the drop-in. A hidden NCCL call cannot tell: it would
 * pair with the first real call of a rank that lacks it. So each rank takes a seat, a local name
 * derived from the communicator's key, before NCCL's own creation; once that has returned, an empty
 * seat is a rank that will not come. The names are abstract sockets, which leave no file. */
#ifndef OH_ADAPTER_NCCL_ROLL_H
#define OH_ADAPTER_NCCL_ROLL_H

#include "base/digest.h"

#define OH_ANY_SEAT (-1) /* for a rank that does not know its number yet */

typedef struct {
    oh_digest room; /* the key, for this user and host */
    int seat;       /* a descriptor, or -1 */
    bool by_rank;
} oh_roll;

void oh_roll_open(oh_roll *roll, const oh_digest *key, const char *host_id);
onehop_status oh_roll_sit(oh_roll *roll, int rank);

/* ONEHOP_ERR_UNSUPPORTED, with what is missing, unless this user's processes fill `size` seats.
 * Every rank gets the same answer if none leaves before its own, or before all have had a yes. */
onehop_status oh_roll_call(const oh_roll *roll, int size);

/* Who tells of an error: the first rank of the host to ask, for as long as its process lives. */
bool oh_roll_elect(const oh_roll *roll, onehop_status cause);

void oh_roll_leave(oh_roll *roll);

#endif
