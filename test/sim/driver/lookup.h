/* The names of entry points and of errors. Names are looked up in any letter case. */
#ifndef SIM_LOOKUP_H
#define SIM_LOOKUP_H

#include <cuda.h>
#include <stdbool.h>

const char *entry_point_name(const char *name); /* as cuda.h spells it, or NULL */
const char *error_name(CUresult code);
bool error_by_name(const char *name, CUresult *code);

#endif
