#include "kernels/loops.h"

#include <immintrin.h>

#include "kernels/element.h"

typedef __m512i vector;

static size_t widen_halves(char *dst, const char *src, size_t count)
{
    size_t i = 0;
    for (; i + 16 <= count; i += 16)
        _mm512_storeu_ps(dst + 4 * i,
                         _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(src + 2 * i))));
    return i;
}

static size_t round_to_halves(char *dst, const char *src, size_t count)
{
    size_t i = 0;
    for (; i + 16 <= count; i += 16)
        _mm256_storeu_si256((void *)(dst + 2 * i),
                            _mm512_maskz_cvtps_ph(UINT16_MAX, _mm512_loadu_ps(src + 4 * i),
                                                  _MM_FROUND_TO_NEAREST_INT));
    return i;
}

FERRY_INLINE vector load_lanes(const char *first, int64_t pitch)
{
    vector lanes = _mm512_castsi128_si512(_mm_loadu_si128((const void *)first));
    lanes =
        _mm512_mask_broadcast_i32x4(lanes, 0x00f0, _mm_loadu_si128((const void *)(first + pitch)));
    lanes = _mm512_mask_broadcast_i32x4(lanes, 0x0f00,
                                        _mm_loadu_si128((const void *)(first + 2 * pitch)));
    return _mm512_mask_broadcast_i32x4(lanes, 0xf000,
                                       _mm_loadu_si128((const void *)(first + 3 * pitch)));
}

FERRY_INLINE vector interleave(vector a, vector b, int64_t element_bytes, bool is_high)
{
    switch (element_bytes) {
    case 1:
        return is_high ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b);
    case 2:
        return is_high ? _mm512_unpackhi_epi16(a, b) : _mm512_unpacklo_epi16(a, b);
    case 4:
        return is_high ? _mm512_unpackhi_epi32(a, b) : _mm512_unpacklo_epi32(a, b);
    default:
        return is_high ? _mm512_unpackhi_epi64(a, b) : _mm512_unpacklo_epi64(a, b);
    }
}

FERRY_INLINE void store(char *dst, vector value)
{
    _mm512_storeu_si512(dst, value);
}

#include "kernels/cast_loops.h"
#include "kernels/transpose_loop.h"

const ferry_loops ferry_avx512_loops = {CAST_ENTRIES, .vector_bytes = sizeof(vector),
                                        .transpose = transpose};
