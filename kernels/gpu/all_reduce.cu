#include "steps.cuh"

template <class Reducer, bool Whole, bool Small>
OH_DEVICE void all_reduce_one_shot(const oh_arguments &args)
{
    run_rounds<Whole, Small>(args, 1, [](Lane &lane, auto input, auto output, uint32_t count) {
        one_shot<Reducer, Small>(lane, input, output, count);
    });
}

template <class Reducer, bool Whole, bool Small>
OH_DEVICE void all_reduce_two_shot(const oh_arguments &args)
{
    run_rounds<Whole, Small>(args, 1, [](Lane &lane, auto input, auto output, uint32_t count) {
        two_shot<Reducer, Small>(lane, input, output, count);
    });
}

OH_DEFINE_REDUCING_KERNELS(one_shot, all_reduce_one_shot)
OH_DEFINE_REDUCING_KERNELS(two_shot, all_reduce_two_shot)
