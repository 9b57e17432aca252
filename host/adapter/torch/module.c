/* onehop._native, on Python's stable ABI. onehop/_native.pyi describes its functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "adapter/torch/all_to_all.h"
#include "adapter/torch/extension.h"
#include "adapter/torch/group.h"
#include "adapter/torch/operators.h"
#include "adapter/torch/queue.h"
#include "adapter/torch/shim.h"
#include "adapter/torch/shortcut.h"
#include "base/nccl_settings.h"
#include "base/settings.h"

/* Declares `handle`, and reads it and the other arguments. */
#define PARSE(format, ...)                                                                         \
    oh_handle *handle;                                                                             \
    if (!PyArg_ParseTuple(given, "O&" format, CAPSULE(handle), ##__VA_ARGS__))                     \
    return NULL

#define CALL(function, ...) taken_or_raise(UNLOCKED(OH_HANDLE_CALL(handle, function, __VA_ARGS__)))

#define LONGEST_JOIN_MS (INT64_C(30) * 60 * 1000)

PyObject *oh_error_class;

static PyObject *taken_or_raise(onehop_status status)
{
    return !status || status == ONEHOP_ERR_UNSUPPORTED ? PyBool_FromLong(!status)
                                                       : none_or_raise(status);
}

static int convert_pointer(PyObject *number, void *pointer)
{
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}
#define POINTER(place) convert_pointer, &(place)

typedef struct {
    int length;
    union {
        size_t sizes[ONEHOP_MAX_RANKS];
        void *pointers[ONEHOP_MAX_RANKS];
    };
} numbers;

static int convert_numbers(PyObject *list, void *place)
{
    numbers *read = place;
    const Py_ssize_t length = PyList_Size(list);

    if (length > ONEHOP_MAX_RANKS)
        PyErr_SetString(PyExc_ValueError, "the list is too long");
    for (read->length = 0; read->length < length && !PyErr_Occurred(); read->length++)
        read->sizes[read->length] = PyLong_AsSize_t(PyList_GetItem(list, read->length));
    return !PyErr_Occurred();
}
#define NUMBERS(place) convert_numbers, &(place)

/* Setting up */

FUNCTION(set_up)
{
    const char *library;
    unsigned long main_thread;

    if (!PyArg_ParseTuple(given, "sOk", &library, &oh_error_class, &main_thread))
        return NULL;
    Py_IncRef(oh_error_class);
    oh_signals_watch(main_thread);
    const char *missing = oh_torch_open_shim(library);
    if (missing)
        return PyErr_Format(PyExc_ImportError, "onehop cannot find %s in this PyTorch", missing);
    Py_RETURN_NONE;
}

FUNCTION(set_up_shortcut)
{
    return oh_shortcut_set_up(given) ? none_or_raise(ONEHOP_OK) : NULL;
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

FUNCTION(is_nccl_pinned)
{
    (void)given;
    return PyBool_FromLong(oh_nccl_is_pinned());
}

FUNCTION(warn_after)
{
    oh_settings settings;

    (void)given;
    (void)oh_settings_read(&settings); /* Making a communicator reports a bad value. */
    const bool warns = settings.warn_ms != ONEHOP_FOREVER && settings.log_level >= OH_LOG_WARN;
    return PyFloat_FromDouble(warns ? (double)settings.warn_ms / 1000 : -1);
}

/* A communicator's life */

FUNCTION(make_address)
{
    char address[ONEHOP_ADDRESS_BYTES];
    int is_local;

    if (!PyArg_ParseTuple(given, "p", &is_local))
        return NULL;
    if (is_local ? onehop_make_local_address(address) : onehop_make_address(address))
        return PyErr_Format(oh_error_class, "%s", onehop_last_error());
    return PyUnicode_FromString(address);
}

static void release(PyObject *capsule)
{
    oh_handle_release(PyCapsule_GetPointer(capsule, NULL));
}

static _Thread_local PyObject *peer_failure; /* only while this thread joins */

static int should_stop_waiting(void *unused)
{
    (void)unused;
    if (!peer_failure)
        return oh_signals_run_handlers();
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *text = PyObject_CallNoArgs(peer_failure);
    const bool stops = !text || PyObject_IsTrue(text);
    if (!text && !oh_signals_keep())
        PyErr_Clear();
    Py_DecRef(text);
    PyGILState_Release(state);
    return stops || oh_signals_run_handlers();
}

/* PyTorch's intra-op pool. For our own thread OpenMP would start a second one, which would compete
 * with the program's for the cores. */
static int count_threads(void *unused)
{
    uint32_t threads;

    (void)unused;
    return oh_queue_is_own_thread() || oh_torch.get_num_threads(&threads) ? 1 : (int)threads;
}

typedef struct {
    void (*task)(void *argument, int index);
    void *argument;
} pool_job;

static void run_range(int64_t begin, int64_t end, void *context)
{
    const pool_job *job = context;

    for (int64_t index = begin; index < end; index++)
        job->task(job->argument, (int)index);
}

/* No task throws, so a failure means that none has run. */
static void run_tasks(void *unused, int tasks, void (*task)(void *, int), void *argument)
{
    pool_job job = {task, argument};

    (void)unused;
    if (oh_torch.parallel_for(0, tasks, 1, run_range, &job))
        run_range(0, tasks, &job);
}

FUNCTION(open)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    oh_error_handling handling;
    oh_handle *handle = NULL;
    const char *label;
    int every_size;

    if (!PyArg_ParseTuple(given, "iisiLpissO", &config.rank, &config.world_size, &config.address,
                          &config.device, &config.timeout_ms, &every_size, &handling, &config.name,
                          &label, &peer_failure))
        return NULL;
    if (config.timeout_ms == ONEHOP_FOREVER)
        config.join_timeout_ms = LONGEST_JOIN_MS;
    config.wait_hook = should_stop_waiting;
    config.pool_threads = count_threads;
    config.pool_run = run_tasks;
    config.fallback = every_size ? ONEHOP_FALLBACK_NEVER : ONEHOP_FALLBACK_DECLINE;
    const onehop_status status = UNLOCKED(oh_handle_open(config, label, handling, &handle));
    peer_failure = NULL;
    if (status == ONEHOP_ERR_UNSUPPORTED)
        return PyUnicode_FromFormat("%s", onehop_last_error());
    if (status)
        return none_or_raise(status);
    if (UNLOCKED(oh_handle_info(handle)).sharing != ONEHOP_SHARING_NONE)
        return PyCapsule_New(handle, NULL, release);

    onehop_plan plan = ONEHOP_PLAN_INIT;
    onehop_explain(handle->comm, ONEHOP_ALL_REDUCE, 1, ONEHOP_F32, ONEHOP_SUM, &plan);
    PyObject *reason = PyUnicode_FromFormat("%s", plan.reason);
    oh_handle_release(handle);
    return reason;
}

FUNCTION(close)
{
    PARSE("");
    return none_or_raise(UNLOCKED(oh_handle_close(handle)));
}

FUNCTION(publish)
{
    const char *name;

    PARSE("s", &name);
    return none_or_raise(oh_handle_publish(handle, name));
}

FUNCTION(check)
{
    PARSE("");
    return none_or_raise(oh_handle_status(handle));
}

FUNCTION(stop_watchdog)
{
    PARSE("");
    return none_or_raise(UNLOCKED((oh_handle_stop_watchdog(handle), ONEHOP_OK)));
}

FUNCTION(abort)
{
    PARSE("");
    return none_or_raise(UNLOCKED((oh_handle_abort(handle), ONEHOP_OK)));
}

FUNCTION(suspend)
{
    PARSE("");
    return none_or_raise(UNLOCKED(oh_handle_suspend(handle)));
}

FUNCTION(resume)
{
    const char *address;

    PARSE("s", &address);
    return none_or_raise(UNLOCKED(oh_handle_resume(handle, address)));
}

FUNCTION(set_timeout)
{
    long long timeout_ms;

    PARSE("L", &timeout_ms);
    return none_or_raise(oh_handle_set_timeout(handle, timeout_ms));
}

FUNCTION(set_has_hooks)
{
    int has_hooks;

    PARSE("p", &has_hooks);
    handle->has_hooks = has_hooks;
    Py_RETURN_NONE;
}

FUNCTION(has_failed_call)
{
    PARSE("");
    return PyBool_FromLong(handle->has_failed_call);
}

FUNCTION(is_busy)
{
    PARSE("");
    return PyBool_FromLong(oh_handle_is_busy(handle));
}

FUNCTION(sequence_number)
{
    PARSE("");
    return PyLong_FromUnsignedLongLong(handle->calls);
}

FUNCTION(uncount)
{
    long long calls;

    PARSE("L", &calls);
    handle->uncounted += calls;
    Py_RETURN_NONE;
}

static uint64_t calls_run(const onehop_info *info)
{
    return info->path_calls[ONEHOP_PATH_ONE_SHOT] + info->path_calls[ONEHOP_PATH_TWO_SHOT];
}

FUNCTION(unfinished)
{
    PARSE("");
    if (!oh_handle_is_busy(handle) && !handle->has_failed_call)
        return PyLong_FromLong(0);
    const onehop_info info = UNLOCKED(oh_handle_info(handle));
    const uint64_t run = calls_run(&info);
    return PyLong_FromUnsignedLongLong(info.calls > run ? info.calls - run : 1);
}

FUNCTION(counts)
{
    PARSE("");
    const onehop_info info = UNLOCKED(oh_handle_info(handle));
    const uint64_t ours = calls_run(&info);
    return Py_BuildValue("KK", ours > handle->uncounted ? ours - handle->uncounted : 0,
                         info.path_calls[ONEHOP_PATH_DECLINED]);
}

/* Calls */

FUNCTION(takes)
{
    int collective, dtype, op;
    Py_ssize_t count;

    PARSE("inii", &collective, &count, &dtype, &op);
    return PyBool_FromLong(!oh_handle_declines(handle, collective, count, dtype, op));
}

FUNCTION(run)
{
    oh_plain_call call;

    PARSE("iniiO&O&", &call.collective, &call.count, &call.dtype, &call.op_or_root,
          POINTER(call.send), POINTER(call.recv));
    return taken_or_raise(UNLOCKED(oh_plain_call_run(handle, &call)));
}

FUNCTION(run_tensors)
{
    int collective, op_or_root;
    PyObject *output, *input;
    oh_tensor_call call;

    PARSE("iiOO", &collective, &op_or_root, &output, &input);
    if (!oh_shortcut_read_tensors(handle, collective, op_or_root, output, input, &call))
        Py_RETURN_FALSE;
    PyObject *result = taken_or_raise(UNLOCKED(oh_tensor_call_run(handle, &call)));
    oh_shortcut_release(&call);
    return result;
}

FUNCTION(all_to_all_v)
{
    numbers sent, received;
    void *send, *recv;

    PARSE("O&O&O&O&", POINTER(send), NUMBERS(sent), POINTER(recv), NUMBERS(received));
    return none_or_raise(UNLOCKED(oh_all_to_all_v(handle, send, sent.sizes, recv, received.sizes)));
}

FUNCTION(all_gather_many)
{
    numbers send, recv, row_bytes, rows;

    PARSE("O&O&O&O&", NUMBERS(send), NUMBERS(recv), NUMBERS(row_bytes), NUMBERS(rows));
    return CALL(onehop_all_gather_many, (const void *const *)send.pointers, recv.pointers,
                row_bytes.sizes, send.length, rows.sizes);
}

FUNCTION(reduce_scatter_v)
{
    void *send, *recv;
    numbers counts;
    int dtype, op;

    PARSE("O&O&O&ii", POINTER(send), POINTER(recv), NUMBERS(counts), &dtype, &op);
    return CALL(onehop_reduce_scatter_v, send, recv, counts.sizes, dtype, op);
}

FUNCTION(all_reduce_partials)
{
    int parts, parts_dtype, dtype;
    Py_ssize_t count;
    void *send, *recv;

    PARSE("O&O&niii", POINTER(send), POINTER(recv), &count, &parts, &parts_dtype, &dtype);
    return none_or_raise(UNLOCKED(OH_HANDLE_CALL(handle, onehop_all_reduce_partials, send, recv,
                                                 count, parts, parts_dtype, dtype)));
}

static int convert_experts(PyObject *fields, void *place)
{
    onehop_experts *experts = place;

    return fields == Py_None ||
           PyArg_ParseTuple(fields, "niifO&O&O&", &experts->input_rows, &experts->top_k,
                            &experts->weights_dtype, &experts->scale, POINTER(experts->indices),
                            POINTER(experts->weights), POINTER(experts->shared));
}
#define EXPERTS(place) convert_experts, &(place)

FUNCTION(all_reduce_experts)
{
    onehop_experts experts = ONEHOP_EXPERTS_INIT;
    Py_ssize_t rows, hidden_size;
    void *send, *recv;
    int dtype;

    PARSE("O&O&nniO&", POINTER(send), POINTER(recv), &rows, &hidden_size, &dtype, EXPERTS(experts));
    return none_or_raise(UNLOCKED(OH_HANDLE_CALL(handle, onehop_all_reduce_experts, send, recv,
                                                 rows, hidden_size, dtype, &experts)));
}

FUNCTION(rmsnorm)
{
    onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;
    onehop_experts experts = ONEHOP_EXPERTS_INIT;
    int scatters;

    PARSE("pnniiiiiiffO&O&O&O&O&O&O&O&O&", &scatters, &norm.rows, &norm.hidden_size, &norm.dtype,
          &norm.fp8_dtype, &norm.parts, &norm.parts_dtype, &norm.format, &norm.layout,
          &norm.epsilon, &norm.weight_bias, EXPERTS(experts), POINTER(norm.input),
          POINTER(norm.residual_in), POINTER(norm.weight), POINTER(norm.fp8_scale),
          POINTER(norm.residual_out), POINTER(norm.output), POINTER(norm.output_fp8),
          POINTER(norm.scales));
    norm.global_scale = norm.fp8_scale;
    norm.experts = experts.top_k ? &experts : NULL;
    return none_or_raise(UNLOCKED(scatters
                                      ? OH_HANDLE_CALL(handle, onehop_reduce_scatter_rmsnorm, &norm)
                                      : OH_HANDLE_CALL(handle, onehop_all_reduce_rmsnorm, &norm)));
}

FUNCTION(exchange)
{
    const char *ours;
    Py_ssize_t bytes;

    PARSE("y#", &ours, &bytes);
    PyObject *all = PyBytes_FromStringAndSize(NULL, bytes * handle->world_size);
    if (!all)
        return NULL;
    char *place = PyBytes_AsString(all);
    const onehop_status status =
        UNLOCKED(OH_HANDLE_CALL(handle, onehop_all_gather, ours, place, bytes, ONEHOP_U8));
    handle->uncounted += !status;
    if (!status)
        return all;
    Py_DecRef(all);
    return none_or_raise(status);
}

static onehop_status mark_external(bool starts, onehop_comm *comm, void *stream)
{
    return starts ? onehop_external_start(comm, stream) : onehop_external_end(comm);
}

FUNCTION(external)
{
    int starts;

    PARSE("p", &starts);
    return none_or_raise(UNLOCKED(OH_HANDLE_CALL(handle, mark_external, starts)));
}

FAST_FUNCTION(operate)
{
    EXPECT_ARGUMENTS(2);
    return oh_operators_call(PyLong_AsLong(given[0]), given[1]);
}

FUNCTION(find_operator)
{
    const char *name;

    return PyArg_ParseTuple(given, "s", &name) ? PyLong_FromLong(oh_operators_find(name)) : NULL;
}

static PyMethodDef functions[] = {
    ROW(set_up),
    ROW(set_up_shortcut),
    ROW(register_kernels),
    ROW(fail_operator),
    ROW(is_nccl_pinned),
    ROW(warn_after),
    ROW(make_address),
    ROW(open),
    ROW(close),
    ROW(publish),
    ROW(check),
    ROW(stop_watchdog),
    ROW(abort),
    ROW(suspend),
    ROW(resume),
    ROW(set_timeout),
    ROW(set_has_hooks),
    ROW(has_failed_call),
    ROW(is_busy),
    ROW(sequence_number),
    ROW(uncount),
    ROW(unfinished),
    ROW(counts),
    ROW(takes),
    ROW(run),
    ROW(run_tensors),
    ROW(all_to_all_v),
    ROW(all_gather_many),
    ROW(reduce_scatter_v),
    ROW(all_reduce_partials),
    ROW(all_reduce_experts),
    ROW(rmsnorm),
    ROW(exchange),
    ROW(external),
    FAST_ROW(operate),
    ROW(find_operator),
    {0},
};

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "onehop._native", .m_size = -1,
                                 .m_methods = functions};

    PyObject *made = PyModule_Create(&module);

    if (made && (PyModule_AddFunctions(made, oh_group_functions) ||
                 PyModule_AddFunctions(made, oh_queue_functions)))
        Py_CLEAR(made);
    return made;
}
