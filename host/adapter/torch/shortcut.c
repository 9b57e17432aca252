#include "adapter/torch/shortcut.h"

#define NAMES(X)                                                                                   \
    X(asyncOp)                                                                                     \
    X(reduceOp) X(dtype) X(is_cpu) X(is_cuda) X(get_device) X(is_contiguous) X(numel) X(data_ptr)
#define MEMBER(name) PyObject *name;

static struct {
    NAMES(MEMBER)
} names;
static PyObject *tensor_class, *options_class, *dtypes, *ops;

bool oh_shortcut_set_up(PyObject *given)
{
    if (!PyArg_ParseTuple(given, "OOOO", &tensor_class, &options_class, &dtypes, &ops))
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

static oh_handle *find_handle(PyObject *ready, PyObject *tensor)
{
    PyObject *capsule = NULL;

    if (is(PyObject_GetAttr(tensor, names.is_cpu), Py_True))
        capsule = look_up(ready, PyLong_FromLong(-1));
    else if (!PyErr_Occurred() && is(PyObject_GetAttr(tensor, names.is_cuda), Py_True))
        capsule = look_up(ready, call(tensor, names.get_device));
    return capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
}

static bool fill(PyObject *tensor, PyObject *options, oh_request *request)
{
    PyObject *dtype = look_up(dtypes, PyObject_GetAttr(tensor, names.dtype));
    PyObject *op = dtype ? look_up(ops, hash_of(PyObject_GetAttr(options, names.reduceOp))) : NULL;

    if (!op || !is(call(tensor, names.is_contiguous), Py_True))
        return false;
    PyObject *count = call(tensor, names.numel);
    PyObject *data = count ? call(tensor, names.data_ptr) : NULL;
    if (data) {
        void *address = PyLong_AsVoidPtr(data);
        *request =
            (oh_request){ONEHOP_ALL_REDUCE,    address,           address, PyLong_AsSize_t(count),
                         PyLong_AsLong(dtype), PyLong_AsLong(op), NULL};
    }
    Py_DecRef(count);
    Py_DecRef(data);
    return data;
}

oh_handle *oh_shortcut_read(PyObject *ready, PyObject *tensors, PyObject *options,
                            oh_request *request)
{
    if ((PyObject *)Py_TYPE(options) != options_class || !PyList_CheckExact(tensors) ||
        PyList_Size(tensors) != 1)
        return NULL;
    PyObject *tensor = PyList_GetItem(tensors, 0);
    if ((PyObject *)Py_TYPE(tensor) == tensor_class &&
        is(PyObject_GetAttr(options, names.asyncOp), Py_False)) {
        oh_handle *handle = find_handle(ready, tensor);
        if (handle && !handle->queued && fill(tensor, options, request))
            return handle;
    }
    PyErr_Clear();
    return NULL;
}
