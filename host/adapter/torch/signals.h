/* Ctrl-C during a wait. The main thread runs Python's signal handlers between its naps. If one
 * raises, the call fails, and the exception is kept until Python can be given it. */
#ifndef OH_ADAPTER_TORCH_SIGNALS_H
#define OH_ADAPTER_TORCH_SIGNALS_H

#include <stdbool.h>

/* A communicator's wait hook. */
int oh_signals_run_handlers(void *unused);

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
