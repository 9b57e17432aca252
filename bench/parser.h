/* What the parts of the command-line parser share. Each ends the program on a usage error. */
#ifndef BENCH_PARSER_H
#define BENCH_PARSER_H

#include <argp.h>

#include "bench/options.h"

/* What a word that is no option belongs to. */
typedef enum { BENCH_NEXT_COLLECTIVE, BENCH_NEXT_SIZE, BENCH_NEXT_TUNING_FILE } bench_next_word;

/* argp's `input`. */
typedef struct {
    bench_options *options;
    bench_next_word next;
    const char *list; /* "--tokens" or "--elements", once one has been given */
    size_t min_bytes, max_bytes, factor;
    bool element_list;
    /* A flag that was given, for each of the two ways of timing. */
    const char *batch_flag, *single_flag;
} bench_parser;

void bench_start_list(struct argp_state *state, const char *flag, bench_unit unit,
                      const char *text);
void bench_add_sizes(struct argp_state *state, const char *text);

/* After the last word: each fills in defaults, and refuses flags that do not go together. */
void bench_settle_modes(struct argp_state *state);
void bench_settle_sizes(struct argp_state *state);

#endif
