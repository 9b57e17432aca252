#include "kernels/cpu/kernels.h"

#include "base/error.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool has_f16c(void)
{
    unsigned eax, ebx, ecx, edx;

    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

static const oh_cpu_kernels *runnable(oh_isa isa)
{
#ifdef __x86_64__
    __builtin_cpu_init();
    if (isa == OH_ISA_AVX512 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
        return &oh_cpu_avx512;
    if (isa == OH_ISA_AVX2 && __builtin_cpu_supports("avx2") && has_f16c())
        return &oh_cpu_avx2;
#elif defined(__aarch64__)
    if (isa == OH_ISA_NEON)
        return &oh_cpu_neon;
#endif
    return isa == OH_ISA_SCALAR ? &oh_cpu_scalar : NULL;
}

onehop_status oh_cpu_select(oh_isa isa, const oh_cpu_kernels **kernels)
{
    *kernels = runnable(isa);
    for (oh_isa widest = OH_ISA_AVX512; isa == OH_ISA_AUTO && !*kernels; widest--)
        *kernels = runnable(widest);
    if (!*kernels)
        return oh_fail(ONEHOP_ERR_UNSUPPORTED, "ONEHOP_CPU_ISA is %s, which this CPU lacks",
                       isa == OH_ISA_NEON   ? "neon"
                       : isa == OH_ISA_AVX2 ? "avx2"
                                            : "avx512");
    return ONEHOP_OK;
}
