#include "bench/matrix.h"

#include <stdlib.h>
#include <string.h>

/* 4 MiB of weights push a call's buffers out of a core's own caches. */
#define SIDE 1024

struct bench_matrix {
    float weights[SIDE][SIDE];
    float row[SIDE], product[SIDE];
};

bench_matrix *bench_matrix_create(void)
{
    bench_matrix *self = malloc(sizeof *self);

    for (int i = 0; self && i < SIDE; i++) {
        self->row[i] = 1;
        for (int j = 0; j < SIDE; j++)
            self->weights[i][j] = 1;
    }
    return self;
}

void bench_matrix_multiply(bench_matrix *self)
{
    memset(self->product, 0, sizeof self->product);
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++)
            self->product[j] += self->row[i] * self->weights[i][j];
}
