/* hwloc says only "invalid argument" of a bad file, and prints the cause if asked to. */
#include "tools/probe/xml.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"

#define MOST_MIB 64
#define MOST_BYTES (MOST_MIB << 20)

static onehop_status read_all(const char *path, char *text, size_t *bytes)
{
    FILE *file = strcmp(path, "-") ? fopen(path, "re") : stdin;

    if (!file)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "it cannot be opened: %m");
    *bytes = fread(text, 1, MOST_BYTES + 1, file);
    onehop_status status =
        ferror(file) ? oh_fail(ONEHOP_ERR_ARGUMENT, "it cannot be read: %m") : ONEHOP_OK;
    fclose(file);
    if (*bytes > MOST_BYTES)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "it is larger than %d MiB", MOST_MIB);
    return status;
}

/* Gives whether it loaded, and the first line that hwloc printed. */
static bool load(hwloc_topology_t topology, const char *text, size_t bytes, char *complaint,
                 size_t size)
{
    int errors = dup(STDERR_FILENO);
    int caught = memfd_create("hwloc", MFD_CLOEXEC);

    setenv("HWLOC_XML_VERBOSE", "1", 1);
    dup2(caught, STDERR_FILENO);
    bool loaded = !hwloc_topology_set_xmlbuffer(topology, text, (int)bytes + 1) &&
                  !hwloc_topology_load(topology);
    dup2(errors, STDERR_FILENO);
    if (pread(caught, complaint, size - 1, 0) > 0)
        complaint[strcspn(complaint, "\n")] = '\0';
    close(errors);
    close(caught);
    return loaded;
}

/* The mistakes that people make come before hwloc's own words. */
static const char *cause_of_failure(const char *text, size_t bytes)
{
    if (!bytes || (strlen(text) == bytes && !oh_trim(text).length))
        return "it is empty";
    if (strstr(text, "<system version"))
        return "it is NCCL's topology dump, not hwloc's; make one with `lstopo --whole-io "
               "FILE.xml`";
    if (strlen(text) < bytes)
        return "it is compressed, or is not text in UTF-8";
    if (!strstr(text, "<topology") && !strstr(text, "<root"))
        return "it is not hwloc's XML; make that with `lstopo --whole-io FILE.xml`";
    if (!strstr(text, "</topology>") && !strstr(text, "</root>"))
        return "it is cut short: </topology> is missing";
    if (HWLOC_API_VERSION < 0x30000 && strstr(text, "<topology version=\"3"))
        return "it is in hwloc 3's format; export it with `lstopo --export-xml-flags v2`";
    return "hwloc refuses it";
}

onehop_status probe_load_xml(const char *path, hwloc_topology_t topology)
{
    char complaint[256] = "";
    char *text = calloc(1, MOST_BYTES + 2);
    size_t bytes = 0;

    if (!text)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    onehop_status status = read_all(path, text, &bytes);
    if (!status && !load(topology, text, bytes, complaint, sizeof complaint))
        status = oh_fail(ONEHOP_ERR_ARGUMENT, *complaint ? "%s (%s)" : "%s",
                         cause_of_failure(text, bytes), complaint);
    free(text);
    return status;
}
