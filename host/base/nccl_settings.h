/* NCCL's settings, from wherever NCCL would take them: its environment plug-in, or else the
 * environment, then NCCL_CONF_FILE or ~/.nccl.conf, then /etc/nccl.conf. */
#ifndef OH_BASE_NCCL_SETTINGS_H
#define OH_BASE_NCCL_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char text[1024];
} oh_nccl_value;

/* Gives NULL for one that is unset or blank, and otherwise the text in *value. */
const char *oh_nccl_setting(const char *name, oh_nccl_value *value);

/* As NCCL reads a number: any text is valid, and one that starts with no digit is 0. */
int64_t oh_nccl_number(const char *name, int64_t unset);

/* Whether the program has fixed NCCL's arithmetic, and so relies on the same bits at every size. */
bool oh_nccl_is_pinned(void);

#endif
