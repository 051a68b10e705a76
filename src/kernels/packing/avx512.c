#include <immintrin.h>

#include "kernels/packing/host.h"

FERRY_INLINE uint64_t take_plane(const uint8_t *codes, uint32_t plane)
{
    return _mm512_test_epi8_mask(_mm512_loadu_si512(codes), _mm512_set1_epi8((char)(1 << plane)));
}

FERRY_INLINE void spread_planes(uint8_t *codes, const uint64_t *bits, uint32_t planes)
{
    __m512i all = _mm512_setzero_si512();
    for (uint32_t plane = 0; plane < planes; plane++)
        all = _mm512_mask_add_epi8(all, bits[plane], all, _mm512_set1_epi8((char)(1 << plane)));
    _mm512_storeu_si512(codes, all);
}

#define LOOPS_NAME ferry_avx512_code_segment
#include "kernels/packing/loops.h"
