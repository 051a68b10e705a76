/* Which vector instructions the host loops use. */
#ifndef FERRY_BASE_ISA_H
#define FERRY_BASE_ISA_H

#include <stdbool.h>

/* Those of this architecture. A CPU that has one has all before it. */
typedef enum ferry_isa {
    FERRY_ISA_PORTABLE,
#if defined(__x86_64__)
    FERRY_ISA_AVX2,
    FERRY_ISA_AVX512,
#elif defined(__aarch64__)
    FERRY_ISA_NEON,
#endif
    FERRY_ISA_COUNT,
} ferry_isa;

/* What every CPU of this architecture has, and so what the compiler uses in portable code. */
#ifdef __aarch64__
#define FERRY_ISA_BASELINE FERRY_ISA_NEON
#else
#define FERRY_ISA_BASELINE FERRY_ISA_PORTABLE
#endif

/* The best that both the CPU and the operating system support. */
ferry_isa ferry_isa_best(void);

/* For tests: limits what ferry_isa_best() returns. FERRY_ISA_COUNT removes the limit. */
void ferry_isa_set_limit(ferry_isa isa);

/* Whether CLDEMOTE can move a line to the shared cache, as on Xeons since Sapphire Rapids. */
bool ferry_can_demote(void);

const char *ferry_isa_name(ferry_isa isa);

#endif
