/* hwloc says only "invalid argument" of a bad file, and prints the cause if asked to. */
#include "tools/probe/xml.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "tools/probe/words.h"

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

/* Without its libxml plugin, hwloc takes neither a byte order mark nor carriage returns. */
static size_t undo_windows(char *text, size_t bytes)
{
    size_t kept = 0;

    if (strlen(text) < bytes)
        return bytes;
    for (size_t at = strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3; at < bytes; at++)
        if (text[at] != '\r' || text[at + 1] != '\n')
            text[kept++] = (char)(text[at] == '\r' ? '\n' : text[at]);
    text[kept] = '\0';
    return kept;
}

/* Gives whether it loaded, and what hwloc had against it. */
static bool load(hwloc_topology_t topology, const char *text, size_t bytes, char *complaint,
                 size_t size)
{
    char printed[1024] = "";
    int errors = dup(STDERR_FILENO);
    int caught = memfd_create("hwloc", MFD_CLOEXEC);

    setenv("HWLOC_XML_VERBOSE", "1", 1);
    dup2(caught, STDERR_FILENO);
    bool loaded = !hwloc_topology_set_xmlbuffer(topology, text, (int)bytes + 1) &&
                  !hwloc_topology_load(topology);
    dup2(errors, STDERR_FILENO);
    (void)!pread(caught, printed, sizeof printed - 1, 0);
    for (char *line, *rest = printed; (line = strsep(&rest, "\n"));)
        if (*line && !strstr(line, "DTD"))
            probe_append(complaint, size, " %s", line);
    close(errors);
    close(caught);
    return loaded;
}

/* One of the mistakes that people make, or NULL. */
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
    return NULL;
}

onehop_status probe_load_xml(const char *path, hwloc_topology_t topology)
{
    char complaint[320] = "hwloc refuses it:";
    char *text = calloc(1, MOST_BYTES + 2);
    size_t bytes = 0;

    if (!text)
        return oh_fail(ONEHOP_ERR_SYSTEM, "no memory is left");
    onehop_status status = read_all(path, text, &bytes);
    if (!status)
        bytes = undo_windows(text, bytes);
    if (!status && !load(topology, text, bytes, complaint, sizeof complaint))
        status = oh_fail(ONEHOP_ERR_ARGUMENT, "%s", cause_of_failure(text, bytes) ?: complaint);
    free(text);
    return status;
}
