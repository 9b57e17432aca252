/* A test's environment. */
#ifndef TEST_SUPPORT_VARIABLES_H
#define TEST_SUPPORT_VARIABLES_H

/* Unsets all that onehop, NCCL and the simulator read. */
void forget_variables(void);

/* "NAME=value NAME=value", or NULL. */
void apply_variables(const char *list);

#endif
