#include "topo/machine.h"

const char *oh_link_name(oh_link_kind link)
{
    static const char *const names[] = {"same-gpu", "nvswitch", "fabric", "nvlink",
                                        "unknown",  "pcie",     "host",   "none"};
    return names[link];
}
