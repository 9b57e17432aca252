/* What the programs print for --version. */
#ifndef OH_TOOLS_VERSION_H
#define OH_TOOLS_VERSION_H

#include "onehop.h"

#define OH_QUOTE(number) #number
#define OH_DOTTED(major, minor, patch) OH_QUOTE(major) "." OH_QUOTE(minor) "." OH_QUOTE(patch)
#define OH_VERSION_TEXT OH_DOTTED(ONEHOP_VERSION_MAJOR, ONEHOP_VERSION_MINOR, ONEHOP_VERSION_PATCH)

#endif
