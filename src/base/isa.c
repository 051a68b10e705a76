#include "base/isa.h"

#include <stdatomic.h>

#ifdef __x86_64__
#include <cpuid.h>

/* The feature bits in ECX of a CPUID leaf, or 0 if the CPU has no such leaf. */
static unsigned features_of(unsigned leaf)
{
    unsigned unused = 0;
    unsigned ecx = 0;
    return __get_cpuid_count(leaf, 0, &unused, &unused, &ecx, &unused) ? ecx : 0;
}
#endif

static atomic_int limit = FERRY_ISA_COUNT;

static ferry_isa detect(void)
{
#ifdef __x86_64__
    /* The compiler's run-time library also checks that the operating system saves the registers. */
    if (!__builtin_cpu_supports("avx2") || (features_of(1) & bit_F16C) == 0)
        return FERRY_ISA_PORTABLE;
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                   __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")
               ? FERRY_ISA_AVX512
               : FERRY_ISA_AVX2;
#else
    return FERRY_ISA_BASELINE;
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
    if (answer < 0)
        answer = (features_of(7) & bit_CLDEMOTE) != 0;
    return answer && ferry_isa_best() == FERRY_ISA_AVX512;
#else
    return false;
#endif
}

const char *ferry_isa_name(ferry_isa isa)
{
    static const char *const names[FERRY_ISA_COUNT] = {
        [FERRY_ISA_PORTABLE] = "portable",
#if defined(__x86_64__)
        [FERRY_ISA_AVX2] = "AVX2",
        [FERRY_ISA_AVX512] = "AVX-512",
#elif defined(__aarch64__)
        [FERRY_ISA_NEON] = "NEON",
#endif
    };
    return names[isa];
}
