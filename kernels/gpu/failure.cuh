// How a wait ends when the data never comes.
#pragma once

#include <stddef.h>

#include "span.cuh"

#define OH_MAILBOX(args, field) ((args).mailbox + offsetof(oh_mailbox, field))

OH_DEVICE uint64_t failed_flag(const oh_arguments &args)
{
    return args.states + offsetof(oh_lane_states, failed);
}

OH_DEVICE Vector as_vector(const oh_header &header)
{
    return {{header.words[0], header.words[1], header.words[2], header.words[3]}};
}

// Both fail the communicator. The first thread to do so tells the host why.
OH_DEVICE void record_failure(const oh_arguments &args, uint32_t cause, uint32_t peer)
{
    if (!ptx::exchange_on_device(failed_flag(args), OH_FAILED))
        ptx::push(OH_MAILBOX(args, failure), cause | peer << 8);
}

OH_DEVICE void record_mismatch(const oh_arguments &args, uint32_t peer, const Vector &theirs)
{
    if (ptx::exchange_on_device(failed_flag(args), OH_FAILED))
        return;
    ptx::push(OH_MAILBOX(args, ours), as_vector(args.header));
    ptx::push(OH_MAILBOX(args, theirs), theirs);
    ptx::fence_system();
    ptx::push(OH_MAILBOX(args, failure), OH_CAUSE_MISMATCH | peer << 8);
}

// The slow side of one wait. Reading the mailbox crosses PCIe and blinds the poll meanwhile, so it
// is looked at only once the wait is long.
class Patience
{
    static constexpr uint32_t fast_tries = 32;
    static constexpr uint32_t look_interval_ns = 1000000;

    uint32_t tries = 0;
    uint32_t last_look = 0;
    uint64_t waited_ns = 0;
    uint32_t suspects = 0;

  public:
    // Counts a try that failed, and says whether a look is due.
    OH_DEVICE bool is_due()
    {
        if (tries < fast_tries) {
            tries++;
            return false;
        }
        uint32_t now = ptx::nanoseconds();
        uint32_t elapsed = tries == fast_tries ? 0 : now - last_look;
        bool due = elapsed >= look_interval_ns;
        if (due || tries == fast_tries) {
            tries = fast_tries + 1;
            waited_ns += elapsed;
            last_look = now;
        }
        return due;
    }

    // Whether to go on waiting for the ranks `first` + each bit of `missing`. A departure or the
    // deadline only makes a suspect: it is blamed if it is still missing at the next look, since it
    // may have pushed between our poll and this one.
    OH_DEVICE bool look(const oh_arguments &args, uint32_t first, uint32_t missing,
                        uint32_t timeouts = 1)
    {
        if (ptx::load_on_device(failed_flag(args)))
            return false;
        bool stopped = ptx::poll_word(OH_MAILBOX(args, stop));
        uint32_t left = ptx::acquire_word(OH_MAILBOX(args, left) + first / 32 * 4) >> first % 32;
        uint32_t blamed = suspects & missing;
        if (stopped || blamed) {
            uint32_t cause = stopped         ? OH_CAUSE_STOPPED
                             : blamed & left ? OH_CAUSE_PEER_LOST
                                             : OH_CAUSE_TIMEOUT;
            record_failure(args, cause,
                           stopped ? 0 : first + __ffs(blamed & left ? blamed & left : blamed) - 1);
            return false;
        }
        if (timeouts == 1 && waited_ns > args.warn_ns)
            ptx::push(OH_MAILBOX(args, late), first + __ffs(missing));
        suspects = waited_ns / timeouts > args.timeout_ns ? missing : missing & left;
        return true;
    }
};
