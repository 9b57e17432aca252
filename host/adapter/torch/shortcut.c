#include "adapter/torch/shortcut.h"

#define NAMES(X)                                                                                   \
    X(asyncOp)                                                                                     \
    X(reduceOp)                                                                                    \
    X(timeout)                                                                                     \
    X(dtype) X(is_cpu) X(is_cuda) X(get_device) X(is_contiguous) X(numel) X(data_ptr)              \
        X(requires_grad) X(is_neg)
#define MEMBER(name) PyObject *name;

static struct {
    NAMES(MEMBER)
} names;
static PyObject *tensor_class, *options_class, *no_timeout, *dtypes, *ops, *tools;

bool oh_shortcut_set_up(PyObject *given)
{
    if (!PyArg_ParseTuple(given, "OOOOOO!", &tensor_class, &options_class, &no_timeout, &dtypes,
                          &ops, &PyTuple_Type, &tools))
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

static PyObject *call(PyObject *tensor, PyObject *method)
{
    return PyObject_CallMethodObjArgs(tensor, method, NULL);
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

static bool is_unwatched(void)
{
    for (Py_ssize_t i = PyTuple_Size(tools); i--;)
        if (!is_false(PyObject_CallNoArgs(PyTuple_GetItem(tools, i))))
            return false;
    return true;
}

/* The index of a CPU tensor's device is -1, and so is that of a meta tensor's. */
static oh_handle *find_handle(PyObject *ready, PyObject *tensor)
{
    PyObject *capsule = look_up(ready, call(tensor, names.get_device));
    oh_handle *handle = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;

    if (!handle || handle->queued)
        return NULL;
    PyObject *kind = handle->device == ONEHOP_DEVICE_CPU ? names.is_cpu : names.is_cuda;
    return is(PyObject_GetAttr(tensor, kind), Py_True) ? handle : NULL;
}

static bool fill(PyObject *tensor, PyObject *options, oh_plain_call *plain)
{
    PyObject *dtype = look_up(dtypes, PyObject_GetAttr(tensor, names.dtype));
    PyObject *op = dtype ? look_up(ops, hash_of(PyObject_GetAttr(options, names.reduceOp))) : NULL;

    if (!op || !is(call(tensor, names.is_contiguous), Py_True) ||
        !is(PyObject_GetAttr(tensor, names.requires_grad), Py_False) ||
        !is(call(tensor, names.is_neg), Py_False))
        return false;
    PyObject *count = call(tensor, names.numel);
    PyObject *data = count ? call(tensor, names.data_ptr) : NULL;
    if (data)
        *plain = (oh_plain_call){PyLong_AsVoidPtr(data), PyLong_AsSize_t(count),
                                 PyLong_AsLong(dtype), PyLong_AsLong(op)};
    Py_DecRef(count);
    Py_DecRef(data);
    return data && plain->data;
}

oh_handle *oh_shortcut_read(PyObject *ready, PyObject *tensors, PyObject *options,
                            oh_plain_call *plain)
{
    if ((PyObject *)Py_TYPE(options) != options_class || !PyList_CheckExact(tensors) ||
        PyList_Size(tensors) != 1)
        return NULL;
    PyObject *tensor = PyList_GetItem(tensors, 0);
    if ((PyObject *)Py_TYPE(tensor) == tensor_class &&
        is(PyObject_GetAttr(options, names.asyncOp), Py_False)) {
        oh_handle *handle = find_handle(ready, tensor);
        if (handle && is_unwatched() &&
            equals(PyObject_GetAttr(options, names.timeout), no_timeout) &&
            fill(tensor, options, plain) &&
            oh_handle_is_common(handle, ONEHOP_ALL_REDUCE, plain->count, plain->dtype, plain->op))
            return handle;
    }
    PyErr_Clear();
    return NULL;
}
