/* The kernels of torch.ops.onehop.*, whose schemas are in onehop/operators.py. */
#ifndef OH_ADAPTER_TORCH_OPERATORS_H
#define OH_ADAPTER_TORCH_OPERATORS_H

#include "onehop.h"

onehop_status oh_operators_register(void);

/* Makes this thread's kernel throw `message`, when the general form that it called returns. */
void oh_operators_fail(const char *message);

#endif
