#include "topo/machine.h"

#include <stdio.h>

const char *oh_link_name(oh_link_kind link)
{
    static const char *const names[] = {"same-gpu", "nvswitch", "fabric", "nvlink",
                                        "unknown",  "pcie",     "host",   "none"};
    return names[link];
}

const char *oh_sharing_name(onehop_sharing mode)
{
    static const char *const names[] = {"cpu", "fabric", "vmm", "ipc", "host", "none"};
    return names[mode];
}

void oh_uuid_text(const void *sixteen_bytes, char text[OH_UUID_TEXT_BYTES])
{
    const unsigned char *bytes = sixteen_bytes;
    int length = snprintf(text, OH_UUID_TEXT_BYTES, "GPU");

    for (int i = 0; i < 16; i++) {
        bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        length += snprintf(text + length, OH_UUID_TEXT_BYTES - length, "%s%02x", dash ? "-" : "",
                           bytes[i]);
    }
}
