/* CUmemGenericAllocationHandle: a reference to memory or to a multicast object. */
#ifndef SIM_HANDLE_H
#define SIM_HANDLE_H

#include "memory.h"

CUmemGenericAllocationHandle handle_create(struct memory *memory); /* takes the reference */
struct memory *handle_memory(CUmemGenericAllocationHandle handle); /* NULL unless alive */

/* Whether this machine can make memory that is shared by these types of handle. */
CUresult handle_check_types(unsigned long long types);

#endif
