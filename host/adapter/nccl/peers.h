/* Which ranks of an NCCL communicator have the drop-in. A hidden NCCL call cannot tell: it would
 * pair with the first real call of a rank that lacks it. So before NCCL's creation, each rank
 * listens on a name derived from the communicator's key; once that has returned, a name with no
 * listener is a rank that will not come. The names are abstract Unix sockets, which leave no file.
 */
#ifndef OH_ADAPTER_NCCL_PEERS_H
#define OH_ADAPTER_NCCL_PEERS_H

#include "adapter/nccl/real.h"
#include "base/digest.h"

#define OH_ANY_RANK (-1) /* for a rank that does not know its number yet */

typedef struct {
    oh_digest host; /* this user and host */
    int socket;     /* or -1 */
    bool by_rank;
} oh_presence;

typedef struct {
    int present;
    int first_absent;    /* or -1 */
    bool shares_process; /* two of them do */
} oh_peers;

void oh_presence_open(oh_presence *presence, const char *host_id);
onehop_status oh_presence_announce(oh_presence *presence, const oh_digest *key, int rank);
void oh_presence_withdraw(oh_presence *presence);

/* Looks for this user's listeners on the key's first `size` names. All ranks find all, or none
 * does, if none withdraws before it has looked, or after finding all but before they have joined.
 */
onehop_status oh_peers_find(const oh_presence *presence, const oh_digest *key, int size,
                            oh_peers *peers);

/* Who tells of a cause, above 0: the host's first rank to ask, for as long as its process lives. */
bool oh_peers_elect(const oh_presence *presence, const oh_digest *key, int cause);

#endif
