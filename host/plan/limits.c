/* The cost model: a call takes a fixed time, plus the bytes that a rank receives over the link's
 * bandwidth. It is a fit to other projects' published figures, which docs/planner.md lists. */
#include "plan/limits.h"

#include <sys/param.h>

/* Nothing of ours has been timed across a link, so a call is ours only if it would still win at
 * this many times its modelled time. */
#define DOUBT 2.0

/* No figure covers more ranks than this without NVLink. */
#define MOST_PCIE_RANKS 8

typedef struct {
    double first_us, second_us; /* ours: a call of one shot, and what a second adds */
    double bytes_per_us;
    double nccl_us, nccl_bytes_per_us;
} costs;

static double nccl_fixed_us(int world_size)
{
    /* A ring's steps; past 8 ranks, a tree's way up and down. */
    int steps = MIN(world_size - 1, 7);
    for (int reach = 8; reach < world_size; reach *= 2)
        steps += 2;
    return 4.1 + 2.3 * steps;
}

static costs nvlink_costs(const oh_machine *machine)
{
    int architecture = machine->architecture;
    double bandwidth = architecture >= 100  ? 720e3
                       : architecture >= 90 ? 360e3
                       : architecture == 80 ? 240e3
                                            : 96e3;
    /* Peers are polled eight at a time. */
    int batches = howmany(machine->world_size, 8);

    /* Without a switch, a pair has only some of a GPU's links. */
    if (machine->link == OH_LINK_NVLINK)
        bandwidth /= 2;
    return (costs){1.6 + 0.8 * batches, 1.92, bandwidth, nccl_fixed_us(machine->world_size),
                   bandwidth};
}

static costs pcie_costs(const oh_machine *machine)
{
    int architecture = machine->architecture;
    double bandwidth = architecture >= 90 ? 36e3 : architecture >= 80 ? 18e3 : 9e3;
    double nccl_us = 1.7 * nccl_fixed_us(machine->world_size);

    /* Through host memory a poll crosses the link too, and so does a clear. */
    if (machine->link == OH_LINK_HOST)
        return (costs){4.2, 4.2, bandwidth / 2, nccl_us, bandwidth};
    return (costs){2.8, 2.8, bandwidth, nccl_us, bandwidth};
}

static size_t whole_kib(double bytes)
{
    return (size_t)(bytes / 1024) * 1024;
}

/* The size at which NCCL catches up with an algorithm, given what each receives per byte of it. */
static size_t break_even(const costs *cost, double fixed_us, double ours, double theirs)
{
    double bytes = (cost->nccl_us - DOUBT * fixed_us) /
                   (DOUBT * ours / cost->bytes_per_us - theirs / cost->nccl_bytes_per_us);

    return bytes > 0 ? whole_kib(bytes) + 1024 : 0;
}

oh_limits oh_fit_limits(const oh_machine *machine)
{
    const bool has_nvlink = machine->link <= OH_LINK_NVLINK;
    const costs cost = has_nvlink ? nvlink_costs(machine) : pcie_costs(machine);
    const double peers = machine->world_size - 1;
    const double ring = 2 * peers / machine->world_size;
    oh_limits limits = {SIZE_MAX, {0}};

    if (machine->world_size > 2)
        limits.one_shot_bytes = whole_kib(cost.second_us * cost.bytes_per_us / (peers - ring));
    if (machine->link == OH_LINK_SAME_GPU) {
        oh_keep_every_call(&limits);
    } else if (has_nvlink ||
               (machine->link != OH_LINK_NONE && machine->world_size <= MOST_PCIE_RANKS)) {
        size_t one_shot = break_even(&cost, cost.first_us, peers, ring);
        size_t two_shot = break_even(&cost, cost.first_us + cost.second_us, ring, ring);
        limits.fallback_bytes[OH_LIMIT_ALL_REDUCE] =
            one_shot > limits.one_shot_bytes ? MAX(two_shot, limits.one_shot_bytes) : one_shot;
        limits.fallback_bytes[OH_LIMIT_GATHER] = break_even(&cost, cost.first_us, peers, peers);
        limits.fallback_bytes[OH_LIMIT_SCATTER] = limits.fallback_bytes[OH_LIMIT_GATHER];
    }
    return limits;
}

void oh_force_algorithm(oh_limits *limits, oh_algorithm algorithm)
{
    if (algorithm != OH_ALGORITHM_AUTO)
        limits->one_shot_bytes = algorithm == OH_ALGORITHM_ONE_SHOT ? SIZE_MAX : 0;
}

void oh_keep_every_call(oh_limits *limits)
{
    for (int limit = 0; limit < OH_LIMITS; limit++)
        limits->fallback_bytes[limit] = SIZE_MAX;
}

bool oh_keeps_every_call(const oh_limits *limits)
{
    for (int limit = 0; limit < OH_LIMITS; limit++)
        if (limits->fallback_bytes[limit] != SIZE_MAX)
            return false;
    return true;
}
