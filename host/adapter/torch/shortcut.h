/* dist.all_reduce's common case. Python would take as long to look at it as the call takes. */
#ifndef OH_ADAPTER_TORCH_SHORTCUT_H
#define OH_ADAPTER_TORCH_SHORTCUT_H

#include <Python.h>

#include "adapter/torch/handle.h"

typedef struct {
    void *data;
    size_t count;
    onehop_dtype dtype;
    onehop_op op;
} oh_plain_call;

/* `given` holds the arguments of set_up_shortcut. False, with an exception, if they are wrong. */
bool oh_shortcut_set_up(PyObject *given);

/* If this is a synchronous call on one ordinary contiguous tensor, no tool of PyTorch's is
 * watching, and a handle in `ready` can run it now, gives that handle and fills in the call.
 * Otherwise NULL, and no exception. */
oh_handle *oh_shortcut_read(PyObject *ready, PyObject *tensors, PyObject *options,
                            oh_plain_call *plain);

#endif
