/* Which network interface other hosts reach this one by. */
#ifndef OH_TEAM_INTERFACE_H
#define OH_TEAM_INTERFACE_H

#include "team/endpoint.h"

/* NCCL_SOCKET_IFNAME's syntax: a list of prefixes, after "^" to exclude them and "=" to take them
 * as whole names. */
bool oh_interface_matches(const char *filter, const char *name);

/* The address, with port 0, of an interface that is up and passes the filter; IPv4 is preferred.
 * With an empty filter it is the likeliest interface, or AF_UNSPEC if none at all is up. */
onehop_status oh_interface_choose(const char *filter, oh_endpoint *endpoint);

#endif
