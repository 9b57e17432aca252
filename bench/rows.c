#include "bench/options.h"

#include <sys/param.h>

bench_row bench_make_row(const bench_options *options, oh_collective collective, int world_size,
                         size_t size)
{
    bench_row row = {.shape = {0, collective, .dtype = options->dtype}, .elements = size};

    if (options->unit == BENCH_TOKENS) {
        row.tokens = roundup(size, world_size);
        row.elements = row.tokens * options->hidden_size;
    }
    if (collective == BENCH_RMSNORM) {
        row.elements = roundup(row.elements, options->hidden_size);
        row.shape.count = row.tokens = row.elements / options->hidden_size;
        row.shape.collective = OH_ALL_REDUCE;
        row.shape.hidden_size = options->hidden_size;
    } else {
        size_t shards = oh_is_sharded(collective) ? world_size : 1;
        row.elements = roundup(row.elements, shards);
        row.shape.count = row.elements / shards;
        if (collective != OH_ALL_GATHER)
            row.shape.op = options->op;
    }
    row.bytes = row.elements * oh_dtype_bytes(options->dtype);
    return row;
}

int bench_make_rows(const bench_options *options, oh_collective collective, int world_size,
                    bench_row rows[BENCH_MAX_SIZES])
{
    int count = 0;

    for (int i = 0; i < options->size_count; i++) {
        bench_row row = bench_make_row(options, collective, world_size, options->sizes[i]);
        int same = 0;
        while (same < count && rows[same].elements != row.elements)
            same++;
        if (same == count)
            rows[count++] = row;
    }
    return count;
}
