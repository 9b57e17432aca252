/* The interpreter's lock guards the queue. Our own thread looks at it without that lock, so that it
 * does not slow a program that waits for its calls at once. */
#include "adapter/torch/queue.h"

#include <time.h>

#include "adapter/torch/extension.h"

#define SHORTEST_TICK_NS 1000000L
#define LONGEST_TICK_NS 8000000L
#define IDLE_TICKS 16       /* after which our thread sleeps until a call is added */
#define SIGNALS_NS 50000000 /* how often a thread that waits for another looks for Ctrl-C */

#define NAMES(X) X(native) X(_queue) X(_number) X(_outputs) X(_error) X(_listeners) X(notify)
#define MEMBER(name) PyObject *name;

static struct {
    NAMES(MEMBER)
} names;

typedef struct {
    oh_handle *handle; /* may be NULL */
    PyObject *work_class;
    oh_job *first, *last; /* the first may be running */
    _Atomic uint64_t added, ended;
    unsigned long runner; /* the thread that is running the first, or 0 */
    int waiters;          /* for that thread */
    sem_t call_has_ended;
    atomic_bool is_asleep, is_urgent;
    sem_t wake_up;
} call_queue;

static void free_queue(PyObject *capsule)
{
    call_queue *queue = PyCapsule_GetPointer(capsule, NULL);

    if (queue->handle)
        oh_handle_release(queue->handle);
    Py_DecRef(queue->work_class);
    free(queue);
}

FUNCTION(new_queue)
{
    oh_handle *handle = NULL;
    PyObject *work_class;

#define INTERN(name) names.name = PyUnicode_InternFromString(#name);
    if (!names.notify) {
        NAMES(INTERN)
    }
    if (PyErr_Occurred() || !PyArg_ParseTuple(given, "O|O&", &work_class, CAPSULE(handle)))
        return NULL;
    call_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return PyErr_NoMemory();
    queue->handle = handle;
    if (handle)
        handle->holders++;
    Py_IncRef(queue->work_class = work_class);
    sem_init(&queue->call_has_ended, 0, 0);
    sem_init(&queue->wake_up, 0, 0);
    return PyCapsule_New(queue, NULL, free_queue);
}

/* Adding */

static void free_job(oh_job *job)
{
    job->release(job);
    Py_DecRef(job->work);
    free(job);
}

static void tell_handle(const call_queue *queue)
{
    if (queue->handle)
        atomic_store_explicit(&queue->handle->queued, queue->first != NULL, memory_order_release);
}

PyObject *oh_queue_add(PyObject *owner, oh_job *job, PyObject *outputs)
{
    PyObject *capsule = outputs ? PyObject_GetAttr(owner, names.native) : NULL;
    call_queue *queue = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;

    Py_DecRef(capsule);
    PyObject *work = job->work = queue ? PyObject_CallNoArgs(queue->work_class) : NULL;
    PyObject *number = work ? PyLong_FromUnsignedLongLong(queue->added + 1) : NULL;
    const bool is_ready = number && !PyObject_SetAttr(work, names._number, number) &&
                          !PyObject_SetAttr(work, names._queue, owner) &&
                          !PyObject_SetAttr(work, names._outputs, outputs);
    Py_DecRef(number);
    if (!is_ready) {
        free_job(job);
        return NULL;
    }
    job->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = job;
    queue->last = job;
    queue->added++;
    tell_handle(queue);
    if (queue->is_asleep && atomic_exchange(&queue->is_asleep, false))
        sem_post(&queue->wake_up);
    Py_IncRef(work);
    return work;
}

typedef struct {
    oh_job job;
    PyObject *function;
} python_job;

static PyObject *call_function(oh_job *job)
{
    return PyObject_CallNoArgs(((python_job *)job)->function);
}

static void release_function(oh_job *job)
{
    Py_DecRef(((python_job *)job)->function);
}

FUNCTION(add_job)
{
    PyObject *owner, *function, *outputs;

    if (!PyArg_ParseTuple(given, "OOO", &owner, &function, &outputs))
        return NULL;
    python_job *job = malloc(sizeof *job);
    if (!job)
        return PyErr_NoMemory();
    Py_IncRef(function);
    *job = (python_job){{.run = call_function, .release = release_function}, function};
    return oh_queue_add(owner, &job->job, outputs);
}

/* Running */

/* False if the time passed. */
static bool wait_at_most(sem_t *semaphore, long nanoseconds)
{
    struct timespec until;

    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += nanoseconds;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    return sem_timedwait(semaphore, &until) == 0;
}

/* Moves a job's exception to its work. One such as KeyboardInterrupt is for the thread instead, and
 * is given back. */
static PyObject *keep_failure(PyObject *work)
{
    const bool is_ordinary = PyErr_ExceptionMatches(PyExc_Exception);
    PyObject *type, *error, *traceback;

    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_DecRef(type);
    Py_DecRef(traceback);
    PyObject *kept = is_ordinary ? error
                                 : PyObject_CallFunction(oh_error_class, "s",
                                                         "onehop: this rank was interrupted");
    if (!kept || PyObject_SetAttr(work, names._error, kept))
        PyErr_Clear();
    Py_DecRef(kept);
    return is_ordinary ? NULL : error;
}

static void notify(PyObject *work)
{
    PyObject *listeners = PyObject_GetAttr(work, names._listeners);

    if (listeners && PyObject_IsTrue(listeners))
        Py_DecRef(PyObject_CallMethodObjArgs(work, names.notify, NULL));
    Py_DecRef(listeners);
}

/* These two give false, with an exception, if this thread must stop waiting. */

static bool run_first(call_queue *queue)
{
    oh_job *job = queue->first;

    queue->runner = PyThread_get_thread_ident();
    PyObject *result = job->run(job);
    PyObject *interruption = result ? NULL : keep_failure(job->work);
    Py_DecRef(result);
    queue->first = job->next;
    queue->ended++;
    queue->runner = 0;
    tell_handle(queue);
    for (; queue->waiters; queue->waiters--)
        sem_post(&queue->call_has_ended);

    notify(job->work); /* Only now, since a callback may wait for another call. */
    free_job(job);
    if (interruption)
        PyErr_SetObject((PyObject *)Py_TYPE(interruption), interruption);
    Py_DecRef(interruption);
    return !PyErr_Occurred();
}

static bool wait_for_runner(call_queue *queue)
{
    const uint64_t ended = queue->ended;

    if (queue->runner == PyThread_get_thread_ident()) {
        PyErr_SetString(oh_error_class, "onehop: a signal's handler called it in another call");
        return false;
    }
    queue->waiters++;
    if (!UNLOCKED(wait_at_most(&queue->call_has_ended, SIGNALS_NS)) && ended == queue->ended)
        queue->waiters--;
    return !PyErr_CheckSignals();
}

FAST_FUNCTION(finish)
{
    EXPECT_ARGUMENTS(2);
    call_queue *queue = PyCapsule_GetPointer(given[0], NULL);
    const uint64_t last = given[1] == Py_None ? UINT64_MAX : PyLong_AsUnsignedLongLong(given[1]);

    if (PyErr_Occurred())
        return NULL;
    while (queue->first && queue->ended < last) {
        if (queue->runner ? wait_for_runner(queue) : run_first(queue))
            continue;
        /* Ctrl-C ends the call, whichever thread was running it. */
        if (queue->handle)
            oh_handle_abort(queue->handle);
        return NULL;
    }
    Py_RETURN_NONE;
}

#define PARSE_QUEUE                                                                                \
    call_queue *queue;                                                                             \
    if (!PyArg_ParseTuple(given, "O&", CAPSULE(queue)))                                            \
    return NULL

FUNCTION(ended_calls)
{
    PARSE_QUEUE;
    return PyLong_FromUnsignedLongLong(queue->ended);
}

FUNCTION(waiting_works)
{
    PARSE_QUEUE;
    PyObject *works = PyList_New(0);
    for (const oh_job *job = queue->first; works && job; job = job->next)
        if (PyList_Append(works, job->work))
            Py_CLEAR(works);
    return works;
}

/* Our own thread */

static _Thread_local bool is_own_thread;

bool oh_queue_is_own_thread(void)
{
    return is_own_thread;
}

FUNCTION(wake_thread)
{
    PARSE_QUEUE;
    if (!atomic_exchange(&queue->is_urgent, true))
        sem_post(&queue->wake_up);
    Py_RETURN_NONE;
}

/* Each look takes a core from the program for a moment. So looks grow rarer for as long as the
 * program waits for all its calls itself: a tick is about 2% of that time. */
static onehop_status wait_until_overdue(call_queue *queue)
{
    long tick = SHORTEST_TICK_NS;

    for (int idle = 0; !atomic_exchange(&queue->is_urgent, false);) {
        const uint64_t added = queue->added;
        if (wait_at_most(&queue->wake_up, tick))
            continue;
        if (queue->ended < added)
            break;
        tick += tick < LONGEST_TICK_NS ? tick / 50 : 0;
        idle = queue->added == added ? idle + 1 : 0;
        if (idle >= IDLE_TICKS) {
            idle = 0;
            queue->is_asleep = true;
            if (queue->added == added && !queue->is_urgent)
                sem_wait(&queue->wake_up);
        }
    }
    return ONEHOP_OK;
}

FUNCTION(await_overdue)
{
    PARSE_QUEUE;
    is_own_thread = true;
    return none_or_raise(UNLOCKED(wait_until_overdue(queue)));
}

PyMethodDef oh_queue_functions[] = {
    ROW(new_queue),     ROW(add_job),     FAST_ROW(finish),   ROW(ended_calls),
    ROW(waiting_works), ROW(wake_thread), ROW(await_overdue), {0},
};
