/* dist.all_reduce's common case. Python would take as long to look at it as the call takes. */
#ifndef OH_ADAPTER_TORCH_SHORTCUT_H
#define OH_ADAPTER_TORCH_SHORTCUT_H

#include <Python.h>

#include "adapter/torch/handle.h"

/* `given` holds the arguments of set_up_shortcut. False, with an exception, if they are wrong. */
bool oh_shortcut_set_up(PyObject *given);

/* If this is a synchronous call on one contiguous tensor, and a handle in `ready` can run it now,
 * gives that handle and fills the request. Otherwise NULL, and no exception. */
oh_handle *oh_shortcut_read(PyObject *ready, PyObject *tensors, PyObject *options,
                            oh_request *request);

#endif
