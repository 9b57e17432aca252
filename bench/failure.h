/* Telling the user why a rank failed. No rank can count on another having the same fault. */
#ifndef BENCH_FAILURE_H
#define BENCH_FAILURE_H

#include "bench/options.h"

/* For a process that is not one rank of several. */
#define BENCH_NO_RANK (-1)

/* Prints a line on stderr, with the rank. */
void bench_say(int rank, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Prints the error, unless it is another rank's that all were told of: that rank prints it, and
 * the result is false. */
bool bench_tell(int rank, const char *error);

/* bench_parse_options for a rank other than 0: it prints no help, and its errors name the rank. */
void bench_parse_options_as(int rank, int argc, char **argv, bench_options *options);

#endif
