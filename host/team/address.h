/* From an address, in any of its forms, to the place where the ranks meet. */
#ifndef OH_TEAM_ADDRESS_H
#define OH_TEAM_ADDRESS_H

#include "team/endpoint.h"
#include "team/team.h"

#define OH_ADDRESS_ENDPOINTS 8

typedef struct {
    oh_endpoint
        endpoints[OH_ADDRESS_ENDPOINTS]; /* one Unix name, or what a host name resolves to */
    int count;
    bool tcp;
    bool is_host_name;                     /* other hosts may resolve it differently */
    oh_digest key;                         /* what the ranks prove that they know */
    char label[ONEHOP_ADDRESS_BYTES + 32]; /* for messages; free of secrets */
    const char *cure; /* for ranks that never meet, to end a message with; may be empty */
} oh_address;

onehop_status oh_address_find(const oh_join *join, oh_address *address);

#endif
