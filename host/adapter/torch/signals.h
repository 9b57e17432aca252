/* Ctrl-C during a wait. The main thread runs Python's signal handlers while it waits. If one
 * raises, the call fails, and the exception is kept until Python can be given it. */
#ifndef OH_ADAPTER_TORCH_SIGNALS_H
#define OH_ADAPTER_TORCH_SIGNALS_H

#include <stdbool.h>

/* True if a handler has raised, so that the wait must end. */
bool oh_signals_run_handlers(void);

/* These need the interpreter's lock. */
void oh_signals_watch(unsigned long main_thread);
/* Takes the exception that is set, and keeps it; false, and leaves it, on any other thread. */
bool oh_signals_keep(void);
/* Sets the kept exception, if this thread has one. */
bool oh_signals_raise(void);

/* The same from an operator, whose own exceptions can only be RuntimeErrors: the kept one is raised
 * as soon as the operator has returned. Needs no lock. */
bool oh_signals_raise_later(void);

#endif
