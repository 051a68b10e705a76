#include "base/isa.h"

#include <stdatomic.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

static atomic_int limit = FERRY_ISA_COUNT;

static ferry_isa detect(void)
{
#ifdef __x86_64__
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    /* The compiler's run-time library also checks that the registers are saved. */
    if (!__builtin_cpu_supports("avx2") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        (ecx & bit_F16C) == 0)
        return FERRY_ISA_PORTABLE;
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                   __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")
               ? FERRY_ISA_AVX512
               : FERRY_ISA_AVX2;
#else
    return FERRY_ISA_PORTABLE;
#endif
}

ferry_isa ferry_isa_best(void)
{
    /* Asked once, since CPUID traps in a virtual machine. */
    static atomic_int detected = -1;
    if (detected < 0)
        detected = detect();
    const int most = limit;
    return (ferry_isa)(detected < most ? detected : most);
}

void ferry_isa_set_limit(ferry_isa isa)
{
    limit = isa;
}

bool ferry_can_demote(void)
{
#ifdef __x86_64__
    static atomic_int answer = -1;
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    if (answer < 0)
        answer = detect() == FERRY_ISA_AVX512 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
                 (ecx & bit_CLDEMOTE) != 0;
    return answer && ferry_isa_best() == FERRY_ISA_AVX512;
#else
    return false;
#endif
}

const char *ferry_isa_name(ferry_isa isa)
{
    static const char *const names[FERRY_ISA_COUNT] = {"portable", "AVX2", "AVX-512"};
    return names[isa];
}
