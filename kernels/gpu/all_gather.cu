#include "steps.cuh"

template <bool Whole, bool Small>
OH_DEVICE void all_gather(const oh_arguments &args)
{
    run_rounds<Whole, Small>(
        args, args.world_size, [&](Lane &lane, auto input, auto output, uint32_t count) {
            broadcast<Small>(lane, input, count);
            each_vector<Small>(args, count, [&](uint32_t i) {
                collect<8>(lane, i, input.load(i), [&](uint32_t rank, const Vector &v) {
                    output.part(rank, args.bytes).store(i, v);
                });
            });
        });
}

OH_KERNEL(all_gather_any, all_gather<false, false>)
OH_KERNEL(all_gather_whole, all_gather<true, false>)
OH_KERNEL(all_gather_small, all_gather<true, true>)
