#include "steps.cuh"

template <class Reducer, bool Whole, bool Small>
OH_DEVICE void reduce_scatter(const oh_arguments &args)
{
    run_rounds<Whole, Small>(args, 1, [&](Lane &lane, auto input, auto output, uint32_t count) {
        auto load = [&](uint32_t rank, uint32_t i) { return input.part(rank, args.bytes).load(i); };
        each_vector<Small>(args, count, [&](uint32_t i) {
            scatter<Reducer::batch>(lane, i, [&](uint32_t peer) { return load(peer, i); });
        });
        each_vector<Small>(args, count, [&](uint32_t i) {
            Vector result = reduce<Reducer>(lane, i, load(args.rank, i));
            if (!lane.has_failed())
                output.store(i, result);
        });
    });
}

OH_DEFINE_REDUCING_KERNELS(reduce_scatter, reduce_scatter)
