/* Meeting across hosts, where ONEHOP_MULTI_HOST promises that every rank makes this call. */
#ifndef OH_ADAPTER_NCCL_HOSTS_H
#define OH_ADAPTER_NCCL_HOSTS_H

#include "adapter/nccl/member.h"

/* Gives every rank an address made by rank 0, in one all-gather on the application's communicator.
 * If any rank's `status` is an error, with its last error, all ranks fail. */
onehop_status oh_hosts_share_address(oh_member *member, int size, onehop_status status,
                                     char address[ONEHOP_ADDRESS_BYTES]);

#endif
