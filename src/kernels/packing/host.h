/* Packing on one thread of the host. Every instruction set gives the same bytes. */
#ifndef FERRY_KERNELS_PACKING_HOST_H
#define FERRY_KERNELS_PACKING_HOST_H

#include "base/isa.h"
#include "kernels/packing/segment.h"

/* On the host, FERRY_PACK also measures, so it needs no FERRY_MEASURE before it. */
void ferry_portable_code_segment(ferry_segment_step step, const ferry_segment *segment);
void ferry_avx2_code_segment(ferry_segment_step step, const ferry_segment *segment);
void ferry_avx512_code_segment(ferry_segment_step step, const ferry_segment *segment);
void ferry_neon_code_segment(ferry_segment_step step, const ferry_segment *segment);

static inline void ferry_code_segment(ferry_isa isa, ferry_segment_step step,
                                      const ferry_segment *segment)
{
#if defined(__x86_64__)
    if (isa != FERRY_ISA_PORTABLE) {
        (isa == FERRY_ISA_AVX2 ? ferry_avx2_code_segment : ferry_avx512_code_segment)(step,
                                                                                      segment);
        return;
    }
#elif defined(__aarch64__)
    if (isa == FERRY_ISA_NEON) {
        ferry_neon_code_segment(step, segment);
        return;
    }
#endif
    (void)isa;
    ferry_portable_code_segment(step, segment);
}

#endif
