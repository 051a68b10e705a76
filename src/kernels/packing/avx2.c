#include <immintrin.h>

#include "kernels/packing/host.h"

FERRY_INLINE uint64_t take_plane(const uint8_t *codes, uint32_t plane)
{
    uint64_t bits = 0;
    for (int at = 0; at < 64; at += 32) {
        const __m256i some = _mm256_loadu_si256((const void *)(codes + at));
        bits |= (uint64_t)(uint32_t)_mm256_movemask_epi8(_mm256_slli_epi16(some, 7 - (int)plane))
                << at;
    }
    return bits;
}

FERRY_INLINE void spread_planes(uint8_t *codes, const uint64_t *bits, uint32_t planes)
{
    const __m256i own_byte =
        _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    const __m256i own_bit = _mm256_set1_epi64x((long long)0x8040201008040201);
    for (int at = 0; at < 64; at += 32) {
        __m256i some = _mm256_setzero_si256();
        for (uint32_t plane = planes; plane-- > 0;) {
            const __m256i bytes =
                _mm256_shuffle_epi8(_mm256_set1_epi32((int)(bits[plane] >> at)), own_byte);
            const __m256i minus_one = _mm256_cmpeq_epi8(_mm256_and_si256(bytes, own_bit), own_bit);
            some = _mm256_sub_epi8(_mm256_add_epi8(some, some), minus_one);
        }
        _mm256_storeu_si256((void *)(codes + at), some);
    }
}

#define LOOPS_NAME ferry_avx2_code_segment
#include "kernels/packing/loops.h"
