/* Reads the common case of a call: ordinary contiguous tensors. Python would take longer to look at
 * them than the call takes. Nothing here sets an exception but oh_shortcut_set_up. */
#ifndef OH_ADAPTER_TORCH_SHORTCUT_H
#define OH_ADAPTER_TORCH_SHORTCUT_H

#include <Python.h>

#include "adapter/torch/handle.h"

typedef struct {
    onehop_collective collective; /* one of the five with even parts */
    int op_or_root;
    void *send, *recv;
    size_t count;
    onehop_dtype dtype;
} oh_plain_call;

/* `given` holds the arguments of set_up_shortcut. False if they are wrong. */
bool oh_shortcut_set_up(PyObject *given);

/* Fills in the rest of a call that has its collective and op_or_root. False unless the handle takes
 * it with the tensors as they are. */
bool oh_shortcut_read_tensors(oh_handle *handle, PyObject *output, PyObject *input,
                              oh_plain_call *call);

/* `arguments` are those of a process group's method: tensors and lists, and then its options. Gives
 * the handle in `ready` for their device, if PyTorch's dispatcher would only pass them on and no
 * tool is watching it. Otherwise NULL. */
oh_handle *oh_shortcut_find(PyObject *ready, PyObject *arguments);
/* Fills in the rest of a call that has its collective, from those arguments. False unless it is
 * synchronous and can run now. */
bool oh_shortcut_read_arguments(oh_handle *handle, PyObject *arguments, oh_plain_call *call);

#endif
