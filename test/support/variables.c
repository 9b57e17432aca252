#include "test/support/variables.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void forget_variables(void)
{
    for (char **entry = environ; *entry;) {
        char name[256];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (fnmatch("@(ONEHOP|NCCL|CUDASIM|CUDA_VISIBLE)_*", name, FNM_EXTMATCH) || unsetenv(name))
            entry++;
        else
            entry = environ;
    }
}

void apply_variables(const char *list)
{
    char *rest = strdupa(list ?: "");

    for (char *value; (value = strsep(&rest, " ")) && *value;) {
        const char *name = strsep(&value, "=");
        setenv(name, value, 1);
    }
}
