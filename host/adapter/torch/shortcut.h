/* Reads and runs the common case of a call: ordinary contiguous tensors. Python would take longer
 * to look at them than the call takes. Only oh_shortcut_set_up sets an exception. */
#ifndef OH_ADAPTER_TORCH_SHORTCUT_H
#define OH_ADAPTER_TORCH_SHORTCUT_H

#include <Python.h>

#include "adapter/torch/handle.h"
#include "adapter/torch/shim.h"

/* The methods of a process group that have a common case, in the order of recorder.py's METHODS. */
typedef enum {
    OH_ALLREDUCE,
    OH_BROADCAST,
    OH_ALL_GATHER_SINGLE,
    OH_ALL_GATHER_SINGLE_COALESCED,
    OH_REDUCE_SCATTER_SINGLE,
    OH_REDUCE_SCATTER_SINGLE_COALESCED,
    OH_ALL_TO_ALL_SINGLE,
    OH_ALLGATHER,
    OH_GATHER,
    OH_COMMON_METHODS
} oh_method;

typedef struct {
    int dimensions;
    int64_t sizes[5];
} oh_shape;

/* Where a tensor's elements are. It holds the tensor. */
typedef struct {
    PyObject *object;
    oh_tensor tensor; /* NULL in an output that is the input */
    char *start;
    size_t count;
    oh_shape shape;
} oh_buffer;

typedef struct {
    onehop_collective collective; /* one of the five with even parts */
    int op_or_root;
    void *send, *recv;
    size_t count;
    onehop_dtype dtype;
} oh_plain_call;

/* A call with its tensors. */
typedef struct {
    oh_plain_call plain;
    oh_buffer input;
    onehop_dtype dtype; /* the tensors' own */
    size_t element_bytes;
    void *snapshot; /* NULL, or a copy of the input */
    size_t *splits; /* NULL, or an all-to-all's bytes by rank: sent, and then received */
    bool is_asynchronous;
    bool is_listed; /* each rank's part has an output, or none has */
    int outputs;
    oh_buffer output[ONEHOP_MAX_RANKS];
} oh_tensor_call;

/* A copy of a call needs no more. */
static inline size_t oh_tensor_call_bytes(const oh_tensor_call *call)
{
    return offsetof(oh_tensor_call, output) + call->outputs * sizeof *call->output;
}

/* `given` holds the arguments of set_up_shortcut. False if they are wrong. */
bool oh_shortcut_set_up(PyObject *given);

/* The onehop_dtype of a torch.dtype, or -1. */
int oh_shortcut_find_dtype(PyObject *dtype);
/* Whether a tool needs calls to pass through PyTorch's dispatcher. */
bool oh_shortcut_is_watched(void);

/* `arguments` are those of a process group's method: tensors and lists, and then its options.
 * `ready` has the handles by device, with -1 for the CPU. */

/* Whether the dispatcher would only pass the arguments on, to a device that is ready. */
bool oh_shortcut_are_ordinary(PyObject *ready, PyObject *arguments);

/* These fill in a call, which must then be released. They fail unless a handle takes the tensors
 * as they are. */
oh_handle *oh_shortcut_read_arguments(PyObject *ready, oh_method method, PyObject *arguments,
                                      oh_tensor_call *call);
bool oh_shortcut_read_tensors(oh_handle *handle, onehop_collective collective, int op_or_root,
                              PyObject *output, PyObject *input, oh_tensor_call *call);
/* Copies the input, which the program may then reuse. False if there is no memory. */
bool oh_shortcut_take_snapshot(oh_tensor_call *call);
/* For a call that has waited: a program may have given a tensor other memory. False if that memory
 * does not suit the call. */
bool oh_shortcut_read_again(oh_tensor_call *call);
void oh_shortcut_release(oh_tensor_call *call);

/* These do not need the interpreter's lock. */
onehop_status oh_plain_call_run(oh_handle *handle, const oh_plain_call *call);
onehop_status oh_tensor_call_run(oh_handle *handle, const oh_tensor_call *call);

#endif
