#include <Python.h>

#include "adapter/torch/signals.h"

static unsigned long main_thread_id;
static struct {
    PyObject *type, *value, *traceback;
} kept; /* the main thread's */

static bool on_main_thread(void)
{
    return PyThread_get_thread_ident() == main_thread_id;
}

bool oh_signals_keep(void)
{
    if (!on_main_thread() || kept.type)
        return false;
    PyErr_Fetch(&kept.type, &kept.value, &kept.traceback);
    return true;
}

bool oh_signals_run_handlers(void)
{
    if (!on_main_thread())
        return false;
    if (!kept.type) {
        PyGILState_STATE state = PyGILState_Ensure();
        if (PyErr_CheckSignals())
            oh_signals_keep();
        PyGILState_Release(state);
    }
    return kept.type != NULL;
}

void oh_signals_watch(unsigned long main_thread)
{
    main_thread_id = main_thread;
}

bool oh_signals_raise(void)
{
    if (!on_main_thread() || !kept.type)
        return false;
    PyErr_Restore(kept.type, kept.value, kept.traceback);
    kept.type = NULL;
    return true;
}

static int raise_now(void *unused)
{
    (void)unused;
    return oh_signals_raise() ? -1 : 0;
}

bool oh_signals_raise_later(void)
{
    return on_main_thread() && kept.type && Py_AddPendingCall(raise_now, NULL) == 0;
}
