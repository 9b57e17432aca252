/* Where a program's report came from, spelled alike by all the programs. */
#ifndef OH_TOOLS_ORIGIN_H
#define OH_TOOLS_ORIGIN_H

#include <jansson.h>

#include "base/text.h"
#include "topo/machine.h"

#define OH_HOST_BYTES 65

void oh_host_name(char name[OH_HOST_BYTES]);

/* Whether a GPU's name says that it is a simulator's, whose times mean nothing. */
bool oh_is_simulated(const char *model);

/* "13.0" and "2.28.9", from the numbers that cuDriverGetVersion and ncclGetVersion give. */
oh_words oh_cuda_version_words(int version);
oh_words oh_nccl_version_words(int version);

/* {"onehop": "0.2.0", "linux": "6.8.0", "cuda_driver": "13.0", "nccl": "2.28.9"}. A version of 0
 * becomes null. */
json_t *oh_versions_json(int cuda_driver, int nccl);

/* A string from outside. Bytes that are not UTF-8, which JSON requires, are left out. */
json_t *oh_text_json(const char *text);

#endif
