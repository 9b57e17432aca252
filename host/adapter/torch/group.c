/* The interpreter's lock guards the log. */
#define PY_SSIZE_T_CLEAN
#include "adapter/torch/group.h"

#include <time.h>

#include "adapter/torch/extension.h"
#include "adapter/torch/queue.h"
#include "adapter/torch/shortcut.h"

#define LOG_ENTRIES 2000 /* as many as the flight recorder keeps */

/* The log */

typedef struct {
    int64_t time_ns;
    unsigned long thread;
    PyObject *details; /* given by Python; if NULL, the rest describe a common case */
    oh_shape input, output;
    oh_method method;
    onehop_dtype dtype;
    int outputs, device;
    bool has_returned;
} entry;

typedef struct {
    uint64_t calls, common_calls;
    entry entries[LOG_ENTRIES];
} call_log;

static void free_log(PyObject *capsule)
{
    call_log *log = PyCapsule_GetPointer(capsule, NULL);

    for (uint64_t i = 0; i < log->calls && i < LOG_ENTRIES; i++)
        Py_DecRef(log->entries[i].details);
    free(log);
}

static entry *add_entry(call_log *log, PyObject *details)
{
    entry *added = &log->entries[log->calls++ % LOG_ENTRIES];
    PyObject *old = added->details;
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    added->time_ns = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    added->thread = PyThread_get_thread_ident();
    Py_XINCREF(details);
    added->details = details;
    Py_XDECREF(old);
    return added;
}

FUNCTION(new_log)
{
    call_log *log = calloc(1, sizeof *log);

    (void)given;
    return log ? PyCapsule_New(log, NULL, free_log) : PyErr_NoMemory();
}

FUNCTION(log_call)
{
    PyObject *details;
    call_log *log;

    if (!PyArg_ParseTuple(given, "O&O", CAPSULE(log), &details))
        return NULL;
    add_entry(log, details);
    Py_RETURN_NONE;
}

FUNCTION(common_calls)
{
    call_log *log;

    return PyArg_ParseTuple(given, "O&", CAPSULE(log))
               ? PyLong_FromUnsignedLongLong(log->common_calls)
               : NULL;
}

static PyObject *list_sizes(const oh_shape *shape)
{
    PyObject *sizes = PyList_New(shape->dimensions);

    for (int i = 0; sizes && i < shape->dimensions; i++)
        PyList_SetItem(sizes, i, PyLong_FromLongLong(shape->sizes[i]));
    return sizes;
}

static PyObject *describe(uint64_t number, entry call)
{
    if (call.details)
        return Py_BuildValue("KLkO", number, call.time_ns, call.thread, call.details);
    return Py_BuildValue("KLk(iiNNiii)", number, call.time_ns, call.thread, call.method, call.dtype,
                         list_sizes(&call.input), list_sizes(&call.output), call.outputs,
                         call.device, call.has_returned);
}

FUNCTION(read_log)
{
    call_log *log;

    if (!PyArg_ParseTuple(given, "O&", CAPSULE(log)))
        return NULL;
    PyObject *rows = PyList_New(0);
    const uint64_t end = log->calls;
    for (uint64_t number = end > LOG_ENTRIES ? end - LOG_ENTRIES : 0; rows && number < end;
         number++) {
        PyObject *row = describe(number, log->entries[number % LOG_ENTRIES]);
        if (!row || PyList_Append(rows, row))
            Py_CLEAR(rows);
        Py_DecRef(row);
    }
    return rows;
}

/* Calls */

/* Gives the call's number. */
static uint64_t log_common_call(call_log *log, const oh_handle *handle, oh_method method,
                                const oh_tensor_call *call)
{
    const uint64_t number = log->calls;
    entry *added = add_entry(log, NULL);

    added->input = call->input.shape;
    added->output = call->outputs ? call->output->shape : call->input.shape;
    added->method = method;
    added->dtype = call->dtype;
    added->outputs = call->outputs;
    added->device = handle->device;
    added->has_returned = false;
    log->common_calls++;
    return number;
}

static PyObject *run(call_log *log, uint64_t number, oh_handle *handle, const oh_tensor_call *call)
{
    const onehop_status status = UNLOCKED(oh_tensor_call_run(handle, call));

    if (!status && log->calls - number <= LOG_ENTRIES)
        log->entries[number % LOG_ENTRIES].has_returned = true;
    return none_or_raise(status);
}

typedef struct {
    oh_job job;
    PyObject *log;
    uint64_t number;
    oh_handle *handle; /* The queue holds it. */
    oh_tensor_call call;
} queued_call;

static PyObject *run_queued(oh_job *job)
{
    queued_call *queued = (queued_call *)job;
    oh_handle *handle = queued->handle;

    if (oh_shortcut_read_again(&queued->call))
        return run(PyCapsule_GetPointer(queued->log, NULL), queued->number, handle, &queued->call);
    oh_handle_abort(handle);
    return PyErr_Format(oh_error_class, "%s: a tensor was resized or freed before its call ended",
                        handle->label);
}

static void release_queued(oh_job *job)
{
    oh_shortcut_release(&((queued_call *)job)->call);
    Py_DecRef(((queued_call *)job)->log);
}

/* Takes over the call, and gives its work. */
static PyObject *defer(PyObject *log, uint64_t number, oh_handle *handle, oh_tensor_call *call,
                       PyObject *queue)
{
    const size_t used = oh_tensor_call_bytes(call);
    queued_call *queued = malloc(offsetof(queued_call, call) + used);

    if (!queued) {
        oh_shortcut_release(call);
        return PyErr_NoMemory();
    }
    Py_IncRef(log);
    queued->job = (oh_job){.run = run_queued, .release = release_queued};
    queued->log = log;
    queued->number = number;
    queued->handle = handle;
    memcpy(&queued->call, call, used);

    PyObject *outputs = PyList_New(call->outputs);
    for (int i = 0; outputs && i < call->outputs; i++) {
        Py_IncRef(call->output[i].object);
        PyList_SetItem(outputs, i, call->output[i].object);
    }
    PyObject *work = oh_queue_add(queue, &queued->job, outputs);
    Py_DecRef(outputs);
    return work;
}

/* Gloo reads a reduce-scatter's input during the call, so programs reuse it at once. Python knows
 * whether an earlier call has yet to write it. */
static bool can_defer(const oh_handle *handle, oh_tensor_call *call)
{
    return handle->device == ONEHOP_DEVICE_CPU &&
           (call->plain.collective != ONEHOP_REDUCE_SCATTER ||
            (!handle->queued && oh_shortcut_take_snapshot(call)));
}

FAST_FUNCTION(shortcut)
{
    EXPECT_ARGUMENTS(6);
    PyObject *ready = given[1], *queue = given[2], *general = given[3], *arguments = given[5];
    call_log *log = PyCapsule_GetPointer(given[0], NULL);
    const oh_method method = PyLong_AsLong(given[4]);
    oh_tensor_call call;

    if (!log || oh_shortcut_is_watched())
        return log ? PyBool_FromLong(false) : NULL;
    oh_handle *handle = oh_shortcut_read_arguments(ready, method, arguments, &call);
    if (handle) {
        if (call.is_asynchronous && can_defer(handle, &call))
            return defer(given[0], log_common_call(log, handle, method, &call), handle, &call,
                         queue);
        if (!call.is_asynchronous && !handle->queued) {
            PyObject *result = run(log, log_common_call(log, handle, method, &call), handle, &call);
            oh_shortcut_release(&call);
            return result;
        }
        oh_shortcut_release(&call);
    }
    if (!oh_shortcut_are_ordinary(ready, arguments))
        Py_RETURN_FALSE;
    return PyObject_CallFunctionObjArgs(general, given[4], arguments, NULL);
}

PyMethodDef oh_group_functions[] = {
    ROW(new_log), ROW(log_call), ROW(common_calls), ROW(read_log), FAST_ROW(shortcut), {0},
};
