#include "adapter/torch/shortcut.h"

#include "adapter/torch/all_to_all.h"

#define MOST_WASTED_BYTES (1 << 20) /* as in backend.py */

#define NAMES(X) X(is_cpu) X(is_cuda) X(get_device) X(requires_grad) X(layout)
#define MEMBER(name) PyObject *name;

static struct {
    NAMES(MEMBER)
} names;
static PyObject *tensor_class, *strided, *dtypes, *ops, *tools;
static size_t element_bytes[OH_TORCH_DTYPES];
static uint16_t watching_keys[4];

typedef enum {
    ALLREDUCE_OPTIONS,
    BROADCAST_OPTIONS,
    ALLGATHER_OPTIONS,
    REDUCE_SCATTER_OPTIONS,
    ALL_TO_ALL_OPTIONS,
    GATHER_OPTIONS,
    OPTIONS_CLASSES
} options_class;

/* As onehop/options.py has found them. */
static struct options_layout {
    PyObject *type;
    int timeout, is_asynchronous, op, root;
} layouts[OPTIONS_CLASSES];

bool oh_shortcut_set_up(PyObject *given)
{
    uint16_t *keys = watching_keys;
    PyObject *found;

    if (!PyArg_ParseTuple(given, "OOOO!OO!(HHHH)", &tensor_class, &strided, &found, &PyDict_Type,
                          &dtypes, &ops, &PyTuple_Type, &tools, keys, keys + 1, keys + 2, keys + 3))
        return false;
    Py_IncRef(given);
    for (int i = 0; i < OPTIONS_CLASSES; i++) {
        struct options_layout *layout = &layouts[i];
        PyObject *row = PyTuple_GetItem(found, i);
        if (!row || !PyArg_ParseTuple(row, "Oiiii", &layout->type, &layout->timeout,
                                      &layout->is_asynchronous, &layout->op, &layout->root))
            return false;
    }
    for (int dtype = 0; dtype < OH_TORCH_DTYPES; dtype++)
        element_bytes[dtype] = oh_torch.dtype_element_size(oh_torch.dtypes[dtype]);
#define INTERN(name) names.name = PyUnicode_InternFromString(#name);
    NAMES(INTERN)
    return !PyErr_Occurred();
}

/* Each of these takes a new reference, or NULL after a failure. */

static bool is(PyObject *value, const PyObject *wanted)
{
    Py_DecRef(value);
    return value == wanted;
}

static PyObject *look_up(PyObject *table, PyObject *key)
{
    PyObject *found = key ? PyDict_GetItem(table, key) : NULL;

    Py_DecRef(key);
    return found;
}

static bool is_false(PyObject *value)
{
    const bool result = value && PyObject_Not(value) == 1;

    Py_DecRef(value);
    return result;
}

/* -1 after a failure. */
static long long number(PyObject *value)
{
    const long long result = value ? PyLong_AsLongLong(value) : -1;

    Py_DecRef(value);
    return result;
}

static PyObject *get(PyObject *object, PyObject *name)
{
    return PyObject_GetAttr(object, name);
}

static PyObject *ask(PyObject *tensor, PyObject *method)
{
    return PyObject_CallMethodObjArgs(tensor, method, NULL);
}

static bool give_up(void)
{
    PyErr_Clear();
    return false;
}

static bool is_tensor(PyObject *object)
{
    return (PyObject *)Py_TYPE(object) == tensor_class;
}

static bool is_on(const oh_handle *handle, PyObject *tensor)
{
    if (handle->device == ONEHOP_DEVICE_CPU)
        return is(get(tensor, names.is_cpu), Py_True);
    return is(get(tensor, names.is_cuda), Py_True) &&
           number(ask(tensor, names.get_device)) == handle->device;
}

/* Tensors */

/* False if it has no elements, or no memory. */
static bool locate(oh_buffer *buffer)
{
    bool is_contiguous = false;
    int64_t count = 0;

    if (oh_torch.is_contiguous(buffer->tensor, &is_contiguous) || !is_contiguous ||
        oh_torch.get_numel(buffer->tensor, &count) || !count)
        return false;
    buffer->count = count;
    return !oh_torch.get_data_ptr(buffer->tensor, (void **)&buffer->start) && buffer->start;
}

/* The shim logs an error when a question does not suit a tensor, so these come in an order. */
static bool is_readable(oh_tensor tensor)
{
    bool has_storage = false, is_neg = true;
    int32_t layout = -1;

    return !oh_torch.get_layout(tensor, &layout) && layout == oh_torch.strided &&
           !oh_torch.has_storage(tensor, &has_storage) && has_storage &&
           !oh_torch.is_neg(tensor, &is_neg) && !is_neg;
}

static bool measure(oh_buffer *buffer)
{
    oh_shape *shape = &buffer->shape;
    int64_t dimensions, *sizes;

    if (oh_torch.get_dim(buffer->tensor, &dimensions) ||
        dimensions > (int64_t)(sizeof shape->sizes / sizeof *sizes) ||
        oh_torch.get_sizes(buffer->tensor, &sizes))
        return false;
    for (shape->dimensions = 0; shape->dimensions < dimensions; shape->dimensions++)
        shape->sizes[shape->dimensions] = sizes[shape->dimensions];
    return true;
}

/* A device's number in onehop.h, or ONEHOP_DEVICE_UNSET. */
static int device_of(oh_tensor tensor)
{
    int32_t type = -1, index = ONEHOP_DEVICE_UNSET;

    oh_torch.get_device_type(tensor, &type);
    if (type == oh_torch.cuda)
        oh_torch.get_device_index(tensor, &index);
    return type == oh_torch.cpu ? ONEHOP_DEVICE_CPU : index;
}

/* Even after a failure, the buffer must be released. */
static bool read_buffer(PyObject *object, oh_buffer *read)
{
    Py_INCREF(object);
    read->object = object;
    read->tensor = NULL;
    return oh_torch.is_neg && is_tensor(object) &&
           !oh_torch.tensor_from_pyobject(object, &read->tensor) && is_readable(read->tensor) &&
           locate(read) && measure(read);
}

static void release_buffer(const oh_buffer *buffer)
{
    if (buffer->tensor)
        oh_torch.delete_tensor_object(buffer->tensor);
    Py_DECREF(buffer->object);
}

void oh_shortcut_release(oh_tensor_call *call)
{
    release_buffer(&call->input);
    for (int i = 0; i < call->outputs; i++)
        release_buffer(&call->output[i]);
    free(call->snapshot);
    free(call->splits);
}

int oh_shortcut_find_dtype(PyObject *dtype)
{
    PyObject *code = PyDict_GetItem(dtypes, dtype);

    return code ? (int)PyLong_AsLong(code) : -1;
}

static bool begin(oh_tensor_call *call, onehop_collective collective, PyObject *input)
{
    call->outputs = 0;
    call->is_listed = false;
    call->snapshot = call->splits = NULL;
    if (!read_buffer(input, &call->input) || !oh_torch_read_dtype(call->input.tensor, &call->dtype))
        return false;
    call->plain = (oh_plain_call){.collective = collective, .dtype = call->dtype};
    call->element_bytes = element_bytes[call->dtype];
    return true;
}

static bool has_dtype(oh_tensor tensor, onehop_dtype dtype)
{
    int32_t code;

    return !oh_torch.get_dtype(tensor, &code) && code == oh_torch.dtypes[dtype];
}

static bool read_output(const oh_handle *handle, PyObject *object, oh_tensor_call *call)
{
    oh_buffer *output = &call->output[call->outputs++];

    if (object != call->input.object)
        return read_buffer(object, output) && device_of(output->tensor) == handle->device &&
               has_dtype(output->tensor, call->dtype);
    *output = call->input;
    output->tensor = NULL;
    Py_INCREF(object);
    return true;
}

/* Whether the part is apart from the whole, or else at the place where the library allows it. */
static bool may_share(const oh_buffer *whole, const oh_buffer *part, size_t size, int place)
{
    const uintptr_t from = (uintptr_t)whole->start, at = (uintptr_t)part->start;

    return at >= from + whole->count * size || from >= at + part->count * size ||
           (place >= 0 && at == from + place * part->count * size);
}

/* Fills in the rest of the plain call, from one input and one output. */
static bool fit(oh_handle *handle, oh_tensor_call *call)
{
    oh_plain_call *plain = &call->plain;
    const bool scatters = plain->collective == ONEHOP_REDUCE_SCATTER;
    const bool has_parts = scatters || plain->collective == ONEHOP_ALL_GATHER;
    const bool reduces = scatters || plain->collective == ONEHOP_ALL_REDUCE;
    const bool swaps = plain->collective == ONEHOP_ALL_TO_ALL;
    const oh_buffer *whole = scatters ? &call->input : call->output;
    const oh_buffer *part = scatters ? call->output : &call->input;
    const int place = has_parts ? handle->rank : 0;

    if (whole->count != part->count * (has_parts ? handle->world_size : 1) ||
        (swaps && whole->count % handle->world_size) ||
        !may_share(whole, part, call->element_bytes, swaps ? -1 : place))
        return false;
    plain->count = swaps ? part->count / handle->world_size : part->count;
    if (!reduces)
        plain->dtype = oh_moved_as(plain->dtype);
    return oh_handle_is_common(handle, plain->collective, plain->count, plain->dtype,
                               reduces ? plain->op_or_root : ONEHOP_SUM);
}

static bool abandon(oh_tensor_call *call)
{
    oh_shortcut_release(call);
    return give_up();
}

bool oh_shortcut_read_tensors(oh_handle *handle, onehop_collective collective, int op_or_root,
                              PyObject *output, PyObject *input, oh_tensor_call *call)
{
    const bool is_read = begin(call, collective, input);

    call->plain.op_or_root = op_or_root;
    return (is_read && device_of(call->input.tensor) == handle->device &&
            read_output(handle, output, call) && fit(handle, call)) ||
           abandon(call);
}

bool oh_shortcut_take_snapshot(oh_tensor_call *call)
{
    const size_t bytes = call->input.count * call->element_bytes;

    call->snapshot = malloc(bytes);
    if (call->snapshot)
        memcpy(call->snapshot, call->input.start, bytes);
    return call->snapshot != NULL;
}

static bool follow(oh_buffer *buffer, onehop_dtype dtype)
{
    const size_t count = buffer->count;

    return device_of(buffer->tensor) == ONEHOP_DEVICE_CPU && has_dtype(buffer->tensor, dtype) &&
           locate(buffer) && buffer->count == count;
}

bool oh_shortcut_read_again(oh_tensor_call *call)
{
    bool suits = true;

    for (int i = 0; suits && i < call->outputs; i++)
        if (call->output[i].tensor)
            suits = follow(&call->output[i], call->dtype);
    if (call->snapshot && call->output->tensor)
        return suits; /* The input is the program's again. */
    suits = suits && follow(&call->input, call->dtype);
    for (int i = 0; i < call->outputs; i++)
        if (!call->output[i].tensor)
            call->output[i].start = call->input.start;
    return suits;
}

/* A process group's arguments */

bool oh_shortcut_is_watched(void)
{
    if (oh_torch.is_key_included) {
        for (size_t i = 0; i < sizeof watching_keys / sizeof *watching_keys; i++)
            if (oh_torch.is_key_included(watching_keys[i]))
                return true;
        return oh_torch.is_profiling() || oh_torch.registers_works();
    }
    for (Py_ssize_t i = PyTuple_Size(tools); i--;)
        if (!is_false(PyObject_CallNoArgs(PyTuple_GetItem(tools, i))))
            return !give_up();
    return false;
}

static oh_handle *find_handle(PyObject *ready, long long device)
{
    PyObject *found =
        look_up(ready, PyLong_FromLongLong(device == ONEHOP_DEVICE_CPU ? -1 : device));

    return found && device != ONEHOP_DEVICE_UNSET ? PyCapsule_GetPointer(found, NULL) : NULL;
}

static bool needs_no_gradient(PyObject *tensor)
{
    return !oh_torch.grad_mode_is_enabled() || is(get(tensor, names.requires_grad), Py_False);
}

/* The first tensor chooses the handle. Lists lie two deep at most. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static bool is_ordinary(PyObject *ready, PyObject *argument, int depth, oh_handle **handle)
{
    if (PyList_CheckExact(argument) && depth < 2) {
        for (Py_ssize_t i = PyList_Size(argument); i--;)
            if (!is_ordinary(ready, PyList_GetItem(argument, i), depth + 1, handle))
                return false;
        return true;
    }
    if (!is_tensor(argument))
        return PyLong_CheckExact(argument);
    if (!*handle)
        *handle = find_handle(ready, is(get(argument, names.is_cpu), Py_True)
                                         ? ONEHOP_DEVICE_CPU
                                         : number(ask(argument, names.get_device)));
    return *handle && is_on(*handle, argument) && is(get(argument, names.layout), strided) &&
           needs_no_gradient(argument);
}

bool oh_shortcut_are_ordinary(PyObject *ready, PyObject *arguments)
{
    oh_handle *handle = NULL;

    for (Py_ssize_t i = 0; i < PyTuple_Size(arguments) - 1; i++)
        if (!is_ordinary(ready, PyTuple_GetItem(arguments, i), 0, &handle))
            return give_up();
    return handle != NULL;
}

static Py_ssize_t length_of(PyObject *list)
{
    return PyList_CheckExact(list) ? PyList_Size(list) : -1;
}

static PyObject *only_item(PyObject *list)
{
    return length_of(list) == 1 ? PyList_GetItem(list, 0) : Py_None;
}

/* False if the call has a timeout of its own, or an operation or a root that Python must judge. */
static bool read_options(const oh_handle *handle, PyObject *options,
                         const struct options_layout *layout, oh_tensor_call *call)
{
    const char *fields =
        (PyObject *)Py_TYPE(options) == layout->type ? *(char **)(options + 1) : NULL;

    if (!fields || *(const int64_t *)(fields + layout->timeout) >= 0)
        return false;
    call->is_asynchronous = fields[layout->is_asynchronous];
    if (layout->op >= 0) {
        PyObject *op = look_up(ops, PyLong_FromLong(fields[layout->op]));
        call->plain.op_or_root = op ? (int)PyLong_AsLong(op) : -1;
    } else if (layout->root >= 0) {
        const uint64_t root = *(const uint64_t *)(fields + layout->root);
        call->plain.op_or_root = root < (uint64_t)handle->world_size ? (int)root : -1;
    }
    return call->plain.op_or_root >= 0;
}

/* With no splits, the ranks share the rows evenly. */
static bool read_splits(int ranks, PyObject *splits, const oh_buffer *whole, size_t size,
                        size_t *bytes)
{
    const Py_ssize_t length = length_of(splits);

    if (!whole->shape.dimensions || (length && length != ranks))
        return false;
    const size_t rows = whole->shape.sizes[0];
    size_t left = rows;
    for (int rank = 0; rank < ranks; rank++) {
        const size_t split = length ? PyLong_AsSize_t(PyList_GetItem(splits, rank)) : rows / ranks;
        if (split > left)
            return false;
        left -= split;
        bytes[rank] = split * (whole->count / rows) * size;
    }
    return !left;
}

static bool read_all_to_all(const oh_handle *handle, PyObject *arguments, oh_tensor_call *call)
{
    const size_t size = call->element_bytes;
    const int ranks = handle->world_size;

    if (handle->device != ONEHOP_DEVICE_CPU || !may_share(call->output, &call->input, size, -1))
        return false;
    call->splits = malloc(2 * ranks * sizeof *call->splits);
    return call->splits &&
           read_splits(ranks, PyTuple_GetItem(arguments, 3), &call->input, size, call->splits) &&
           read_splits(ranks, PyTuple_GetItem(arguments, 2), call->output, size,
                       call->splits + ranks);
}

static bool read_list(const oh_handle *handle, PyObject *lists, bool is_kept, oh_tensor_call *call)
{
    PyObject *parts = only_item(lists);
    const size_t count = call->input.count;

    call->is_listed = true;
    call->plain.count = count;
    call->plain.dtype = oh_moved_as(call->plain.dtype);
    if (handle->device != ONEHOP_DEVICE_CPU ||
        handle->world_size * count * call->element_bytes > MOST_WASTED_BYTES)
        return false;
    if (!is_kept)
        return length_of(lists) == 0;
    if (length_of(parts) != handle->world_size)
        return false;
    for (int rank = 0; rank < handle->world_size; rank++)
        if (!read_output(handle, PyList_GetItem(parts, rank), call) ||
            call->output[rank].count != count)
            return false;
    return true;
}

static bool read_rest(oh_handle *handle, oh_method method, PyObject *output, PyObject *arguments,
                      oh_tensor_call *call)
{
    /* A gather is an all-gather whose result only the root keeps, or on 2 ranks a broadcast. */
    if (method == OH_GATHER && handle->world_size == 2)
        call->plain.collective = ONEHOP_BROADCAST;
    if (method == OH_ALLGATHER || method == OH_GATHER)
        return read_list(handle, output,
                         method == OH_ALLGATHER || call->plain.op_or_root == handle->rank, call);
    return read_output(handle, output, call) &&
           (method == OH_ALL_TO_ALL_SINGLE ? read_all_to_all(handle, arguments, call)
                                           : fit(handle, call));
}

oh_handle *oh_shortcut_read_arguments(PyObject *ready, oh_method method, PyObject *arguments,
                                      oh_tensor_call *call)
{
    static const struct {
        onehop_collective collective;
        options_class options;
        int arguments;
        bool lists_output, lists_input; /* the tensor comes in a list of one */
    } forms[OH_COMMON_METHODS] = {
        [OH_ALLREDUCE] = {ONEHOP_ALL_REDUCE, ALLREDUCE_OPTIONS, 2, true, true},
        [OH_BROADCAST] = {ONEHOP_BROADCAST, BROADCAST_OPTIONS, 2, true, true},
        [OH_ALL_GATHER_SINGLE] = {ONEHOP_ALL_GATHER, ALLGATHER_OPTIONS, 3, false, false},
        [OH_ALL_GATHER_SINGLE_COALESCED] = {ONEHOP_ALL_GATHER, ALLGATHER_OPTIONS, 3, true, true},
        [OH_REDUCE_SCATTER_SINGLE] = {ONEHOP_REDUCE_SCATTER, REDUCE_SCATTER_OPTIONS, 3, false,
                                      false},
        [OH_REDUCE_SCATTER_SINGLE_COALESCED] = {ONEHOP_REDUCE_SCATTER, REDUCE_SCATTER_OPTIONS, 3,
                                                true, true},
        [OH_ALL_TO_ALL_SINGLE] = {ONEHOP_ALL_TO_ALL, ALL_TO_ALL_OPTIONS, 5, false, false},
        [OH_ALLGATHER] = {ONEHOP_ALL_GATHER, ALLGATHER_OPTIONS, 3, false, true},
        [OH_GATHER] = {ONEHOP_ALL_GATHER, GATHER_OPTIONS, 3, false, true},
    };

    if (method >= OH_COMMON_METHODS || PyTuple_Size(arguments) != forms[method].arguments)
        return NULL;
    PyObject *output = PyTuple_GetItem(arguments, 0);
    PyObject *input = PyTuple_GetItem(arguments, forms[method].arguments > 2);
    PyObject *options = PyTuple_GetItem(arguments, forms[method].arguments - 1);
    output = forms[method].lists_output ? only_item(output) : output;
    input = forms[method].lists_input ? only_item(input) : input;
    oh_handle *handle = begin(call, forms[method].collective, input)
                            ? find_handle(ready, device_of(call->input.tensor))
                            : NULL;

    bool is_common = handle && needs_no_gradient(input) &&
                     read_options(handle, options, &layouts[forms[method].options], call) &&
                     read_rest(handle, method, output, arguments, call);
    for (int i = 0; is_common && i < call->outputs; i++)
        is_common = !call->output[i].tensor || needs_no_gradient(call->output[i].object);
    return is_common || abandon(call) ? handle : NULL;
}

/* Running */

static onehop_status run_plain(const oh_plain_call *call, onehop_comm *comm, void *stream)
{
    const void *send = call->send;
    void *recv = call->recv;
    const size_t count = call->count;

    switch (call->collective) {
    case ONEHOP_ALL_REDUCE:
        return onehop_all_reduce(send, recv, count, call->dtype, call->op_or_root, comm, stream);
    case ONEHOP_ALL_GATHER:
        return onehop_all_gather(send, recv, count, call->dtype, comm, stream);
    case ONEHOP_REDUCE_SCATTER:
        return onehop_reduce_scatter(send, recv, count, call->dtype, call->op_or_root, comm,
                                     stream);
    case ONEHOP_BROADCAST:
        return onehop_broadcast(send, recv, count, call->dtype, call->op_or_root, comm, stream);
    default:
        return onehop_all_to_all(send, recv, count, call->dtype, comm, stream);
    }
}

onehop_status oh_plain_call_run(oh_handle *handle, const oh_plain_call *call)
{
    return OH_HANDLE_CALL(handle, run_plain, call);
}

static onehop_status gather_from_only_peer(oh_handle *handle, const oh_tensor_call *call,
                                           oh_plain_call plain, size_t bytes)
{
    const int peer = !plain.op_or_root;

    if (call->outputs)
        memmove(call->output[handle->rank].start, plain.send, bytes);
    plain.op_or_root = peer;
    plain.send = plain.recv = call->outputs ? call->output[peer].start : plain.send;
    return oh_plain_call_run(handle, &plain);
}

static onehop_status gather_into_list(oh_handle *handle, const oh_tensor_call *call,
                                      oh_plain_call plain, size_t bytes)
{
    /* With no memory, the library refuses the call, and tells the peers. */
    plain.recv = malloc(handle->world_size * bytes);
    const onehop_status status = oh_plain_call_run(handle, &plain);
    for (int rank = 0; plain.recv && !status && rank < call->outputs; rank++)
        memcpy(call->output[rank].start, (char *)plain.recv + rank * bytes, bytes);
    free(plain.recv);
    return status;
}

onehop_status oh_tensor_call_run(oh_handle *handle, const oh_tensor_call *call)
{
    const size_t bytes = call->input.count * call->element_bytes;
    oh_plain_call plain = call->plain;

    plain.send = call->snapshot ? call->snapshot : call->input.start;
    if (call->is_listed)
        return plain.collective == ONEHOP_BROADCAST
                   ? gather_from_only_peer(handle, call, plain, bytes)
                   : gather_into_list(handle, call, plain, bytes);
    plain.recv = call->output->start;
    return call->splits ? oh_all_to_all_v(handle, plain.send, call->splits, plain.recv,
                                          call->splits + handle->world_size)
                        : oh_plain_call_run(handle, &plain);
}
