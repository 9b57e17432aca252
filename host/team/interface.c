#include "team/interface.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>

#include "base/descriptors.h"
#include "base/error.h"
#include "base/text.h"

/* The kernel's IFF_LOWER_UP, which libc does not name. IFF_RUNNING trails it by up to a second. */
#define HAS_CARRIER (1 << 16)

bool oh_interface_matches(const char *filter, const char *name)
{
    bool exclude = *filter == '^';
    bool whole = filter[exclude] == '=';
    oh_span list = oh_trim(filter + exclude + whole);
    oh_span item;

    while (oh_next_item(&list, &item))
        if (!strncmp(name, item.start, item.length) && !(whole && name[item.length]))
            return !exclude;
    return exclude;
}

/* A link-local address means nothing on another host without that host's own interface number. */
static bool is_usable(const struct ifaddrs *interface, int family)
{
    if (!interface->ifa_addr || interface->ifa_addr->sa_family != family ||
        !(interface->ifa_flags & (IFF_RUNNING | HAS_CARRIER)))
        return false;
    oh_endpoint endpoint = oh_endpoint_from(interface->ifa_addr);
    return family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&endpoint.v6.sin6_addr);
}

static bool find(const struct ifaddrs *all, const char *filter, oh_endpoint *endpoint)
{
    static const int families[] = {AF_INET, AF_INET6};

    for (int i = 0; i < 2; i++) {
        for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
            if (is_usable(one, families[i]) && oh_interface_matches(filter, one->ifa_name)) {
                *endpoint = oh_endpoint_from(one->ifa_addr);
                return true;
            }
        }
    }
    return false;
}

onehop_status oh_interface_choose(const char *filter, oh_endpoint *endpoint)
{
    static const char *const preferences[] = {"ib", "^lo,docker,virbr,veth,br-,cni", "lo", NULL};
    struct ifaddrs *all = NULL;
    bool found = false;

    /* A sandbox may hide the interfaces, which is as if there were none. */
    if (getifaddrs(&all)) {
        if (oh_is_shortage(errno))
            return oh_fail_system("list the network interfaces");
        all = NULL;
    }
    *endpoint = (oh_endpoint){0};
    if (*filter)
        found = find(all, filter, endpoint);
    for (int i = 0; !*filter && !found && preferences[i]; i++)
        found = find(all, preferences[i], endpoint);
    freeifaddrs(all);
    if (*filter && !found)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "NCCL_SOCKET_IFNAME is \"%s\", which matches no interface that is up and "
                       "has an address",
                       filter);
    return ONEHOP_OK;
}
