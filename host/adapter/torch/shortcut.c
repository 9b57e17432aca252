#include "adapter/torch/shortcut.h"

#define OPTIONS(X) X(asyncOp) X(reduceOp) X(rootRank) X(timeout)
#define FORM(X) X(dtype) X(is_cpu) X(is_cuda) X(get_device) X(requires_grad) X(layout)
#define DATA(X) X(is_contiguous) X(is_neg) X(numel) X(data_ptr)
#define NAMES(X) OPTIONS(X) FORM(X) DATA(X)
#define MEMBER(name) PyObject *name;

static struct {
    NAMES(MEMBER)
} names;
static PyObject *tensor_class, *strided, *no_timeout, *dtypes, *ops, *tools;

bool oh_shortcut_set_up(PyObject *given)
{
    if (!PyArg_ParseTuple(given, "OOOOOO!", &tensor_class, &strided, &no_timeout, &dtypes, &ops,
                          &PyTuple_Type, &tools))
        return false;
    Py_IncRef(given);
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

static PyObject *hash_of(PyObject *value)
{
    Py_hash_t hash = value ? PyObject_Hash(value) : -1;

    Py_DecRef(value);
    return hash == -1 ? NULL : PyLong_FromSsize_t(hash);
}

static bool is_false(PyObject *value)
{
    const bool result = value && PyObject_Not(value) == 1;

    Py_DecRef(value);
    return result;
}

static bool equals(PyObject *value, PyObject *wanted)
{
    const bool result = value && PyObject_RichCompareBool(value, wanted, Py_EQ) == 1;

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

typedef struct {
    uintptr_t start;
    size_t count;
    PyObject *dtype; /* its row of `dtypes` */
} buffer;

static bool read_buffer(PyObject *tensor, buffer *read)
{
    read->dtype = look_up(dtypes, get(tensor, names.dtype));
    if (!read->dtype || !is(ask(tensor, names.is_contiguous), Py_True) ||
        !is(ask(tensor, names.is_neg), Py_False))
        return false;
    const long long count = number(ask(tensor, names.numel));
    const long long start = count > 0 ? number(ask(tensor, names.data_ptr)) : 0;
    read->start = start;
    read->count = count;
    return start > 0;
}

/* Whether the part is apart from the whole, or else at the place where the library allows it. */
static bool may_share(const buffer *whole, const buffer *part, int place)
{
    const size_t size = PyLong_AsSize_t(PyTuple_GetItem(whole->dtype, 1));

    return part->start >= whole->start + whole->count * size ||
           whole->start >= part->start + part->count * size ||
           (place >= 0 && part->start == whole->start + place * part->count * size);
}

static bool read_buffers(oh_handle *handle, PyObject *output, PyObject *input, oh_plain_call *call)
{
    const bool scatters = call->collective == ONEHOP_REDUCE_SCATTER;
    const bool has_parts = scatters || call->collective == ONEHOP_ALL_GATHER;
    const bool reduces = scatters || call->collective == ONEHOP_ALL_REDUCE;
    const bool swaps = call->collective == ONEHOP_ALL_TO_ALL;
    buffer send, recv;

    if (!read_buffer(input, &send))
        return false;
    recv = send;
    if ((output != input && !read_buffer(output, &recv)) || recv.dtype != send.dtype)
        return false;
    const buffer *whole = scatters ? &send : &recv, *part = scatters ? &recv : &send;
    const int place = has_parts ? handle->rank : 0;
    if (whole->count != part->count * (has_parts ? handle->world_size : 1) ||
        (swaps && whole->count % handle->world_size) || !may_share(whole, part, swaps ? -1 : place))
        return false;
    /* NOLINTBEGIN(performance-no-int-to-ptr): Python gives addresses as numbers. */
    call->send = (void *)send.start;
    call->recv = (void *)recv.start;
    /* NOLINTEND(performance-no-int-to-ptr) */
    call->count = swaps ? part->count / handle->world_size : part->count;
    call->dtype = PyLong_AsLong(PyTuple_GetItem(send.dtype, 0));
    if (!reduces)
        call->dtype = oh_moved_as(call->dtype);
    return oh_handle_is_common(handle, call->collective, call->count, call->dtype,
                               reduces ? call->op_or_root : ONEHOP_SUM);
}

bool oh_shortcut_read_tensors(oh_handle *handle, PyObject *output, PyObject *input,
                              oh_plain_call *call)
{
    return (is_tensor(input) && is_on(handle, input) &&
            (output == input || (is_tensor(output) && is_on(handle, output))) &&
            read_buffers(handle, output, input, call)) ||
           give_up();
}

/* A process group's arguments */

static bool is_unwatched(void)
{
    for (Py_ssize_t i = PyTuple_Size(tools); i--;)
        if (!is_false(PyObject_CallNoArgs(PyTuple_GetItem(tools, i))))
            return false;
    return true;
}

/* The first tensor chooses the handle. The index of the CPU is -1. Lists lie two deep at most. */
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
    if (!*handle) {
        PyObject *capsule = look_up(ready, ask(argument, names.get_device));
        *handle = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    }
    return *handle && is_on(*handle, argument) && is(get(argument, names.layout), strided) &&
           is(get(argument, names.requires_grad), Py_False);
}

oh_handle *oh_shortcut_find(PyObject *ready, PyObject *arguments)
{
    const Py_ssize_t last = PyTuple_Size(arguments) - 1;
    oh_handle *handle = NULL;

    bool may_skip = last >= 0 && is_unwatched() &&
                    equals(get(PyTuple_GetItem(arguments, last), names.timeout), no_timeout);
    for (Py_ssize_t i = 0; may_skip && i < last; i++)
        may_skip = is_ordinary(ready, PyTuple_GetItem(arguments, i), 0, &handle);
    return may_skip || give_up() ? handle : NULL;
}

static int read_op_or_root(PyObject *options, onehop_collective collective)
{
    if (collective == ONEHOP_BROADCAST)
        return (int)number(get(options, names.rootRank));
    if (collective != ONEHOP_ALL_REDUCE && collective != ONEHOP_REDUCE_SCATTER)
        return ONEHOP_SUM;
    PyObject *op = look_up(ops, hash_of(get(options, names.reduceOp)));
    return op ? (int)PyLong_AsLong(op) : -1;
}

bool oh_shortcut_read_arguments(oh_handle *handle, PyObject *arguments, oh_plain_call *call)
{
    const Py_ssize_t last = PyTuple_Size(arguments) - 1;
    PyObject *options = PyTuple_GetItem(arguments, last);
    PyObject *output = PyTuple_GetItem(arguments, 0), *input = PyTuple_GetItem(arguments, last > 1);

    if (last == 1 && PyList_CheckExact(output) && PyList_Size(output) == 1)
        input = output = PyList_GetItem(output, 0);
    if (last > 2 || handle->queued || !is_tensor(output) || !is_tensor(input) ||
        !is(get(options, names.asyncOp), Py_False))
        return give_up();
    call->op_or_root = read_op_or_root(options, call->collective);
    return (call->op_or_root >= 0 &&
            (call->collective != ONEHOP_BROADCAST || call->op_or_root < handle->world_size) &&
            read_buffers(handle, output, input, call)) ||
           give_up();
}
