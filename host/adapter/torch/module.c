/* onehop._native, on Python's stable ABI. onehop/_native.pyi describes its functions. */
#include <Python.h>

#include "adapter/torch/handle.h"
#include "adapter/torch/operators.h"
#include "adapter/torch/shim.h"
#include "adapter/torch/shortcut.h"
#include "adapter/torch/signals.h"

#define FUNCTION(name)                                                                             \
    static PyObject *py_##name(PyObject *self __attribute__((unused)), PyObject *given)

static PyObject *error_class;

static PyObject *none_or_raise(onehop_status status)
{
    if (!status)
        Py_RETURN_NONE;
    if (!oh_signals_raise())
        PyErr_Format(error_class, "%s", onehop_last_error());
    return NULL;
}

static oh_handle *unwrap(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, NULL);
}

static int convert_handle(PyObject *capsule, void *handle)
{
    *(oh_handle **)handle = unwrap(capsule);
    return *(oh_handle **)handle != NULL;
}

static void release(PyObject *capsule)
{
    oh_handle_release(unwrap(capsule));
}

FUNCTION(set_up)
{
    const char *library;
    unsigned long main_thread;

    if (!PyArg_ParseTuple(given, "sOk", &library, &error_class, &main_thread))
        return NULL;
    Py_IncRef(error_class);
    oh_signals_watch(main_thread);
    return none_or_raise(oh_torch_open_shim(library));
}

FUNCTION(register_kernels)
{
    (void)given;
    return none_or_raise(oh_operators_register());
}

FUNCTION(fail_operator)
{
    PyObject *exception;
    const char *message;
    int from_signal;

    if (!PyArg_ParseTuple(given, "Osp", &exception, &message, &from_signal))
        return NULL;
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    if (!from_signal || !oh_signals_keep()) {
        PyErr_Clear();
        oh_operators_fail(message);
    }
    Py_RETURN_NONE;
}

FUNCTION(make_address)
{
    char address[ONEHOP_ADDRESS_BYTES];
    onehop_status status = onehop_make_address(address);

    (void)given;
    return status ? none_or_raise(status) : PyUnicode_FromString(address);
}

FUNCTION(open)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    oh_handle *handle = NULL;
    const char *label;
    long long timeout_ms;
    int every_size;

    if (!PyArg_ParseTuple(given, "iisiLps", &config.rank, &config.world_size, &config.address,
                          &config.device, &timeout_ms, &every_size, &label))
        return NULL;
    config.timeout_ms = timeout_ms;
    config.wait_hook = oh_signals_run_handlers;
    config.fallback = every_size ? ONEHOP_FALLBACK_NEVER : ONEHOP_FALLBACK_DEFAULT;
    PyThreadState *thread = PyEval_SaveThread();
    onehop_status status = oh_handle_open(config, label, &handle);
    PyEval_RestoreThread(thread);
    if (status == ONEHOP_ERR_UNSUPPORTED)
        return PyUnicode_FromFormat("%s", onehop_last_error());
    return status ? none_or_raise(status) : PyCapsule_New(handle, NULL, release);
}

FUNCTION(close)
{
    oh_handle *handle = unwrap(given);

    if (!handle)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    oh_handle_close(handle);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *run(oh_handle *handle, const oh_request *request)
{
    if (handle->device != ONEHOP_DEVICE_CPU && oh_handle_declines(handle, request))
        Py_RETURN_FALSE;
    PyThreadState *thread = PyEval_SaveThread();
    onehop_status status = oh_handle_run(handle, request);
    PyEval_RestoreThread(thread);
    return status ? none_or_raise(status) : PyBool_FromLong(true);
}

static PyObject *py_run(PyObject *self, PyObject *const *given, Py_ssize_t count)
{
    (void)self;
    if (count != 7)
        return PyErr_Format(PyExc_TypeError, "run takes 7 arguments");
    oh_handle *handle = unwrap(given[0]);
    const oh_request request = {
        .collective = PyLong_AsLong(given[1]),
        .count = PyLong_AsSize_t(given[2]),
        .dtype = PyLong_AsLong(given[3]),
        .op = PyLong_AsLong(given[4]),
        .send = PyLong_AsVoidPtr(given[5]),
        .recv = PyLong_AsVoidPtr(given[6]),
    };
    return PyErr_Occurred() ? NULL : run(handle, &request);
}

FUNCTION(set_up_shortcut)
{
    return oh_shortcut_set_up(given) ? none_or_raise(ONEHOP_OK) : NULL;
}

static PyObject *py_shortcut(PyObject *self, PyObject *const *given, Py_ssize_t count)
{
    oh_request request;

    (void)self;
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "shortcut takes 3 arguments");
    oh_handle *handle = oh_shortcut_read(given[0], given[1], given[2], &request);
    return handle ? run(handle, &request) : PyBool_FromLong(false);
}

FUNCTION(takes)
{
    oh_request request = {0};
    oh_handle *handle;

    if (!PyArg_ParseTuple(given, "O&inii", convert_handle, &handle, &request.collective,
                          &request.count, &request.dtype, &request.op))
        return NULL;
    return PyBool_FromLong(!oh_handle_declines(handle, &request));
}

FUNCTION(publish)
{
    oh_handle *handle;
    const char *name;

    if (!PyArg_ParseTuple(given, "O&s", convert_handle, &handle, &name))
        return NULL;
    return none_or_raise(oh_handle_publish(handle, name));
}

FUNCTION(set_queued)
{
    oh_handle *handle;
    int queued;

    if (!PyArg_ParseTuple(given, "O&p", convert_handle, &handle, &queued))
        return NULL;
    handle->queued = queued;
    Py_RETURN_NONE;
}

FUNCTION(check)
{
    oh_handle *handle = unwrap(given);
    return handle ? none_or_raise(oh_handle_status(handle)) : NULL;
}

FUNCTION(abort)
{
    oh_handle *handle = unwrap(given);

    if (!handle)
        return NULL;
    oh_handle_abort(handle);
    Py_RETURN_NONE;
}

FUNCTION(is_running)
{
    oh_handle *handle = unwrap(given);
    return handle ? PyBool_FromLong(oh_handle_is_running(handle)) : NULL;
}

FUNCTION(calls)
{
    oh_handle *handle = unwrap(given);
    return handle ? PyLong_FromUnsignedLongLong(oh_handle_calls(handle)) : NULL;
}

#define ROW(name, convention)                                                                      \
    {                                                                                              \
#name, (PyCFunction)(void (*)(void))py_##name, convention, NULL                            \
    }

static PyMethodDef functions[] = {
    ROW(set_up, METH_VARARGS),
    ROW(register_kernels, METH_NOARGS),
    ROW(fail_operator, METH_VARARGS),
    ROW(make_address, METH_NOARGS),
    ROW(open, METH_VARARGS),
    ROW(close, METH_O),
    ROW(run, METH_FASTCALL),
    ROW(set_up_shortcut, METH_VARARGS),
    ROW(shortcut, METH_FASTCALL),
    ROW(takes, METH_VARARGS),
    ROW(publish, METH_VARARGS),
    ROW(set_queued, METH_VARARGS),
    ROW(check, METH_O),
    ROW(abort, METH_O),
    ROW(is_running, METH_O),
    ROW(calls, METH_O),
    {0},
};

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "onehop._native", .m_size = -1,
                                 .m_methods = functions};

    return PyModule_Create(&module);
}
