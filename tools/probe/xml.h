#ifndef PROBE_XML_H
#define PROBE_XML_H

#include <hwloc.h>

#include "base/error.h"

/* Loads hwloc's XML from the file, or from the standard input for "-". A failure's message has the
 * cause, but not the file's name. */
onehop_status probe_load_xml(const char *path, hwloc_topology_t topology);

#endif
