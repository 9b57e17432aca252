#include "tools/origin.h"

#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "tools/version.h"

void oh_host_name(char name[OH_HOST_BYTES])
{
    struct utsname system = {0};

    uname(&system);
    snprintf(name, OH_HOST_BYTES, "%s", system.nodename);
}

void oh_uuid_text(const void *sixteen_bytes, char text[OH_UUID_TEXT_BYTES])
{
    const unsigned char *bytes = sixteen_bytes;

    text = stpcpy(text, "GPU");
    for (int i = 0; i < 16; i++)
        text +=
            sprintf(text, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", bytes[i]);
}

json_t *oh_versions_json(int cuda_driver, int nccl)
{
    struct utsname system = {0};

    uname(&system);
    return json_pack(
        "{ss so so? so?}", "onehop", OH_VERSION_TEXT, "linux", oh_text_json(system.release),
        "cuda_driver",
        cuda_driver ? json_sprintf("%d.%d", cuda_driver / 1000, cuda_driver % 1000 / 10) : NULL,
        "nccl", nccl ? json_sprintf("%d.%d.%d", nccl / 10000, nccl / 100 % 100, nccl % 100) : NULL);
}

json_t *oh_text_json(const char *text)
{
    json_t *string = json_string(text);

    if (string)
        return string;
    char *copy = strdupa(text);
    for (char *at = copy; *at; at++)
        if (*at & 0x80)
            *at = '?';
    return json_string(copy);
}
