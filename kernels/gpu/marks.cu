// One block on either side of a call of NCCL's, in a graph too. They let the host count the call
// and see it stall, and keep an aborted one from leaving plausible numbers.
#include <stddef.h>

#include "span.cuh"

extern "C" __global__ void oh_mark_start(uint64_t marks)
{
    ptx::push(marks + offsetof(oh_marks, inside), 1u);
}

// `bytes` is 0 unless the output is floating-point.
extern "C" __global__ void oh_mark_end(uint64_t marks, uint64_t output, uint64_t bytes)
{
    static_assert(sizeof(oh_marks) == sizeof(Vector) && offsetof(oh_marks, calls) == 8);
    bool stopped = false;

    if (threadIdx.x == 0) {
        const Vector seen = ptx::poll(marks);
        stopped = seen.words[0];
        ptx::push(marks + offsetof(oh_marks, inside), 0u);
        ptx::push_count(marks + offsetof(oh_marks, calls),
                        (static_cast<uint64_t>(seen.words[3]) << 32 | seen.words[2]) + 1);
    }
    if (__syncthreads_or(stopped))
        fill_with_nan(output, bytes);
}
