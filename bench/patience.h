/* The bound on a wait in the benchmark's own kernels. For both C and CUDA. */
#ifndef BENCH_PATIENCE_H
#define BENCH_PATIENCE_H

#include <stdint.h>

typedef struct {
    uint64_t nanoseconds;
    uint64_t expired; /* the address of a word in mapped host memory; once set, no wait lasts */
} bench_patience;

#ifdef __CUDACC__
#include "ptx.cuh"

// Spins until `done()`, or until patience ends here or in an earlier wait.
template <class Done>
OH_DEVICE void bench_wait(const bench_patience &patience, Done done)
{
    uint64_t start = 0;
    for (uint32_t spins = 1; !done(); spins++) {
        if (spins % 1024)
            continue;
        uint64_t now = ptx::nanoseconds();
        start = start ? start : now;
        if (now - start > patience.nanoseconds || ptx::poll_word(patience.expired)) {
            ptx::push(patience.expired, 1U);
            return;
        }
    }
}
#else
#include "onehop.h"

static inline bench_patience bench_make_patience(int64_t timeout_ms, uint64_t expired)
{
    return (bench_patience){
        timeout_ms == ONEHOP_FOREVER ? UINT64_MAX : (uint64_t)timeout_ms * 1000000, expired};
}
#endif

#endif
