/* A group's asynchronous CPU calls, in order. onehop/work.py says who runs them, and
 * onehop/_native.pyi describes the functions. */
#ifndef OH_ADAPTER_TORCH_QUEUE_H
#define OH_ADAPTER_TORCH_QUEUE_H

#include <Python.h>
#include <stdbool.h>

/* The start of a block from malloc, which the queue frees. */
typedef struct oh_job {
    PyObject *(*run)(struct oh_job *); /* gives any object, or NULL with an exception */
    void (*release)(struct oh_job *);
    struct oh_job *next;
    PyObject *work;
} oh_job;

/* `queue` is a Queue of work.py. It takes over the job, even if it fails, and gives its work. */
PyObject *oh_queue_add(PyObject *queue, oh_job *job, PyObject *outputs);

/* Whether this thread is one that runs the calls that nobody has waited for. */
bool oh_queue_is_own_thread(void);

extern PyMethodDef oh_queue_functions[];

#endif
