/* The two things that any library must do for a call between two ranks, each in a bare loop. */
#ifndef COMPARE_BARE_H
#define COMPARE_BARE_H

#include "bench/compare/work.h"

/* Collective. */
void share_memory(void);
void free_shared_memory(void);

/* These change one word of each line that must cross, in 4 or 8 streams, and compute nothing. */
void cross_in_4_streams(const work *job);
void cross_in_8_streams(const work *job);
/* Reads the input and writes the output, with no peer. */
void copy_alone(const work *job);

#endif
