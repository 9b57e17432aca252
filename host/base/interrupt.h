/* For a host language that runs its signal handlers later, and only when it is asked to. */
#ifndef OH_BASE_INTERRUPT_H
#define OH_BASE_INTERRUPT_H

#include <stdbool.h>

/* NULL, or set by an adapter before its first communicator. A CPU call asks it between naps, on the
 * calling thread, and true fails the communicator. */
extern bool (*oh_is_interrupted)(void);

#endif
