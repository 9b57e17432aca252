// One block before and one after each call of NCCL's, in a graph too. They let the host count the
// call and see it stall, and keep an aborted one from leaving plausible numbers.
#include <stddef.h>

#include "marks.h"
#include "span.cuh"

#define MARK(field) (args.marks + offsetof(oh_marks, field))

// A refused call gives NCCL nothing. It waits here until the host has heard that every rank has
// refused it, or else NCCL would pair this rank's next call with the peers' present one.
extern "C" __global__ void oh_mark_start(oh_mark_arguments args)
{
    ptx::push_count(MARK(signature_count), args.signature_count);
    ptx::push(MARK(signature_kind), args.signature_kind);
    ptx::push(MARK(running), 1u);
    if (!args.is_refused)
        return;
    const uint32_t number = ptx::poll_word(MARK(ended)) + 1;
    while (ptx::poll_word(MARK(released)) != number && !ptx::poll_word(MARK(stop)))
        continue;
}

// A host that is stopped cannot pass on a peer's failure, while its GPU runs on and may take what
// an aborted peer sends for data. So a call ends only under a lease, which a running host keeps
// fresh.
OH_DEVICE bool has_lease(const oh_mark_arguments &args)
{
    const uint32_t lease = ptx::poll_word(MARK(lease));
    const uint32_t now = ptx::nanoseconds() >> OH_TICK_SHIFT;

    ptx::push(MARK(clock), now);
    return lease - now < OH_LONGEST_LEASE_TICKS;
}

extern "C" __global__ void oh_mark_end(oh_mark_arguments args)
{
    static_assert(offsetof(oh_marks, ended) == 4 && offsetof(oh_marks, calls) == 8);
    bool stopped = false;

    if (threadIdx.x == 0) {
        const Vector seen = ptx::poll(args.marks);
        const uint64_t calls = static_cast<uint64_t>(seen.words[3]) << 32 | seen.words[2];
        for (stopped = seen.words[0]; !has_lease(args) && !stopped;) {
            ptx::sleep(100000);
            stopped = ptx::poll_word(MARK(stop));
        }
        ptx::push(MARK(running), 0u);
        ptx::push(MARK(ended), seen.words[1] + 1);
        ptx::push_count(MARK(calls), calls + !args.is_refused);
    }
    if (!__syncthreads_or(stopped))
        return;
    OH_NO_UNROLL
    for (int i = 0; i < ONEHOP_MAX_TENSORS; i++)
        fill(args.outputs[i], args.output_bytes[i], args.poison);
    if (threadIdx.x == 0) {
        ptx::push(MARK(result_lost), 1u);
        ptx::fence_system();
        hold_while(MARK(hold));
    }
}
