#include "team/ancestry.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/settings.h"

static FILE *open_proc(pid_t pid, const char *file)
{
    char path[64];

    snprintf(path, sizeof path, "/proc/%d/%s", pid, file);
    return fopen(path, "re");
}

pid_t oh_parent_of(pid_t pid)
{
    FILE *file = open_proc(pid, "stat");
    char line[256] = "";

    if (!file)
        return 0;
    size_t length = fread(line, 1, sizeof line - 1, file);
    fclose(file);
    /* "pid (name) S parent", where the name may hold anything. */
    const char *name_end = memrchr(line, ')', length);
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

static bool is_ours(const char *variable, const char *name)
{
    size_t length = strlen(name);

    if (strncmp(variable, name, length) || variable[length] != '=')
        return false;
    const char *value = oh_environment(name);
    return value && !strcmp(variable + length + 1, value);
}

static bool shares_values(pid_t pid, const char *const *names)
{
    FILE *file = open_proc(pid, "environ");
    char *variable = NULL;
    size_t capacity = 0;
    int unmatched = 0;

    if (!file)
        return false;
    for (int i = 0; names[i]; i++)
        unmatched += oh_environment(names[i]) != NULL;
    while (unmatched > 0 && getdelim(&variable, &capacity, '\0', file) > 0)
        for (int i = 0; names[i]; i++)
            unmatched -= is_ours(variable, names[i]);
    free(variable);
    fclose(file);
    return unmatched <= 0;
}

oh_ancestor oh_find_origin(const char *const *names)
{
    oh_ancestor ancestor = {1, getppid()};

    while (ancestor.pid > 0 && shares_values(ancestor.pid, names))
        ancestor = (oh_ancestor){ancestor.generations + 1, oh_parent_of(ancestor.pid)};
    return ancestor;
}
