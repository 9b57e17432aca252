/* The tuning file's text, apart from the file. */
#ifndef OH_PLAN_TUNING_TEXT_H
#define OH_PLAN_TUNING_TEXT_H

#include <stdio.h>

#include "plan/tuning.h"

#define OH_TUNING_MAGIC "onehop-tuning"
#define OH_TUNING_VERSION 1

/* Takes any bytes. A failure is ONEHOP_ERR_ARGUMENT, with the line and the cause. */
onehop_status oh_tuning_parse(const char *text, size_t bytes, oh_tuning *tuning);

void oh_tuning_print(FILE *file, const oh_tuning_entry *entry);

#endif
