#include "tools/probe/words.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void probe_append(char *text, size_t size, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text + used, size - used, format, arguments);
    va_end(arguments);
    for (char *at = text + used; *at; at++)
        if (iscntrl((unsigned char)*at))
            *at = '?';
}

probe_word probe_address(oh_pci pci)
{
    probe_word address;

    PUT(address.text, "%04x:%02x:%02x.0", (unsigned)(pci >> 16), (unsigned)(pci >> 8 & 0xff),
        (unsigned)(pci & 0xff));
    return address;
}
