#include "base/isa.h"

ferry_isa ferry_isa_best(void)
{
#ifdef __x86_64__
    /* The compiler's run-time library detects once, and checks that the registers are saved. */
    if (__builtin_cpu_supports("avx512f"))
        return FERRY_ISA_AVX512;
    if (__builtin_cpu_supports("avx2"))
        return FERRY_ISA_AVX2;
#endif
    return FERRY_ISA_PORTABLE;
}

const char *ferry_isa_name(ferry_isa isa)
{
    static const char *const names[FERRY_ISA_COUNT] = {"portable", "AVX2", "AVX-512"};
    return names[isa];
}
