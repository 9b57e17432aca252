/* An address in any of its forms, resolved to the sockets at which the ranks meet. */
#ifndef OH_TEAM_ADDRESS_H
#define OH_TEAM_ADDRESS_H

#include "team/endpoint.h"
#include "team/protocol.h"

#define OH_ADDRESS_ENDPOINTS 8

typedef struct {
    oh_endpoint local;                           /* for ranks on the root's host */
    oh_endpoint endpoints[OH_ADDRESS_ENDPOINTS]; /* TCP: what the host's name resolves to */
    int count;
    bool tcp;
    oh_job job;        /* which job this rank belongs to, if the address may be another's too */
    bool is_host_name; /* other hosts may resolve it differently */
    oh_digest key;     /* what the ranks prove that they know */
    char label[ONEHOP_ADDRESS_BYTES + 32]; /* for messages; free of secrets */
    const char *cure; /* for ranks that never meet, to end a message with; may be empty */
} oh_address;

onehop_status oh_address_find(const oh_join *join, oh_address *address);

#endif
