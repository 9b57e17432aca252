/* The work that --compute does between calls: a row times a square matrix, as in a decode step. */
#ifndef BENCH_MATRIX_H
#define BENCH_MATRIX_H

typedef struct bench_matrix bench_matrix;

/* NULL if there is no memory. The caller frees it. */
bench_matrix *bench_matrix_create(void);

void bench_matrix_multiply(bench_matrix *self);

#endif
