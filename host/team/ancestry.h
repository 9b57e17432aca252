/* Which process gave this one its variables. */
#ifndef OH_TEAM_ANCESTRY_H
#define OH_TEAM_ANCESTRY_H

#include <sys/types.h>

typedef struct {
    int generations; /* 1 for the parent */
    pid_t pid;
} oh_ancestor;

/* The nearest ancestor that was not itself started with our values of these variables (NULL ends
 * the list), or whose environment cannot be read. */
oh_ancestor oh_find_origin(const char *const *names);

/* 0 if it cannot be told. */
pid_t oh_parent_of(pid_t pid);

#endif
