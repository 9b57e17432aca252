/* Numbers and names as people type them. Each ends the program with a usage error that names the
 * cause. Names ignore letter case, spaces, '-' and '_'. */
#ifndef BENCH_WORDS_H
#define BENCH_WORDS_H

#include <argp.h>

#include "bench/options.h"

size_t bench_number(struct argp_state *state, const char *flag, const char *text, size_t least,
                    size_t most);
size_t bench_bytes(struct argp_state *state, const char *flag, const char *text);

bool bench_is_collective(const char *text);
oh_collective bench_collective_named(struct argp_state *state, const char *text);
onehop_dtype bench_dtype_named(struct argp_state *state, const char *text);
onehop_op bench_op_named(struct argp_state *state, const char *text);
bench_device_kind bench_device_named(struct argp_state *state, const char *text);

#endif
