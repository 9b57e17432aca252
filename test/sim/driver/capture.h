/* Stream capture. */
#ifndef SIM_CAPTURE_H
#define SIM_CAPTURE_H

#include "stream.h"

/* Appends a node to a capturing stream. Takes the payload. */
CUresult capture_add(struct stream *stream, struct work work);

/* For a stream that is going away. A capture that began in it is discarded. */
void capture_leave(struct stream *stream);

/* Invalidates the captures in a context's streams, and returns whether there were any. */
bool capture_invalidate_streams(const struct context *context, bool only_blocking);

/* Fails, and invalidates them, if captures forbid this thread to allocate or synchronise. */
CUresult capture_check_unsafe_call(void);

#endif
