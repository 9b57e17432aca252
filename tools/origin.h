/* Where a program's JSON came from, spelled alike by all the programs. */
#ifndef OH_TOOLS_ORIGIN_H
#define OH_TOOLS_ORIGIN_H

#include <jansson.h>

#define OH_HOST_BYTES 65
#define OH_UUID_TEXT_BYTES 41

void oh_host_name(char name[OH_HOST_BYTES]);

/* As nvidia-smi prints it: "GPU-51d00003-...". */
void oh_uuid_text(const void *sixteen_bytes, char text[OH_UUID_TEXT_BYTES]);

/* {"onehop": "0.1.0", "linux": "6.8.0", "cuda_driver": "13.0", "nccl": "2.28.9"}, from the numbers
 * that cuDriverGetVersion and ncclGetVersion give. A version of 0 becomes null. */
json_t *oh_versions_json(int cuda_driver, int nccl);

/* A string from outside. If it is not UTF-8, which JSON requires, its high bytes become '?'. */
json_t *oh_text_json(const char *text);

#endif
