#include "base/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <stdatomic.h>
#endif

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

bool ferry_can_demote(void)
{
#ifdef __x86_64__
    /* Asked once, since CPUID traps in a virtual machine. */
    static atomic_int answer = -1;
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    if (answer < 0)
        answer = ferry_isa_best() == FERRY_ISA_AVX512 &&
                 __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ecx & bit_CLDEMOTE) != 0;
    return answer;
#else
    return false;
#endif
}

const char *ferry_isa_name(ferry_isa isa)
{
    static const char *const names[FERRY_ISA_COUNT] = {"portable", "AVX2", "AVX-512"};
    return names[isa];
}
