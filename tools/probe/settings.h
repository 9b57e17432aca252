/* --settings */
#ifndef PROBE_SETTINGS_H
#define PROBE_SETTINGS_H

#include <stdbool.h>

/* Prints every setting with its value, and gives the exit status. */
int probe_list_settings(bool as_json);

#endif
